"""The verbs provider for real, on two Soft-RoCE rails in a virtual machine."""

import os
import platform
import shutil
import subprocess

import pytest

SCRIPT = """
export FERRY_TEST_PROVIDER=verbs MALLOC_PERTURB_=165
for suite in {suites}; do
    FERRY_TEST_FILTER='{placement}' bin/${{suite}}_test
done
FERRY_TEST_DOOMED_RAIL=rail0 FERRY_TEST_FILTER='{links}' bin/links_test
"""


@pytest.mark.timeout(900)
def test_links_and_channels_pass_on_verbs(root, build, full):
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        pytest.skip("needs Debian on x86-64")
    script = SCRIPT.format(suites="fabric", placement="*", links="*")
    result = subprocess.run(
        [root / "tests/softroce-vm", "--rails", "2", "bash", "-ec", script],
        cwd=build,
        env=os.environ | {"SOFTROCE_VM_TIMEOUT": "800"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "OK ] frames_and_reads_survive_their_rail_going_down" in result.stdout
