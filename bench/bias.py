"""`python -m bench.bias`: what the relative position and time bias costs in time and memory.

Results are checked against fp64 before they are timed. Needs a CUDA GPU.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

import hstu_ops
from bench.timing import host_us, peak_bytes, time_calls
from bench.workloads import PASSES, Batch, Workload, load_workloads, make_batch
from hstu_ops import RelativeBias

BUCKETS = 128
CLOCKS = ("seconds", "milliseconds", "shuffled")
PAPER_SHAPES = ((1, 50), (2, 25), (8, 32))  # heads and their dim
LEAD_MS = 4  # a backward with terms makes a dozen launches
_WORST_ERROR = 0.005
_WORST_PADDED_ERROR = 0.05  # it rounds to bf16 after every step
_RESULTS = ("out", "dq", "dk", "dv", "the first bias's gradient", "the second bias's gradient")


class Row(NamedTuple):
    """One figure of ours beside its baseline's."""

    case: str
    measure: str
    value: float
    baseline: float
    ratio: float


def draw_bias(batch: Batch, clock: str, seed: int = 0) -> RelativeBias:
    """Tables for each head, and times whose gaps are log-normal: a minute in the median, and one in 130 over a day."""
    rng, workload, device = np.random.RandomState(seed), batch.workload, batch.q.device
    sequences = [rng.uniform(1.6e9, 1.7e9) + rng.lognormal(math.log(60), 3, n).cumsum() for n in batch.lengths]
    if clock == "shuffled":
        sequences = [rng.permutation(times) for times in sequences]
    times = (np.concatenate(sequences) * (1000 if clock == "milliseconds" else 1)).astype(np.int64)
    position, time = (
        torch.tensor(rng.normal(0, 0.5, (workload.heads, width)), dtype=torch.float32, device=device).requires_grad_()
        for width in (2 * workload.max_len - 1, BUCKETS)
    )
    return RelativeBias(position, time, torch.tensor(times, device=device))


def attend(batch: Batch, bias: RelativeBias | None, **keywords: Any) -> Tensor:
    """Without a bias this is the baseline, on the portable kernels."""
    kernel = "triton" if bias is None else "auto"
    return hstu_ops.hstu_mha(**batch.arguments(), relative_bias=bias, kernel=kernel, **keywords)


def gradients(out: Tensor, batch: Batch, bias: RelativeBias | None) -> tuple[Tensor, ...]:
    leaves = [batch.q, batch.k, batch.v] + ([] if bias is None else [bias.position, bias.time])
    return torch.autograd.grad(out, leaves, batch.dout, retain_graph=True)


def exact_results(batch: Batch, bias: RelativeBias) -> tuple[Tensor, ...]:
    """The whole batch in fp64, as every sequence adds to the tables' gradients."""
    leaves = [x.detach().double().requires_grad_() for x in (batch.q, batch.k, batch.v, bias.position, bias.time)]
    arguments = batch.arguments() | dict(zip("qkv", leaves, strict=False))
    out = hstu_ops.hstu_mha(**arguments, relative_bias=RelativeBias(*leaves[3:], bias.key_times), kernel="pytorch")
    return out.detach(), *torch.autograd.grad(out, leaves, batch.dout.double())


def check(what: str, results: tuple[Tensor, ...], exact: tuple[Tensor, ...], worst: float = _WORST_ERROR) -> None:
    for name, result, expected in zip(_RESULTS[: len(exact)], results, exact, strict=True):
        error = float((result.detach() - expected).norm() / expected.norm())
        if not error <= worst:
            raise SystemExit(f"{what}: {name} has a relative error of {error:.3g}, over {worst}")


def overhead_rows(workload: Workload, seed: int, repeats: int) -> list[Row]:
    """Time and extra memory, beside the portable kernels without a bias."""
    batch = make_batch(workload, seed=seed)
    biases = {clock: draw_bias(batch, clock, seed) for clock in CLOCKS}
    setups: dict[str, tuple[RelativeBias | None, bool]] = {clock: (bias, False) for clock, bias in biases.items()}
    setups |= {"milliseconds, deterministic": (biases["milliseconds"], True), "plain": (None, False)}
    exact: dict[int, tuple[Tensor, ...]] = {}
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    for name, (bias, deterministic) in setups.items():
        out = attend(batch, bias, deterministic=deterministic)
        calls[name, "forward"] = partial(attend, batch, bias, deterministic=deterministic)
        calls[name, "backward"] = partial(gradients, out, batch, bias)
        if bias is not None:
            if id(bias) not in exact:
                exact[id(bias)] = exact_results(batch, bias)
            check(name, (out, *gradients(out, batch, bias)), exact[id(bias)])
    ms = time_calls(calls, repeats=repeats, lead_ms=LEAD_MS)
    memory = {key: peak_bytes(call) or 0 for key, call in calls.items()}

    rows = []
    for name in list(setups)[:-1]:
        case = f"{workload.name}, {name}"
        for each in PASSES:
            biased, plain = ms[name, each], ms["plain", each]
            rows.append(Row(case, f"{each} ms", biased, plain, biased / plain))
        extra = max(memory[name, each] - memory["plain", each] for each in PASSES)
        size = batch.q.nbytes
        rows.append(Row(case, "extra MB, and q's", extra / 1e6, size / 1e6, extra / size))
    for each in PASSES:
        biased, plain = (host_us(calls[name, each]) for name in ("seconds", "plain"))
        rows.append(Row(f"{workload.name}, seconds", f"{each} host us", biased, plain, biased / plain))
    return rows


def padded_attention(batch: Batch, bias: RelativeBias) -> Callable[[], Tensor]:
    """Causal attention as the paper's code has it: padded to [batch, heads, N, N], in q's dtype, with no sync."""
    workload, device = batch.workload, batch.q.device
    size, offsets = workload.max_len, batch.seq_offsets.long()
    slots = torch.arange(size, device=device)
    # Indices and masks are built once, outside the timed span, which favours this baseline.
    real = (slots < offsets.diff()[:, None]).flatten().nonzero()[:, 0]
    distance = (slots - slots[:, None] + size - 1).flatten()
    causal = (slots <= slots[:, None]).to(batch.q.dtype) / size

    def pad(x: Tensor) -> Tensor:
        return x.new_zeros(workload.batch * size, *x.shape[1:]).index_copy(0, real, x).unflatten(0, (-1, size))

    def run() -> Tensor:
        q, k, v = (pad(x).transpose(1, 2) for x in (batch.q, batch.k, batch.v))
        times = pad(bias.key_times)
        bucket = ((times[:, :, None] - times[:, None]).abs().clamp(min=1).log() / 0.301).long().clamp(max=BUCKETS - 1)
        by_time = bias.time.index_select(1, bucket.flatten()).view(-1, *bucket.shape).transpose(0, 1)
        by_position = bias.position.index_select(1, distance).view(-1, size, size)
        scores = q @ k.mT * workload.dim**-0.5 + (by_time + by_position).to(q.dtype)
        return ((silu(scores) * causal) @ v).transpose(1, 2).flatten(0, 1).index_select(0, real)

    return run


def graphed_step(
    forward: Callable[[], Tensor], batch: Batch, bias: RelativeBias | None
) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
    """A graph of the forward and backward passes, and the results of its first replay."""

    def step() -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *gradients(out, batch, bias)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    graph.replay()
    return graph, results


def paper_rows(heads: int, dim: int, seed: int, repeats: int) -> list[Row]:
    batch = make_batch(Workload("paper", 128, heads, dim, 200, "uniform", targets=(0, 0)), seed=seed)
    bias, case = draw_bias(batch, "seconds", seed), f"128 x 200, {heads} x {dim}"
    exact, padded = exact_results(batch, bias), padded_attention(batch, bias)
    frozen = RelativeBias(bias.position.detach(), bias.time.detach(), bias.key_times)
    our_graph, our_results = graphed_step(partial(attend, batch, bias), batch, bias)
    padded_graph, padded_results = graphed_step(padded, batch, bias)
    # The baseline spends most of its time on the time table's gradient, so it is also timed without.
    padded_frozen = padded_attention(batch, frozen)
    frozen_graph, _ = graphed_step(padded_frozen, batch, None)
    check(case, our_results, exact)
    check(f"{case}, padded", padded_results, exact, _WORST_PADDED_ERROR)
    graphs = {"ours": our_graph, "padded": padded_graph, "frozen": frozen_graph}
    ms = time_calls({name: graph.replay for name, graph in graphs.items()}, repeats=repeats)
    ours = ms["ours"]
    return [
        Row(case, "step ms, and padded", ours, ms["padded"], ms["padded"] / ours),
        Row(case, "and padded, tables frozen", ours, ms["frozen"], ms["frozen"] / ours),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.bias", description=__doc__)
    parser.add_argument("--workload", default="jagged-2k", choices=list(load_workloads()))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the rows")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    import triton  # only here, so that the module imports on a machine without it

    workload, settings = load_workloads()[options.workload], (options.seed, options.repeats)
    rows = overhead_rows(workload, *settings)
    for heads, dim in PAPER_SHAPES:
        rows += paper_rows(heads, dim, *settings)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    print(*(f"{name} {value}" for name, value in machine.items()), sep=", ")
    print("\n| Case | Measure | Ours | Baseline | Ratio |\n|---|---|--:|--:|--:|")
    for row in rows:
        print(f"| {row.case} | {row.measure} | {row.value:.3f} | {row.baseline:.3f} | {row.ratio:.3f} |")
    if options.json:
        record = machine | {"seed": options.seed, "rows": [row._asdict() for row in rows]}
        options.json.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
