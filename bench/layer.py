"""Time one HSTU layer, forward and backward, eager and compiled, beside generative-recommenders' STULayer."""

import argparse
import dataclasses
import functools
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from tqdm import tqdm

from bench.check import TOLERANCE
from bench.machine import describe_machine, usable_device
from bench.timing import peak_bytes, time_calls
from bench.workloads import DEFAULT_PATH, Workload, load_workloads
from hstu_ops import HSTUConfig, HSTUStack

_CHECKED_SEQUENCES = 4
_HOST_MS = 5  # for each layer


class Batch(NamedTuple):
    x: Tensor
    dy: Tensor
    seq_offsets: Tensor
    num_targets: Tensor


class Entry(NamedTuple):
    """A module, and how to call it or its compiled form."""

    module: nn.Module
    forward: Callable[[Any, Batch], Tensor]


def make_batch(workload: Workload, config: HSTUConfig, device: torch.device) -> Batch:
    """A workload's lengths and targets, with N(0, 1) rows."""
    lengths, targets = workload.draw()
    x, dy = (torch.randn(lengths.sum(), config.embedding_dim, device=device) for _ in range(2))
    offsets, num_targets = (torch.tensor(each, dtype=torch.int32) for each in ([0, *lengths.cumsum()], targets))
    dtype = getattr(torch, workload.dtype)
    return Batch(x.to(dtype).requires_grad_(), dy.to(dtype), offsets.to(device), num_targets.to(device))


def _ours(config: HSTUConfig, **options: Any) -> Entry:
    stack = HSTUStack(config, **options)
    return Entry(stack, lambda module, batch: module(batch.x, batch.num_targets, seq_offsets=batch.seq_offsets))


def _meta(config: HSTUConfig, recompute: bool, tma: bool) -> Entry:
    stu = importlib.import_module("generative_recommenders.modules.stu")
    common = importlib.import_module("generative_recommenders.common")
    kernels = importlib.import_module("generative_recommenders.ops.triton.triton_hstu_preprocess_and_attention")
    common.set_use_runtime_max_seq_len(True)  # or one tuned config would serve every length
    shared = {field.name for field in dataclasses.fields(stu.STULayerConfig)}
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name in shared}
    settings |= dict.fromkeys(("recompute_normed_x", "recompute_uvqk", "recompute_y"), recompute)
    stack = stu.STUStack([stu.STULayer(stu.STULayerConfig(**settings)) for _ in range(config.num_layers)])
    stack.set_hammer_kernel(common.HammerKernel.TRITON)
    use_tma = kernels._should_enable_tma if tma else lambda: False

    def forward(module: Any, batch: Batch) -> Tensor:
        with mock.patch.object(kernels, "_should_enable_tma", use_tma):  # STULayer has no switch for it
            return module(batch.x, batch.seq_offsets.diff(), batch.seq_offsets, config.max_seq_len, batch.num_targets)

    return Entry(stack, forward)


_LIBRARIES: dict[str, Callable[..., Entry]] = {
    "ours": _ours,
    "meta-tma": functools.partial(_meta, tma=True),
    "meta-pointers": functools.partial(_meta, tma=False),
}
# "+keep" turns recomputation off. Both libraries have it on by default.
CONTENDERS = {
    name + suffix: functools.partial(build, recompute=recompute)
    for suffix, recompute in {"": True, "+keep": False}.items()
    for name, build in _LIBRARIES.items()
}


def step(entry: Entry, module: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run both passes, for every gradient. Return y and dx."""
    y = entry.forward(module, batch)
    return y.detach(), torch.autograd.grad(y, [batch.x, *entry.module.parameters()], batch.dy)[0]


def relative_error(entry: Entry, config: HSTUConfig, batch: Batch) -> float:
    """The worse of the errors in what the layer adds to y and to dx, against fp64, without dropout."""
    exact = _ours(config, kernel="pytorch", recompute=False, device=batch.x.device, dtype=torch.float64)
    exact.module.load_state_dict(entry.module.state_dict())
    offsets = batch.seq_offsets[: _CHECKED_SEQUENCES + 1]
    x, dy = (each.detach()[: int(offsets[-1])].double() for each in (batch.x, batch.dy))
    first = Batch(x.requires_grad_(), dy, offsets, batch.num_targets[:_CHECKED_SEQUENCES])
    triples = zip(
        step(entry, entry.module.eval(), batch), step(exact, exact.module.eval(), first), (x, dy), strict=True
    )
    entry.module.train()
    errors = [(got[: len(x)] - right).norm() / (right - residual).norm() for got, right, residual in triples]
    return float(torch.stack(errors).max().detach())


def measure(workload: Workload, config: HSTUConfig, args: argparse.Namespace) -> list[dict[str, Any]]:
    """One row for each contender in each mode."""
    torch.manual_seed(0)
    torch.compiler.reset()
    device = torch.device(args.device)
    batch, calls, rows = make_batch(workload, config, device), {}, {}
    for name in tqdm(args.contenders, desc=workload.name, leave=False):
        try:
            entry = CONTENDERS[name](config)
        except ImportError as error:
            tqdm.write(f"{name} is left out: {error}")
            continue
        entry.module.to(device, batch.x.dtype)
        error_against_fp64 = relative_error(entry, config, batch)
        for mode in args.modes:
            ours = name.startswith("ours")
            module = torch.compile(entry.module, fullgraph=ours) if mode == "compiled" else entry.module
            call = functools.partial(step, entry, module, batch)
            try:
                call()
            except Exception as error:
                if ours or mode == "eager":
                    raise
                tqdm.write(f"{name} does not compile: {str(error).splitlines()[0]}")
                continue
            calls[name, mode] = call
            rows[name, mode] = {"error": error_against_fp64, "peak_bytes": peak_bytes(call, device)}
    times = time_calls(calls, device, repeats=args.repeats, lead_ms=_HOST_MS * config.num_layers)
    return [
        {"workload": workload.name, "contender": name, "mode": mode, "ms": ms, **rows[name, mode]}
        for (name, mode), ms in times.items()
    ]


def format_table(rows: list[dict[str, Any]]) -> str:
    """Each speed-up is over the fastest right STULayer, eager or compiled, with the same recomputation."""
    lines = [f"{'workload':11}{'contender':20}{'mode':9}{'ms':>9}{'speed-up':>10}{'peak MiB':>10}{'error':>8}"]
    for row in rows:
        rivals = [
            other["ms"]
            for other in rows
            if other["workload"] == row["workload"]
            and other["contender"].startswith("meta")
            and other["error"] < TOLERANCE
            and other["contender"].partition("+")[2] == row["contender"].partition("+")[2]
        ]
        speedup = f"{min(rivals) / row['ms']:.2f}x" if rivals else "-"
        peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.0f}"
        lines.append(
            f"{row['workload']:11}{row['contender']:20}{row['mode']:9}{row['ms']:9.3f}{speedup:>10}{peak:>10}"
            f"{row['error']:8.4f}{'' if row['error'] < TOLERANCE else '  WRONG RESULTS'}"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--config", type=Path, default=DEFAULT_PATH.with_name("dlrm-v3.toml"), help="the layer's shape")
    parser.add_argument("--layers", type=int, default=1, help="how many to stack")
    parser.add_argument("--workloads", nargs="+", default=["jagged-2k", "skewed-8k"], help="whose lengths to take")
    parser.add_argument("--workload-file", type=Path, default=DEFAULT_PATH, help="where they are described")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="who is timed")
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"], help="how")
    parser.add_argument("--repeats", type=int, default=15, help="timings to take the median of")
    parser.add_argument("--device", default="cuda", help="where to run")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    try:
        config = dataclasses.replace(HSTUConfig.from_toml(args.config), num_layers=args.layers)
        workloads = load_workloads(args.workload_file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if unknown := [name for name in args.workloads if name not in workloads]:
        parser.error(f"unknown workloads {unknown}; choose from {list(workloads)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    machine = describe_machine(usable_device(parser, args.device))

    rows: list[dict[str, Any]] = []
    for workload in (workloads[name] for name in args.workloads):
        mask: dict[str, Any] = {
            "max_seq_len": workload.max_len,
            "max_attn_len": workload.window,
            "contextual_seq_len": workload.context,
        }
        # STULayer has no bias, so neither side gets one.
        rows += measure(workload, dataclasses.replace(config, **mask, position_bias_len=0, time_bias_buckets=0), args)
        if args.json:
            args.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1), encoding="utf-8")
    print(machine, format_table(rows), sep="\n")
    if any(row["contender"].startswith("ours") and not row["error"] < TOLERANCE for row in rows):
        parser.exit(1, "error: our results are wrong\n")


if __name__ == "__main__":
    main()
