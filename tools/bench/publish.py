#!/usr/bin/env python3
"""Merge what `tools/benchmark --json` printed into docs/results.jsonl, and redraw the docs from it.

    tools/benchmark --json | tools/bench/publish.py      or      tools/bench/publish.py LOG...

Other lines in the input are ignored. A case's new results replace all its old ones.
"""

from __future__ import annotations

import fileinput
import json
import math
import re
from collections.abc import Iterable
from html import escape

from brokers import ROOT
from driver import Case, Result, load_cases

RESULTS = ROOT / "docs/results.jsonl"
PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
GENERATED = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)

Results = dict[str, list[Result]]
"""By case: its own result first, then those of its variants."""


def read_results(lines: Iterable[str], cases: dict[str, Case]) -> Results:
    results: dict[str, dict[str, Result]] = {}
    for line in lines:
        if line.startswith('{"case"') and "speedup" in (result := json.loads(line)):
            owners = [name for name in cases if f"{result['case']}-".startswith(f"{name}-")]
            if not owners:
                raise SystemExit(f"cases.ini has no case for {result['case']}")
            results.setdefault(max(owners, key=len), {})[result["case"]] = result
    return {name: list(variants.values()) for name, variants in results.items()}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def spread(result: Result, key: str) -> str:
    low, high = result[f"{key}_spread"]
    return f"{number(result[key])} ({number(low)} to {number(high)})"


def is_missed(case: Case, result: Result) -> bool:
    return result["case"] == case.name and result["speedup"] < case.getfloat("target", 0)


def table_row(case: Case, result: Result) -> str:
    target = case.get("target", "") if result["case"] == case.name else ""
    cells = [f"`{result['case']}`", result["unit"], spread(result, "ours")]
    cells += [spread(result, "baseline"), spread(result, "speedup")]
    cells.append(f"{target}, **missed**" if is_missed(case, result) else target)
    return f"| {' | '.join(cells)} |"


def explanation(case: Case, results: list[Result]) -> str:
    text = f"- **`{case.name}`**: {case['work']}. Baseline: {case['baseline']}."
    if "method" in case:
        text += " " + " ".join(case["method"].split())
    if not results:
        text += " **Not measured.**"
    notes = [f"\n  - `{each['case']}`: {each['note']}" for each in results if "note" in each]
    return text + "".join(notes)


def section(group: str, cases: list[Case], results: Results) -> str:
    tables: dict[str, list[str]] = {}
    for case in cases:
        for result in results.get(case.name, []):
            tables.setdefault(result["hardware"], []).append(table_row(case, result))
    lines = [f"## {group}", ""]
    for hardware, rows in tables.items():
        lines += [f"On {hardware}:", "", "| case | unit | ours | baseline | speedup | target |"]
        lines += ["| --- | --- | --- | --- | --- | --- |", *rows, ""]
    lines += [explanation(case, results.get(case.name, [])) for case in cases]
    return "\n".join(lines) + "\n"


def page(cases: dict[str, Case], results: Results) -> str:
    groups: dict[str, list[Case]] = {}
    for case in cases.values():
        groups.setdefault(case["group"], []).append(case)
    figures = "\n".join(section(group, members, results) for group, members in groups.items())
    return GENERATED.sub(lambda _: f"\n{figures}\n", PAGE.read_text())


def chart(cases: dict[str, Case], results: Results) -> str:
    """A bar from 1 to each case's speedup on a logarithmic axis, with its spread and its target."""
    rows = [
        (case, result)
        for case in cases.values()
        for result in results.get(case.name, [])
        if result["case"] == case.name
    ]
    left, width, top, step = 180, 540, 56, 20
    values = [0.5, 2.0]
    for case, result in rows:
        values += [*result["speedup_spread"], case.getfloat("target", 1)]
    least, most = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))
    bottom = top + step * len(rows)

    def x(speedup: float) -> float:
        return round(left + width * (math.log2(speedup) - least) / (most - least), 1)

    def text(at_x: float, at_y: float, words: str, anchor: str) -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{escape(words)}</text>'

    legend = "Speedup over the baseline. Line: quartiles. Diamond: target. Orange: target missed."
    shapes = [text(16, 22, legend, "start")]
    for power in range(least, most + 1):
        tick, colour = x(2**power), "#ddd" if power else "#555"
        shapes.append(f'<path d="M{tick} {top - 6}V{bottom}" stroke="{colour}"/>')
        shapes.append(text(tick, top - 12, f"{2**power:g}", "middle"))
    for index, (case, result) in enumerate(rows):
        y = top + step * index + step // 2
        colour = "#e69f00" if is_missed(case, result) else "#56b4e9"
        low, high = map(x, result["speedup_spread"])
        shapes += [
            text(left - 10, y + 4, case.name, "end"),
            f'<path d="M{x(1)} {y}H{x(result["speedup"])}" stroke="{colour}" stroke-width="13"/>',
            f'<path d="M{low} {y}H{high}" stroke="#000"/>',
            text(left + width + 54, y + 4, number(result["speedup"]), "end"),
        ]
        if "target" in case:
            target = x(float(case["target"]))
            shapes.append(f'<path d="M{target} {y - 4}l4 4-4 4-4-4z" fill="#fff" stroke="#000"/>')
    size = f'width="{left + width + 70}" height="{bottom + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
    return "\n".join(
        [f'{head} font-size="12">', f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]
    )


def main() -> None:
    cases = load_cases()
    results = read_results(RESULTS.read_text().splitlines(), cases)
    with fileinput.input() as lines:
        results |= read_results(lines, cases)
    ordered = [result for name in cases for result in results.get(name, [])]
    RESULTS.write_text("".join(json.dumps(result) + "\n" for result in ordered))
    PAGE.write_text(page(cases, results))
    CHART.write_text(chart(cases, results))


if __name__ == "__main__":
    main()
