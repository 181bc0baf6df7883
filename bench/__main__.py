"""Check and time HSTU attention. docs/benchmarks.md describes the method."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tqdm import tqdm  # type: ignore[import-untyped]

from bench import contenders, supervisor
from bench.cold import measure_cold
from bench.measure import Row, Settings
from bench.plot import plot
from bench.report import markdown
from bench.results import Results
from bench.workloads import DEFAULT_PATH, PASSES, Workload, load_workloads

# A large bf16 cuBLAS product in TFLOP/s, and a device-to-device copy in TB/s, as measured on each card.
_CEILINGS = {"NVIDIA H100 80GB HBM3": (800.0, 3.0), "NVIDIA H200": (790.0, 4.3)}
_SUITES = {"speed": ("core", "extra"), "scaling": ("scaling",), "cold": ("core",)}
_CPU_WORKLOAD = Workload("tiny", batch=8, heads=2, dim=32, max_len=128, spread="uniform", dtype="float32")


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        return value

    return positive


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("command", nargs="?", default="speed", choices=[*_SUITES, "report"], help="default: speed")
    add("files", nargs="*", type=Path, metavar="JSON", help="for report: the results files to lay out again")
    add("--config", type=Path, default=DEFAULT_PATH, help="a TOML file of workloads")
    add("--workloads", nargs="+", metavar="NAME", help="workloads or suites of that file")
    add("--contenders", nargs="+", metavar="NAME", help="contenders, or the roles ours, peer and yardstick")
    add("--passes", nargs="+", choices=PASSES, default=PASSES)
    add("--repeats", type=_positive(int), default=Settings.repeats, help="timed calls in each median")
    add("--seed", type=int, default=Settings.seed)
    add("--device", choices=["cuda", "cpu"], help="default: cuda, if there is a GPU")
    add("--ceilings", nargs=2, type=_positive(float), metavar=("TFLOPS", "TBPS"), help="the card's, for the floor")
    add("--timeout", type=_positive(float), default=900, help="seconds after which a contender counts as hung")
    add("--out", type=Path, default=Path("results"), help="folder for the JSON, Markdown and PNG")
    return parser


def _gpu_name() -> str | None:
    """Ask in another process, since this one must not start CUDA."""

    def job(send: supervisor.Send) -> None:
        send("name", torch.cuda.get_device_name() if torch.cuda.is_available() else None)

    name: str | None = dict(supervisor.messages(job, timeout=120))["name"]
    return name


def _machine(device_name: str) -> dict[str, str]:
    machine = {"device": device_name, "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        machine["triton"] = importlib.metadata.version("triton")
    return machine


def _choose_workloads(options: argparse.Namespace, device: str) -> list[Workload]:
    workloads = load_workloads(options.config)
    if options.workloads is None and device == "cpu" and options.config == DEFAULT_PATH:
        return [_CPU_WORKLOAD]
    known = {*workloads, *(workload.suite for workload in workloads.values())}
    if unknown := [name for name in options.workloads or [] if name not in known]:
        raise ValueError(f"unknown workloads {unknown}; choose from {sorted(known)}")
    names = options.workloads or _SUITES[options.command]
    chosen = [workload for workload in workloads.values() if workload.name in names or workload.suite in names]
    if not chosen:
        raise ValueError(f"{options.config} has no workload in the suites {list(names)}")
    return chosen[:1] if options.command == "cold" and options.workloads is None else chosen


def _run(options: argparse.Namespace, path: Path) -> Results:
    gpu = None if options.device == "cpu" else _gpu_name()
    if options.device == "cuda" and gpu is None:
        raise ValueError("--device cuda needs a GPU, and PyTorch finds none")
    passes = tuple(name for name in PASSES if name in options.passes)
    settings = Settings("cuda" if gpu else "cpu", passes, options.repeats, options.seed)
    workloads = _choose_workloads(options, settings.device)
    usual = ["ours", "peer", "yardstick"] if options.command == "speed" else ["ours"]
    chosen = contenders.select(options.contenders or (usual if gpu else ["pytorch"]))
    ceilings = options.ceilings or _CEILINGS.get(gpu or "", ())
    results = Results(
        _machine(gpu or "CPU"),
        dataclasses.asdict(settings),
        dict(zip(("tflops", "tbps"), ceilings, strict=False)),
        {workload.name: dataclasses.asdict(workload) for workload in workloads},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    tqdm.monitor_interval = 0  # its thread would make forking unsafe
    # A log gets one line for each workload, and a terminal each contender's name too.
    with tqdm(total=len(workloads), unit="workload", desc=options.command) as bar:
        steps: Iterator[list[Row]]
        if options.command == "cold":
            steps = ([measure_cold(each, who, settings, options.timeout) for who in chosen] for each in workloads)
        else:
            announce = bar.set_postfix_str if sys.stderr.isatty() else lambda text: None
            steps = supervisor.measure_all(workloads, chosen, settings, options.timeout, announce)
        for rows in steps:
            results.rows += rows
            results.save(path)
            bar.update()
    return results


def _publish(results: Results, path: Path) -> None:
    report = markdown(results)
    print(report)
    path.with_suffix(".md").write_text(report, encoding="utf-8")
    if results.passes():
        plot(results, path.with_suffix(".png"))
    print(f"Wrote {path.with_suffix('.*')}")


def main(arguments: list[str] | None = None) -> int:
    """Run the command line. The status is 1 if one of our own contenders was wrong, failed or crashed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if bool(options.files) != (options.command == "report"):
        parser.error("report needs a results file, and the other commands take none")
    try:
        if options.command == "report":
            for path in options.files:
                _publish(Results.load(path), path)
            return 0
        path = options.out / f"{options.command}.json"
        results = _run(options, path)
        _publish(results, path)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return int(any(row["role"] == "ours" and row["status"] not in ("ok", "skipped") for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
