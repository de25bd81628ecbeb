"""The verbs provider for real, on two Soft-RoCE rails in a virtual machine."""

import os
import platform
import re
import subprocess

import pytest

# With two cores a broker's rails have no threads, so the short form of links_test adds those.
# It comes last, because it takes a rail down for good.
SHORT = """
FERRY_TEST_PROVIDER=auto FERRY_TEST_LOGS=1 bin/fabric_test
FERRY_TEST_FILTER='a_stopped_peer*' bin/links_test
MALLOC_PERTURB_=165 FERRY_TEST_DOOMED_RAIL=rail0 FERRY_TEST_FILTER='*threads=yes' bin/links_test
"""
# A queue for so many peers is more than the device can make, so verbs is listed but does not open.
BROKEN = """
head -c 32 /dev/urandom >/tmp/key
(
    export FI_UNIVERSE_SIZE=4096 FERRYD_POOL_HOST_SIZE=16MiB
    export FERRYD_FABRIC_KEY_FILE=/tmp/key FERRYD_FABRIC_LISTEN=127.0.0.1:0
    bin/ferry run -- bin/ferry stats --json
    FERRYD_FABRIC_PROVIDER=verbs bin/ferry run -- true || echo "refused with $?"
)
"""
LONG = """
MALLOC_PERTURB_=165 FERRY_TEST_FILTER='*threads=no' bin/links_test
FERRY_TEST_FILTER='*in_any_order*APART' bin/reply_test
if [[ -v FERRY_LIBFABRIC2 ]]; then
    FERRY_TEST_LIBRARY=$FERRY_LIBFABRIC2 FERRY_TEST_FILTER='*threads=yes' bin/links_test
fi
"""


@pytest.mark.timeout(900)
def test_links_and_channels_pass_on_verbs(root, build, full):
    if platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        pytest.skip("needs Debian on x86-64, whose kernel the machine boots")
    settings = ["FERRY_TEST_PROVIDER=verbs", "FERRY_TEST_FABRIC=peer_timeout = 20s"]
    if library := os.environ.get("FERRY_LIBFABRIC2"):
        settings.append(f"FERRY_LIBFABRIC2={library}")
    script = BROKEN + (LONG if full else "") + SHORT
    result = subprocess.run(
        [root / "tests/softroce-vm", "--rails", "2", "env", *settings, "bash", "-ec", script],
        cwd=build,
        env=os.environ | {"SOFTROCE_VM_TIMEOUT": "800"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(result.stdout)
    assert result.returncode == 0
    assert re.search(r"has an RDMA device, but TCP .* NIC rxe. does not open", result.stdout)
    assert re.search(r"fabric.provider is verbs, but .*refused with 1", result.stdout, re.DOTALL)
    assert re.search(r"with provider verbs .*the best that works; not efa", result.stdout)
    assert "OK ] frames_and_reads_survive_their_rail_going_down" in result.stdout
