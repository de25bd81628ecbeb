"""The end of tools/check: counts the tests in its steps' reports, and fails if a step did."""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CMOCKA_VERDICT = re.compile(r"^\[ RUN +\] (.+)\n(?:.*\n)*?\[ +(OK|FAILED|SKIPPED) +\] \1$", re.M)
VERDICTS = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}


def count_case(case):
    """To ctest a whole cmocka program is one case, so look at what it printed."""
    output = case.findtext("system-out") or ""
    counts = Counter(VERDICTS[verdict] for _, verdict in CMOCKA_VERDICT.findall(output))
    if case.find("failure") is not None or case.find("error") is not None:
        counts["failed"] = max(counts["failed"], 1)
    elif not counts:
        counts["passed" if case.find("skipped") is None else "skipped"] = 1
    return counts


def count_step(report, status):
    if not report.exists():
        return Counter(["failed" if status else "passed"])
    counts = sum(map(count_case, ElementTree.parse(report).iter("testcase")), Counter())
    if status:
        counts["failed"] = max(counts["failed"], 1)
    return counts


def summary(counts):
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS.values())


def main(reports):
    total = Counter()
    print()
    for line in (reports / "steps").read_text().splitlines():
        step, status, seconds = line.split()
        counts = count_step(reports / f"{step}.xml", int(status))
        print(f"{step:<8}{seconds:>5} s  {'FAILED' if counts['failed'] else 'ok':<8}", end="")
        print("/".join(str(counts[verdict]) for verdict in VERDICTS.values()))
        total += counts
    print(summary(total))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
