"""Fuzzes every backend for a time, and prints each failure as a shrunk case to paste."""

import argparse
import os
import sys

from ut.fuzz.report import describe, exit_status
from ut.fuzz.supervisor import supervise
from ut.support import older_gpu


def parse(arguments):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m ut.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=60, help="the whole budget, with start-up and shrinking (default: 60)")
    add("--seed", type=int, default=0, help="picks the examples (default: 0)")
    add("--jobs", type=int, default=min(cores, 16), help="worker processes (default: one for each core, up to 16)")
    add("--shared-variants", action="store_true", help="draw only the variants that the tests compile")
    add("--backends", nargs="+", metavar="NAME", help="only these columns of the final table")
    add("--properties", nargs="+", metavar="NAME", help="only these rows of the final table")
    add("--examples", type=int, default=sys.maxsize, help="stop once this many have passed")
    add("--exitfirst", action="store_true", help="stop once a failure is shrunk")
    add("--hang-seconds", type=float, default=60, help="an example hangs after this, compiles aside (default: 60)")
    add("--as-gpu", **older_gpu.OPTION)
    options = parser.parse_args(arguments)
    for name in ("seconds", "jobs", "examples", "hang_seconds"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0, got {getattr(options, name)}")
    return options


def main(arguments=None):
    options = parse(arguments)
    print(f"Fuzzing for {options.seconds:g} s with --seed {options.seed} --jobs {options.jobs}", flush=True)
    poses = options.as_gpu and not older_gpu.posed_card()
    if poses:
        older_gpu.pose_as(options.as_gpu)
    findings = supervise(options)
    if poses:
        is_proved, line = older_gpu.verdict()
        if is_proved:
            print(line)
        else:
            findings.errors.append(line)
    print(describe(findings))
    return exit_status(findings)


if __name__ == "__main__":
    sys.exit(main())
