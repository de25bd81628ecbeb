"""The benchmarks' driver and the page that is drawn from it. No speed is asserted."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import driver
import publish
import pytest

CASES = driver.load_cases()


def result_of(name, unit, ours, baseline):
    raw = {"case": name, "unit": unit, "ours": ours, "baseline": baseline}
    return driver.summarize(CASES["handoff"], raw)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case_is_described_and_its_program_knows_it(case, root):
    assert {"group", "work", "baseline"} <= case.keys()
    source = case["program"] if case["program"].endswith(".py") else f"{case['program']}.c"
    assert f'"{case.name}"' in (root / "tools/bench" / source).read_text()


def test_a_speedup_is_above_one_where_we_are_ahead_and_drift_cancels():
    assert result_of("handoff", "us", [1, 10, 2], [3, 30, 60])["speedup"] == 3
    assert result_of("handoff", "GB/s", [1, 10, 2], [4, 40, 1])["speedup"] == 0.25


def test_a_case_runs_and_prints_the_promised_fields(build, root):
    command = [sys.executable, root / "tools/bench/driver.py", "--json", "copy-send"]
    result = json.loads(subprocess.check_output(command))
    assert (result["case"], result["unit"]) == ("copy-send", "GB/s")
    assert min(result["ours"], result["baseline"], result["speedup"]) > 0


def test_the_page_shows_losses_variants_and_what_was_not_measured():
    measured = [
        result_of("handoff", "us", [2], [1]),
        result_of("handoff-limit-fast", "us", [8], [1]),
        result_of("copy-send", "GB/s", [20], [10]),
    ]
    results = publish.read_results(["noise", *map(json.dumps, measured)], CASES)
    assert results.keys() == {"handoff", "handoff-limit", "copy-send"}
    lines = publish.page(CASES, results)
    rows = {line.split("`")[1]: line for line in lines if line.startswith("| `")}
    assert "**0.500**" in rows["handoff"] and "missed" in rows["handoff"]
    assert "**2.00**" in rows["copy-send"] and "missed" not in rows["copy-send"]
    assert "**0.125**" in rows["handoff-limit-fast"]
    assert any(line.startswith("Not measured") and "`fan-out`" in line for line in lines)
    words = {each.text for each in ElementTree.fromstring(publish.chart(CASES, results))}
    assert {"handoff", "0.500", "copy-send", "2.00"} <= words


def test_the_headline_of_reduce_is_followed_by_its_copied_variant():
    measured = [
        result_of("reduce", "ms", [1], [8]),
        result_of("reduce-copied", "ms", [2], [8]) | {"note": "copied"},
        result_of("reduce-ordinary", "ms", [4], [8]),
    ]
    _, _, own, copied, _ = publish.headlines(CASES, {"reduce": measured})
    assert "left in the pool" in own and own.endswith("| 8.00 |")
    assert copied.startswith("| the same, copied |") and copied.endswith("| 4.00 |")
