#!/usr/bin/env python3
"""Merge what `tools/benchmark --json` printed into docs/results.jsonl, and redraw the docs from it.

    tools/benchmark --json | tools/bench/publish.py      or      tools/bench/publish.py LOG...

Other lines in the input are ignored. A case's new results replace all its old ones. The figures go
between the markers of docs/performance.md, and those of the headline cases between the README's.
"""

from __future__ import annotations

import fileinput
import json
import math
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path

from brokers import ROOT
from driver import Case, Result, load_cases

RESULTS = ROOT / "docs/results.jsonl"
PAGE = ROOT / "docs/performance.md"
README = ROOT / "README.md"
CHART = ROOT / "docs/performance.svg"
GENERATED = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)
MET, MISSED, BOLD = "#56b4e9", "#e69f00", 'font-weight="bold"'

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


def own_result(case: Case, results: Results) -> Result | None:
    return next((each for each in results.get(case.name, []) if each["case"] == case.name), None)


def is_missed(case: Case, result: Result) -> bool:
    return bool(result["speedup"] < case.getfloat("target", 0))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def amount(result: Result, key: str) -> str:
    value, unit = result[key], result["unit"]
    if unit == "us":
        value, unit = (value / 1000, "ms") if value >= 1000 else (value, "µs")
    return f"{number(value)}\N{NO-BREAK SPACE}{unit}"


def figures(result: Result) -> list[str]:
    low, high = map(number, result["speedup_spread"])
    speedup = f"**{number(result['speedup'])}** ({low}\N{EN DASH}{high})"
    return [amount(result, "ours"), amount(result, "baseline"), speedup]


def table(heads: str, rows: list[list[str]]) -> list[str]:
    lines = [heads.split(), ["---"] * len(heads.split()), *rows]
    return [*(f"| {' | '.join(line)} |" for line in lines), ""] if rows else []


def prose(text: str) -> str:
    return " ".join(text.split())


def case_row(case: Case, result: Result) -> list[str]:
    target = case.get("target", "") + (", **missed**" if is_missed(case, result) else "")
    work = f"{prose(case['work'])}, *against* {prose(case['baseline'])}"
    return [f"`{case.name}`", work, *figures(result), target]


def section(group: str, cases: list[Case], results: Results) -> list[str]:
    """A row for each case, and folded away below them the methods and the variants."""
    lines = [f"## {group}", ""]
    rows: dict[str, list[list[str]]] = {}
    methods, variants = [], []
    for case in cases:
        own = own_result(case, results)
        method = prose(case.get("method", ""))
        if own:
            rows.setdefault(own["hardware"], []).append(case_row(case, own))
            method += f" Note on this run: {own['note']}." if "note" in own else ""
        elif case.name in results:
            hardware = results[case.name][0]["hardware"]
            method = f"{case['work']}, against {case['baseline']}; on {hardware}. {method}"
        if method and case.name in results:
            methods.append(f"- `{case.name}`: {prose(method)}")
        variants += [
            [f"`{each['case']}`", each.get("note", ""), *figures(each)]
            for each in results.get(case.name, [])
            if each is not own
        ]
    for hardware, its_rows in rows.items():
        lines += [f"On {hardware}:", "", *table("case work ours baseline speedup target", its_rows)]
    if absent := [f"`{case.name}`" for case in cases if case.name not in results]:
        lines += [f"Not measured: {', '.join(absent)}.", ""]
    if methods or variants:
        lines += ["<details><summary>Methods and variants</summary>", "", *methods, ""]
        lines += [*table("variant note ours baseline speedup", variants), "</details>", ""]
    return lines


def headlines(cases: dict[str, Case], results: Results) -> list[str]:
    rows = []
    for case in cases.values():
        if "headline" in case and (own := own_result(case, results)):
            shown = {case["headline"]: own}
            for each in results[case.name]:
                if each["case"] == f"{case.name}-{case.get('beside')}":
                    shown[f"the same, {each['note']}"] = each
            rows += [
                [work, amount(result, "ours"), case["baseline"], number(result["speedup"])]
                for work, result in shown.items()
            ]
    return table("work tensorferry against speedup", rows)


def by_group(cases: dict[str, Case]) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in cases.values():
        groups.setdefault(case["group"], []).append(case)
    return groups


def fill(path: Path, lines: list[str]) -> None:
    text, count = GENERATED.subn(lambda _: "\n".join(["", *lines, ""]), path.read_text())
    if not count:
        raise SystemExit(f"{path} lacks the lines <!-- figures --> and <!-- end of figures -->")
    path.write_text(text)


def chart(cases: dict[str, Case], results: Results) -> str:
    """A bar from 1 to each case's speedup on a logarithmic axis, with its spread and its target."""
    own = {name: result for name, case in cases.items() if (result := own_result(case, results))}
    values = [0.5, 2.0]
    for name, result in own.items():
        values += [*result["speedup_spread"], cases[name].getfloat("target", 1)]
    least, most = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))
    left, width, top, step = 190, 440, 78, 19

    def x(speedup: float) -> float:
        return round(left + width * (math.log2(speedup) - least) / (most - least), 1)

    def text(at_x: float, at_y: float, words: str, style: str = "") -> str:
        return f'<text x="{at_x}" y="{at_y + 4}" {style}>{escape(words)}</text>'

    def bar(start: float, end: float, y: float, colour: str) -> str:
        return f'<path d="M{start} {y}H{end}" stroke="{colour}" stroke-width="13"/>'

    def whisker(start: float, end: float, y: float) -> str:
        return f'<path d="M{start} {y}H{end}" stroke="#000"/>'

    def diamond(at_x: float, y: float) -> str:
        return f'<path d="M{at_x} {y - 4}l4 4-4 4-4-4z" fill="#fff" stroke="#000"/>'

    shapes = [text(16, 18, "Speedup over each case's baseline", BOLD)]
    shapes += [bar(16, 36, 40, MET), text(42, 40, "target met")]
    shapes += [bar(126, 146, 40, MISSED), text(152, 40, "target missed")]
    shapes += [diamond(262, 40), text(274, 40, "target")]
    shapes += [whisker(334, 354, 40), text(360, 40, "quartiles")]
    y = top - step // 2
    for group, members in by_group(cases).items():
        measured = [case for case in members if case.name in own]
        if measured:
            y += step + 4
            shapes.append(text(16, y, group, BOLD))
        for case in measured:
            y += step
            result = own[case.name]
            low, high = map(x, result["speedup_spread"])
            shapes += [
                text(28, y, case.name),
                bar(x(1), x(result["speedup"]), y, MISSED if is_missed(case, result) else MET),
                whisker(low, high, y),
                text(left + width + 50, y, number(result["speedup"]), 'text-anchor="end"'),
                text(left + width + 62, y, case.get("versus", ""), 'fill="#555"'),
            ]
            if "target" in case:
                shapes.append(diamond(x(float(case["target"])), y))

    grid = []
    for power in range(least, most + 1):
        tick, colour = x(2**power), "#ddd" if power else "#555"
        grid.append(f'<path d="M{tick} {top}V{y + step // 2}" stroke="{colour}"/>')
        grid.append(text(tick, top - 10, f"{2**power:g}", 'text-anchor="middle"'))
    size = f'width="{left + width + 250}" height="{y + step + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
    return "\n".join(
        [f'{head} font-size="12">', f'<rect {size} fill="#fff"/>', *grid, *shapes, "</svg>\n"]
    )


def page(cases: dict[str, Case], results: Results) -> list[str]:
    groups = by_group(cases).items()
    return [line for group, members in groups for line in section(group, members, results)]


def main() -> None:
    cases = load_cases()
    results = read_results(RESULTS.read_text().splitlines(), cases)
    with fileinput.input() as lines:
        results |= read_results(lines, cases)
    ordered = [result for name in cases for result in results.get(name, [])]
    RESULTS.write_text("".join(json.dumps(result) + "\n" for result in ordered))
    fill(PAGE, page(cases, results))
    CHART.write_text(chart(cases, results))
    fill(README, headlines(cases, results))


if __name__ == "__main__":
    main()
