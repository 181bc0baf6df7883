"""Plants one fault at a time in a copy of the kernels, and checks that the fuzzer finds it.

Other options go to `python -m ut.fuzz`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# For each fault: a file under _kernels, and pairs of a text in it and its replacement.
FAULTS = {
    "window_off_by_one": ("masks/hstu.py", [("own - sight.window, 0)", "own - sight.window + 1, 0)")]),
    "context_lost_in_backward": (
        "masks/blocks.py",
        [("tl.where(has_history, sight.context, 0)", "tl.where(has_history, 0, 0)")],
    ),
    "no_bounds_mask": ("portable/tile_io.py", [("tl.load(addresses, inside, 0.0)", "tl.load(addresses)")]),
    "wrong_silu_slope": (
        "score/activation.py",
        [("tl.fma(tanh * -1.0, tanh, 1.0)", "1.0 - tanh"), ("(decay * inverse * inverse)", "(decay * inverse)")],
    ),
}


def source_with(fault):
    name, edits = FAULTS[fault]
    path = Path("hstu_ops", "_kernels", name)
    source = (ROOT / path).read_text()
    for right, wrong in edits:
        assert source.count(right) == 1, f"{path} no longer holds {right!r} once"
        source = source.replace(right, wrong)
    return path, source


def fuzz_with(fault, options):
    with tempfile.TemporaryDirectory() as copy:
        for package in ("hstu_ops", "ut"):
            shutil.copytree(ROOT / package, Path(copy, package))
        path, source = source_with(fault)
        Path(copy, path).write_text(source)
        command = [sys.executable, "-m", "ut.fuzz", "--exitfirst", "--shared-variants", "--properties", "equals_fp64"]
        command += ["--backends", "triton_pointers", *options]
        environment = os.environ | {"PYTHONSAFEPATH": ""}  # so that the copy is what gets imported
        return subprocess.run(command, cwd=copy, env=environment, stdout=subprocess.PIPE, text=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m ut.fuzz.planted", description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="default: all")
    options, fuzz_options = parser.parse_known_args(arguments)
    missed = []
    for fault in options.faults:
        done = fuzz_with(fault, fuzz_options)
        is_caught = done.returncode == 1 and "FAILED" in done.stdout
        print(f"{done.stdout}\n{fault}: {'caught' if is_caught else 'MISSED'}\n", flush=True)
        missed += [fault] * (not is_caught)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
