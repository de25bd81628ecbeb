# shellcheck shell=bash
# Completion for ferry in bash. The program itself knows the candidates.
_ferry() {
    mapfile -t COMPREPLY < <("$1" --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
    if [[ ${COMPREPLY[0]:-} == */ ]]; then
        compopt -o nospace 2>/dev/null
    fi
}
complete -o default -F _ferry ferry
