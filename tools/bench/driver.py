"""Runs the cases of cases.ini and turns their samples into medians, spreads and speedups."""

from __future__ import annotations

import argparse
import configparser
import contextlib
import functools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from brokers import BUILD, has_gpu

HERE = Path(__file__).resolve().parent
# A peer sees no network but loopback, and its shared memory goes when it does.
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
LOOPBACK_ONLY += ['ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]

Case = configparser.SectionProxy
Result = dict[str, Any]


def load_cases() -> dict[str, Case]:
    table = configparser.ConfigParser(interpolation=None)
    table.read_string((HERE / "cases.ini").read_text())
    return {name: table[name] for name in table.sections()}


def needs(case: Case) -> list[str]:
    return case.get("needs", "").split()


@functools.cache
def hardware(with_gpu: bool) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    text = f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    if with_gpu:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        text += ", " + subprocess.check_output(query, text=True).splitlines()[0]
    return text


def command_of(case: Case) -> list[str]:
    program = case["program"]
    if program.endswith(".py"):
        return [sys.executable, str(HERE / program), case.name]
    return [str(BUILD / "bin" / program), case.name]


def lack_of_hardware(case: Case) -> str | None:
    if "gpu" in needs(case) and not has_gpu():
        return "needs a GPU"
    if len(os.sched_getaffinity(0)) < case.getint("cores", 1):
        return f"needs {case['cores']} cores"
    return None


def lack_of_software(case: Case) -> str | None:
    if not Path(command_of(case)[-2]).exists():
        return f"{case['program']} is not built; it needs a library that was not found"
    if "namespace" in needs(case):
        trial = subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True, check=False)
        if trial.returncode:
            return f"needs a network namespace: {trial.stderr.decode().strip()}"
    return None


def quartiles(samples: list[float]) -> list[float]:
    cuts = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    return [float(f"{cut:.4g}") for cut in cuts]


def summarize(case: Case, raw: Result) -> Result:
    """Each round's speedup compares neighbours in time, so drift cancels before the median."""
    more_is_better = raw["unit"].endswith("/s")
    pairs = zip(raw["ours"], raw["baseline"], strict=True)
    speedups = [ours / other if more_is_better else other / ours for ours, other in pairs]
    result = dict(raw, rounds=len(speedups), hardware=hardware("gpu" in needs(case)))
    for key, samples in ("ours", raw["ours"]), ("baseline", raw["baseline"]), ("speedup", speedups):
        low, result[key], high = quartiles(samples)
        result[f"{key}_spread"] = [low, high]
    return result


def capture(command: list[str], seconds: float, verbose: bool) -> str:
    """A program's output. All its processes have ended on return; a failure shows its log."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, stdout=output, stderr=None if verbose else log, preexec_fn=os.setpgrp
        )
        try:
            failure = f"exit status {process.returncode}" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            failure = f"no result in {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if failure:
            log.seek(0)
            sys.stderr.writelines(log.readlines()[-40:])
            raise RuntimeError(failure)
        output.seek(0)
        return output.read()


def run(case: Case, verbose: bool) -> list[Result]:
    if reason := lack_of_hardware(case) or lack_of_software(case):
        return [{"case": case.name, "skipped": reason}]
    command = (LOOPBACK_ONLY if "namespace" in needs(case) else []) + command_of(case)
    lines = capture(command, case.getfloat("timeout", 300), verbose).splitlines()
    raws = [json.loads(line) for line in lines if line.startswith('{"case"')]
    if not raws:
        raise RuntimeError("no result")
    results = [raw if "skipped" in raw else summarize(case, raw) for raw in raws]
    if "worst_of" in case and "skipped" not in results[-1]:
        by_name = {result["case"]: result for result in results}
        names = [f"{case.name}-{suffix}" for suffix in case["worst_of"].split()]
        if missing := [name for name in names if "speedup" not in by_name.get(name, {})]:
            raise RuntimeError(f"no result for {missing[0]}")
        worst = min((by_name[name] for name in names), key=lambda result: result["speedup"])
        results.append(dict(worst, case=case.name, note=f"the worst variant, {worst['case']}"))
    for result in results:
        if result["case"] == case.name and "target" in case and "skipped" not in result:
            result["target"] = float(case["target"])
    return sorted(results, key=lambda result: result["case"] != case.name)


def describe(result: Result) -> str:
    low, high = result["speedup_spread"]
    text = f"{result['case']:<28} {result['ours']:>9.4g} vs {result['baseline']:<9.4g}"
    text += f" {result['unit']:<8} speedup {result['speedup']:.3g} ({low:.3g} to {high:.3g})"
    if "target" in result:
        verdict = "met" if result["speedup"] >= result["target"] else "MISSED"
        text += f", target {result['target']:g} {verdict}"
    return text


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cases = load_cases()
    parser = argparse.ArgumentParser(
        prog="tools/benchmark", description="Measure tensorferry beside its peers and limits."
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    parser.add_argument("--list", action="store_true", help="describe the cases and run none")
    parser.add_argument("--verbose", action="store_true", help="show the programs' own logs")
    parser.add_argument("--packages", choices=["apt", "pip"], help="name what the cases need")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in cases]:
        parser.error(f"no case is named {unknown[0]}; choose from {', '.join(cases)}")
    chosen = [cases[name] for name in arguments.names or cases]

    if arguments.packages:
        possible = [case for case in chosen if not lack_of_hardware(case)]
        print(*{name for case in possible for name in case.get(arguments.packages, "").split()})
        return 0
    failures = 0
    for case in chosen:
        if arguments.list:
            print(f"{case.name:<24} {case['work']}")
            continue
        try:
            results = run(case, arguments.verbose)
        except RuntimeError as error:
            print(f"{case.name:<28} FAILED: {error}", file=sys.stderr)
            failures += 1
            continue
        for result in results:
            if "skipped" in result:
                print(f"{result['case']:<28} skipped: {result['skipped']}", file=sys.stderr)
            else:
                print(json.dumps(result) if arguments.json else describe(result), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
