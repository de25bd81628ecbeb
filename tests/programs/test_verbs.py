"""The verbs provider for real, on two Soft-RoCE rails in a virtual machine."""

import os
import platform
import subprocess

import pytest

# With two cores a broker's rails have no threads, so the short form of links_test adds those.
# It comes last, because it takes a rail down for good.
SHORT = """
bin/fabric_test
MALLOC_PERTURB_=165 FERRY_TEST_DOOMED_RAIL=rail0 FERRY_TEST_FILTER='*threads=yes' bin/links_test
"""
LONG = """
MALLOC_PERTURB_=165 FERRY_TEST_FILTER='*threads=no' bin/links_test
FERRY_TEST_FILTER='*APART' bin/reply_test
"""


@pytest.mark.timeout(900)
def test_links_and_channels_pass_on_verbs(root, build, full):
    if platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        pytest.skip("needs Debian on x86-64, whose kernel the machine boots")
    settings = ["FERRY_TEST_PROVIDER=verbs", "FERRY_TEST_FABRIC=peer_timeout = 20s"]
    script = (LONG if full else "") + SHORT
    result = subprocess.run(
        [root / "tests/softroce-vm", "--rails", "2", "env", *settings, "bash", "-ec", script],
        cwd=build,
        env=os.environ | {"SOFTROCE_VM_TIMEOUT": "800"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "OK ] frames_and_reads_survive_their_rail_going_down" in result.stdout
