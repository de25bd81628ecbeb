# shellcheck shell=bash
# Sourced by the scripts beside it: installs what is missing on Debian or Ubuntu, and builds.
# Progress goes to standard error, so that a script's own output stays clean.
#
#   FERRY_BUILD    the build folder; default: build-tools
#   FERRY_VENV     an existing Python environment to use as it is; default: one in ~/.cache
#   FERRY_OFFLINE  1: install and build nothing, and use FERRY_BUILD and python3 as they are

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Without cached bytecode, each `import torch` takes seconds.
unset PYTHONDONTWRITEBYTECODE
FERRY_BUILD=$(realpath -m "${FERRY_BUILD:-$root/build-tools}")
export FERRY_BUILD
export PYTHONPATH=$FERRY_BUILD/python${PYTHONPATH:+:$PYTHONPATH}
python=${FERRY_VENV:+$FERRY_VENV/bin/}python3

build_packages=(build-essential cmake ninja-build pkg-config python3 python3-dev python3-venv
    libfabric-dev liburing-dev libinih-dev libssl-dev libjansson-dev uthash-dev libhwloc-dev)

is_offline() {
    [[ ${FERRY_OFFLINE:-0} == 1 ]]
}

# quietly COMMAND...: show its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        printf '%s\n' "$output" "failed: $*" >&2
        return 1
    }
}

# install_packages [PACKAGE...]: those that the build needs, and these.
install_packages() {
    is_offline && return
    if ! command -v apt-get >/dev/null; then
        echo "Not Debian or Ubuntu; counting on the like of: ${build_packages[*]} $*" >&2
        return
    fi
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -y
        -o DPkg::Lock::Timeout=300)
    for package in "${build_packages[@]}" "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    if ((EUID != 0)); then
        command -v sudo >/dev/null || {
            echo "That takes root, and there is no sudo. Install them, then run this again." >&2
            return 1
        }
        apt=(sudo "${apt[@]}")
    fi
    quietly "${apt[@]}" update && quietly "${apt[@]}" install --no-install-recommends "${missing[@]}"
}

# install_python_packages REQUIREMENT...: after install_packages. Points $python at their home.
install_python_packages() {
    if is_offline || [[ -n ${FERRY_VENV:-} ]]; then
        return
    fi
    local venv=${XDG_CACHE_HOME:-$HOME/.cache}/tensorferry/venv
    if [[ ! -x $venv/bin/pip ]]; then
        quietly python3 -m venv --clear "$venv" || return
    fi
    python=$venv/bin/python3
    echo "Preparing $venv" >&2
    quietly "$python" -m pip install --no-compile "$@"
}

# build FOLDER TARGETS [CMAKE_OPTION...]: TARGETS is one word list, such as "all" or "ferryd ferry".
build() {
    is_offline && return
    local folder=$1 targets generator=(-G Ninja)
    read -ra targets <<<"$2"
    shift 2
    [[ -f $folder/CMakeCache.txt ]] && generator=()
    echo "Building in $folder" >&2
    quietly cmake -S "$root" -B "$folder" "${generator[@]}" "$@" &&
        quietly cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]}"
}
