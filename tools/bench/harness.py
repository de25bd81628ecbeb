"""What the Python benchmarks share. They print raw samples, as those of harness.h do."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

Measure = Callable[[], float]
"""Does one round of work and returns its figure."""

_ALLOWED_CORES = sorted(os.sched_getaffinity(0))


def pin(core: int | None) -> None:
    """Keep this thread on the `core`th of the program's cores, or with None on any of them."""
    cores = _ALLOWED_CORES if core is None else [_ALLOWED_CORES[core % len(_ALLOWED_CORES)]]
    os.sched_setaffinity(0, cores)


def interleave(sides: Sequence[Measure], rounds: int) -> list[list[float]]:
    """Warm each side up, then let them take turns, forwards and backwards."""
    for measure in sides:
        measure()
    samples: list[list[float]] = [[] for _ in sides]
    turns = list(zip(sides, samples, strict=True))
    for _ in range(rounds):
        for measure, figures in turns:
            figures.append(measure())
        turns.reverse()
    return samples


def report(
    name: str, unit: str, ours: Sequence[float], baseline: Sequence[float], note: str = ""
) -> None:
    """Print one result. More is better if `unit` ends in "/s", and less otherwise."""
    result = {"case": name, "unit": unit, "ours": list(ours), "baseline": list(baseline)}
    print(json.dumps(result | ({"note": note} if note else {})), flush=True)


def compare(
    name: str, unit: str, rounds: int, ours: Measure, baseline: Measure, note: str = ""
) -> None:
    our_samples, baseline_samples = interleave([ours, baseline], rounds)
    report(name, unit, our_samples, baseline_samples, note)


def skip(reason: str) -> NoReturn:
    print(json.dumps({"case": sys.argv[1], "skipped": reason}), flush=True)
    sys.exit(0)


def main(cases: Mapping[str, Callable[[], None]]) -> None:
    """Run the case that the program's argument names."""
    if len(sys.argv) != 2 or sys.argv[1] not in cases:
        print(f"usage: {sys.argv[0]} {' | '.join(cases)}", file=sys.stderr)
        sys.exit(2)
    cases[sys.argv[1]]()
