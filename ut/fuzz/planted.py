"""Plants one fault at a time in a copy of the code, and checks that its tests, or the fuzzer, catch it.

Other options go to `python -m ut.fuzz`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ut.fuzz.faults import END, FAULTS
from ut.support.paths import ROOT

_FUZZER = [
    "ut.fuzz",
    "--exitfirst",
    "--shared-variants",
    "--properties",
    "equals_fp64",
    "--backends",
    "triton_pointers",
]


def source_with(fault):
    source = (ROOT / fault.path).read_text()
    for right, wrong in fault.edits.items():
        assert right == END or source.count(right) == 1, f"{fault.path} no longer holds {right!r} once"
        source = source + wrong if right == END else source.replace(right, wrong)
    return source


def run_with(fault, fuzz_options=()):
    """Whether the fault was caught, and what the run printed."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("hstu_ops", "ut", "bench", "docs"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        Path(copy, fault.path).write_text(source_with(fault))
        module = ["pytest", "-q", "--tb=short", "--slow", *fault.tests] if fault.tests else [*_FUZZER, *fuzz_options]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment["PYTHONSAFEPATH"] = ""  # so that the copy is what gets imported
        done = subprocess.run(
            [sys.executable, "-m", *module], cwd=copy, env=environment, stdout=subprocess.PIPE, text=True
        )
    signs = [fault.symptom, *(f"FAILED {test}" for test in fault.tests)]
    return done.returncode == 1 and all(sign in done.stdout for sign in signs), done.stdout


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m ut.fuzz.planted", description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="default: all")
    options, fuzz_options = parser.parse_known_args(arguments)
    missed = 0
    for name in options.faults:
        fault = FAULTS[name]
        if fault.backend and fault.backend.obstacle:
            print(f"{name}: skipped, as it {fault.backend.obstacle}", flush=True)
            continue
        is_caught, output = run_with(fault, fuzz_options)
        print(f"{name}: caught" if is_caught else f"{output}\n{name}: MISSED", flush=True)
        missed += not is_caught
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
