"""`python -m bench.ranks`: balanced batches and context parallelism, with each rank's share timed in turn on one GPU.

Under context parallelism the ranks first run together, and are checked against one GPU. Nothing crosses a link, so
the times for NVLink and InfiniBand are projections from the bytes.
"""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.machine import describe_machine, usable_device
from bench.one_process import Rank, run_together
from bench.timing import Call, peak_bytes, time_calls, wall_us
from bench.workloads import Workload, load_workloads
from hstu_ops import HSTUAttention, HSTUConfig, HSTUStack
from hstu_ops.distributed import ContextParallel, balance

CASES = ("balance", "one-128k", "long-16k", "window-128k")
LINKS = {"NVLink": 450e9, "InfiniBand": 50e9}  # bytes a second each way, for one H100: the makers' peak rates
_BALANCED_RANKS, _SEQUENCES_PER_RANK = 16, 64
_WORST_ERROR = 0.02  # between two results in bf16


def workload_of(case: str, shrink: int) -> Workload:
    known, one = load_workloads(), Workload(case, 1, 4, 128, 2**17, "full", targets=(0, 0))
    workload = {
        "balance": dataclasses.replace(known["skewed-8k"], batch=_BALANCED_RANKS * _SEQUENCES_PER_RANK),
        "one-128k": one,
        "window-128k": dataclasses.replace(one, window=1024),
    }.get(case) or known[case]
    sizes = {name: -(-getattr(workload, name) // shrink) for name in ("max_len", "window", "dim")}
    return dataclasses.replace(workload, **sizes)  # type: ignore[arg-type]


class Model:
    """The attention alone if `layers` is 0, and else a stack that recomputes."""

    def __init__(self, workload: Workload, layers: int, device: torch.device) -> None:
        heads, dim = workload.heads, workload.dim
        config = HSTUConfig(heads * dim, heads, dim, dim, workload.max_len, max(layers, 1), 0.0, True, workload.window)
        self.name = f"{layers} layer{'s' * (layers > 1)}" if layers else "attention"
        self.lead_ms = 6 + 6 * layers
        self._factory: dict[str, Any] = {"device": device, "dtype": getattr(torch, workload.dtype)}
        self._module = (HSTUStack if layers else HSTUAttention)(config, **self._factory)
        self._inputs, self._width = 1 if layers else 3, heads * dim
        # The attention alone has no projections to count.
        self.config = config if layers else dataclasses.replace(config, embedding_dim=1)

    def draw(self, rows: int) -> list[Tensor]:
        """The inputs, and last the output's gradient."""
        return [torch.randn(rows, self._width, **self._factory) for _ in range(self._inputs + 1)]

    def step(self, tensors: Sequence[Tensor], num_targets: Tensor, **keywords: Any) -> list[Tensor]:
        """Both passes. Returns the output and the inputs' gradients."""
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        y = self._module(*inputs, num_targets, **keywords)
        grads = torch.autograd.grad(y, [*inputs, *self._module.parameters()], tensors[-1])
        return [y.detach(), *grads[: len(inputs)]]

    def on_one_gpu(self, tensors: Sequence[Tensor], lengths: np.ndarray, targets: np.ndarray) -> Call:
        offsets, num_targets = (torch.tensor(x).int().to(tensors[0].device) for x in ([0, *lengths.cumsum()], targets))
        return partial(self.step, [x[: lengths.sum()] for x in tensors], num_targets, seq_offsets=offsets)


def time_balance(workload: Workload, model: Model, device: torch.device, repeats: int, seed: int) -> dict[str, str]:
    lengths, targets = workload.draw(seed)
    splits = {
        "as loaded": np.arange(len(lengths)).reshape(_BALANCED_RANKS, -1),
        "balanced": balance(lengths, _BALANCED_RANKS).numpy(),
        "with the config": balance(lengths, _BALANCED_RANKS, model.config, targets).numpy(),
    }
    tensors = model.draw(max(lengths[parts].sum(1).max() for parts in splits.values()))
    calls = {
        (name, rank): model.on_one_gpu(tensors, lengths[part], targets[part])
        for name, parts in splits.items()
        for rank, part in enumerate(parts)
    }
    times, cells = time_calls(calls, device, repeats=repeats, lead_ms=model.lead_ms), {}
    by_split = {name: [times[name, rank] for rank in range(_BALANCED_RANKS)] for name in splits}
    for name, each in by_split.items():
        cells[f"{name}: slowest rank, ms"] = f"{max(each):.2f}"
        cells[f"{name}: over the mean"] = f"{max(each) / statistics.mean(each):.3f}"
        if name != "as loaded":
            cells[f"{name}: gain"] = f"{max(by_split['as loaded']) / max(each):.2f}x"
    return cells


class _Share(NamedTuple):
    group: Rank
    step: Call
    planned_step: Call  # deals and plans first, as for a new batch
    input_bytes: int
    error: float


def time_context(
    workload: Workload, model: Model, device: torch.device, repeats: int, seed: int, ranks: int
) -> dict[str, str]:
    lengths, targets = workload.draw(seed)
    tensors = model.draw(lengths.sum())
    whole, num_targets = model.on_one_gpu(tensors, lengths, targets), torch.tensor(targets)
    expected: Any = whole()

    def join(group: Rank) -> _Share:
        make = partial(ContextParallel, [0, *lengths.cumsum()], group, config=model.config, num_targets=num_targets)
        parallel = make()
        step = partial(model.step, own := [parallel.shard(x) for x in tensors], num_targets)
        pairs = zip(step(parallel=parallel), map(parallel.shard, expected), strict=True)
        error = torch.stack([(x.float() - exact).norm() / exact.float().norm() for x, exact in pairs]).max()
        held = sum(x.nbytes for x in own)
        return _Share(group, partial(step, parallel=parallel), lambda: step(parallel=make()), held, float(error))

    shares = run_together(ranks, join)
    if not all(share.error <= _WORST_ERROR for share in shares):
        raise ValueError(f"the ranks' relative errors against one GPU are {[share.error for share in shares]}")
    link_bytes = [max(map(sum, zip((0, 0), *share.group.transfers, strict=True))) for share in shares]
    for share in shares:
        share.group.noise = tensors[0]

    # A GPU slows down under a lasting load, so each rank repeats its step for as long as the whole batch takes.
    calls = {"whole": whole} | {f"{rank}": partial(_repeat, share.step, ranks) for rank, share in enumerate(shares)}
    one_ms, *spans = time_calls(calls, device, repeats=repeats, lead_ms=ranks * model.lead_ms).values()
    rank_ms = [span / ranks for span in spans]
    planned_ms = wall_us({0: shares[rank_ms.index(max(rank_ms))].planned_step}, device, repeats, 1)[0] / 1e3
    cells = {
        "one GPU, ms": f"{one_ms:.2f}",
        "slowest rank, ms": f"{max(rank_ms):.2f}",
        "over an even share": f"{max(rank_ms) * ranks / one_ms:.3f}",
        "by the wall clock, with planning, ms": f"{planned_ms:.1f}",
        "most MB over a rank's link, one way": f"{max(link_bytes) / 1e6:.3g}",
    }
    for link, rate in LINKS.items():  # from all transfers hidden behind the kernels, to none
        costs = [(ms, 1e3 * count / rate) for ms, count in zip(rank_ms, link_bytes, strict=True)]
        cells[f"projected for {link}, ms"] = f"{max(map(max, costs)):.2f} to {max(map(sum, costs)):.2f}"
    if device.type == "cuda":
        one_peak = _peak(whole, device) + sum(x.nbytes for x in tensors)
        peak = max(_peak(share.step, device) + share.input_bytes for share in shares)
        cells |= {"one GPU's peak, MB": f"{one_peak / 1e6:.0f}", "a rank's, over that": f"{peak / one_peak:.3f}"}
    return cells


def _repeat(step: Call, times: int) -> None:
    for _ in range(times):
        step()


def _peak(step: Call, device: torch.device) -> int:
    """Autograd's thread frees a step's gradients late. Freed during the next, they would lower its count."""
    with torch.autograd.set_multithreading_enabled(False):
        step()
        return peak_bytes(step, device) or 0


def _table(columns: dict[str, dict[str, str]]) -> Iterator[str]:
    yield f"\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    for name in next(iter(columns.values())):
        yield f"| {name} | {' | '.join(cells[name] for cells in columns.values())} |"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ranks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--layers", nargs="+", type=int, default=[0, 1], help="0 is the attention alone")
    parser.add_argument("--ranks", type=int, default=8, help="that share a batch under context parallelism")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths")
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths and head dims, for a quick look")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args(arguments)
    if min(given.ranks, given.repeats, given.shrink) < 1 or min(given.layers) < 0:
        parser.error("--ranks, --repeats and --shrink must be at least 1, and --layers at least 0")
    device = usable_device(parser, given.device)
    print(f"{describe_machine(device)}; forward and backward")
    for case in given.cases:
        workload = workload_of(case, given.shrink)
        measure: Any = time_balance if case == "balance" else partial(time_context, ranks=given.ranks)
        models = (Model(workload, layers, device) for layers in given.layers)
        columns = {
            f"{case}, {each.name}": measure(workload, each, device, given.repeats, given.seed) for each in models
        }
        print(*_table(columns), sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
