"""`python -m bench.ranges`: few queries over many keys, and masks given as `key_ranges`, beside their yardsticks.

Each contender is first checked against fp64, on a few sequences. A call with `key_ranges` builds its own block lists.
"""

import argparse
import bisect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from bench import check, contenders
from bench.bias import LEAD_MS
from bench.timing import Call, synchronize, time_calls
from bench.workloads import Batch, Workload, load_workloads, make_batch, visible_pairs
from hstu_ops import cross_hstu_mha, delta_hstu_mha, hstu_mha, masks

CASES = ("few-queries", "jagged-2k", "full-4k", "sessions", "semi-local")
KERNELS = ("auto", "hopper", "triton", "pytorch")
PASSES = ("forward", "backward", "both")
_PEER = "nvidia-cutlass"
_WORST_ERROR = 0.01

# Whether queries `[n, 1]` see keys `[m]`, by their positions in the sequence of this index.
Rule = Callable[[int, Tensor, Tensor], Tensor]


class Contender(NamedTuple):
    name: str
    forward: Callable[[], Tensor]
    rule: Rule


class Case(NamedTuple):
    """A batch, whose q holds the last `queries[b]` rows of each sequence. The first contender is the yardstick."""

    batch: Batch
    queries: np.ndarray
    contenders: list[Contender]


def workload_of(case: str) -> Workload:
    shapes = {
        "few-queries": Workload(case, 128, 4, 128, 4096, "full", targets=(256, 256)),
        "sessions": Workload(case, 64, 4, 128, 4096, "full", targets=(0, 0), window=256),
        "semi-local": Workload(case, 64, 4, 128, 4096, "full", window=256),
    }
    return shapes.get(case) or load_workloads()[case]


def _ours(name: str, kernels: list[str], rule: Rule, call: Callable[..., Tensor]) -> list[Contender]:
    return [Contender(f"{name}, {kernel}", partial(call, kernel=kernel), rule) for kernel in kernels]


def _histories(batch: Batch) -> np.ndarray:
    return batch.lengths - batch.num_targets.cpu().numpy()


def _causal(batch: Batch, window: int = 0) -> Rule:
    histories = _histories(batch).tolist()

    def rule(b: int, i: Tensor, j: Tensor) -> Tensor:
        distance = i.clamp(max=histories[b]) - j
        return (i == j) | ((distance > 0) & (distance <= (window or math.inf)))

    return rule


def _built_in(name: str, batch: Batch, kernels: list[str], window: int = 0) -> list[Contender]:
    call = partial(hstu_mha, **batch.arguments() | {"max_attn_len": window})
    return _ours(name, kernels, _causal(batch, window), call)


def _by_ranges(batch: Batch, key_ranges: Tensor, causal: bool) -> Callable[..., Tensor]:
    arguments = batch.arguments() | {"num_targets": None, "max_attn_len": 0}
    return partial(hstu_mha, **arguments, causal=causal, key_ranges=key_ranges)


def few_queries(workload: Workload, kernels: list[str], device: str, seed: int) -> Case:
    """The candidates alone attend, over a quarter to all of `max_len` keys."""
    count, longest = workload.targets[1], workload.max_len
    lengths = np.random.RandomState(seed).randint(longest // 4, longest + 1, workload.batch)
    full, rows = make_batch(workload, device, seed), workload.batch * count
    q, k, v = (
        x.detach()[:n].requires_grad_() for x, n in ((full.q, rows), (full.k, lengths.sum()), (full.v, lengths.sum()))
    )
    offsets = full.seq_offsets.new_tensor([0, *lengths.cumsum()])
    batch = replace(full, lengths=lengths, q=q, k=k, v=v, dout=full.dout[:rows], seq_offsets=offsets)
    q_offsets = offsets.new_tensor(range(0, rows + 1, count))
    rule, entries = _causal(batch), []
    try:
        peer = contenders.select([_PEER])[0].bind(batch).forward
        entries.append(Contender(_PEER, partial(peer, **{"cu_seqlens_q": q_offsets, "max_seqlen_q": count}), rule))
    except contenders.Unsupported as reason:
        print(f"{_PEER} is skipped: {reason}", file=sys.stderr)
    inputs = longest, workload.dim**-0.5, q, k, v
    entries += _ours("delta_hstu_mha", kernels, rule, partial(delta_hstu_mha, *inputs, offsets, batch.num_targets))
    cross = partial(cross_hstu_mha, *inputs, q_offsets, offsets)
    entries += _ours("cross_hstu_mha", kernels, lambda b, i, j: (i >= 0) & (j >= 0), cross)
    return Case(batch, np.full(workload.batch, count), entries)


def causal_as_ranges(workload: Workload, kernels: list[str], device: str, seed: int) -> Case:
    """The workload's whole mask as two ranges a row: the history before it, and itself."""
    batch = make_batch(workload, device, seed)
    position = np.concatenate([np.arange(length) for length in batch.lengths])
    seen = np.minimum(position, _histories(batch).repeat(batch.lengths))
    bounds = np.stack([0 * position, seen, position, position + 1], 1).reshape(-1, 2, 2)
    call = _by_ranges(batch, torch.tensor(bounds, dtype=torch.int32, device=device), causal=False)
    entries = _built_in("built-in", batch, kernels) + _ours("key_ranges", kernels, _causal(batch), call)
    return Case(batch, batch.lengths, entries)


def sessions(workload: Workload, kernels: list[str], device: str, seed: int) -> Case:
    """Causal within sessions, whose lengths are uniform from a half to one and a half of the workload's window."""
    batch, mean = make_batch(workload, device, seed), workload.window
    rows, offsets = len(batch.q), batch.seq_offsets.tolist()
    sizes = np.random.RandomState(seed).randint(mean // 2, mean + mean // 2 + 1, 2 * rows // mean + 1)
    ids = torch.tensor(np.arange(len(sizes)).repeat(sizes)[:rows], device=device)

    def rule(b: int, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (ids[offsets[b] + i] == ids[offsets[b] + j])

    call = _by_ranges(batch, masks.sessions(batch.seq_offsets, ids), causal=True)
    return _beside_windows(batch, kernels, _ours("sessions", kernels, rule, call))


def semi_local(workload: Workload, kernels: list[str], device: str, seed: int) -> Case:
    """The workload's window, and a prefix of an eighth of it."""
    batch, window, prefix = make_batch(workload, device, seed), workload.window, workload.window // 8
    histories = _histories(batch).tolist()

    def rule(b: int, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(i < histories[b], (j <= i) & ((i - j < window) | (j < prefix)), j < histories[b])

    ranges = masks.semi_local(batch.seq_offsets, len(batch.q), window, prefix, batch.num_targets)
    return _beside_windows(batch, kernels, _ours("semi-local", kernels, rule, _by_ranges(batch, ranges, causal=False)))


def _beside_windows(batch: Batch, kernels: list[str], ours: list[Contender]) -> Case:
    """First the window that leaves as many pairs visible, then the workload's."""
    case, sequences = Case(batch, batch.lengths, []), list(zip(batch.lengths, batch.num_targets.tolist(), strict=True))
    windows = range(1, batch.workload.max_len + 1)
    pairs = _pairs(case, ours[0].rule)
    equal = 1 + bisect.bisect_left(windows, pairs, key=lambda w: sum(visible_pairs(n, t, w) for n, t in sequences))
    for window in dict.fromkeys((equal, batch.workload.window)):
        case.contenders.extend(_built_in(f"window of {window}", batch, kernels, window))
    case.contenders.extend(ours)
    return case


def _visible(case: Case, rule: Rule, b: int) -> Tensor:
    keys = torch.arange(int(case.batch.lengths[b]), device=case.batch.q.device)
    return rule(b, keys[len(keys) - int(case.queries[b]) :, None], keys)


def _pairs(case: Case, rule: Rule) -> int:
    return int(sum(_visible(case, rule, b).sum() for b in range(len(case.queries))))


def _error(case: Case, rule: Rule, out: Tensor, grads: Sequence[Tensor]) -> float:
    """The worst over the output and the gradients, in one head each of the first, the longest and the last sequence."""
    batch, shape = case.batch, case.batch.workload
    of_queries, of_keys = [], []
    for turn, b in enumerate({0, int(batch.lengths.argmax()), shape.batch - 1}):
        rows, keys = (slice(int(n[:b].sum()), int(n[: b + 1].sum())) for n in (case.queries, batch.lengths))
        head = -turn % shape.heads
        q, k, v = (
            x.detach()[at, head].double().requires_grad_()
            for x, at in ((batch.q, rows), (batch.k, keys), (batch.v, keys))
        )
        exact = (silu(shape.dim**-0.5 * q @ k.T) * _visible(case, rule, b)) @ v / shape.max_len
        dq, dk, dv = torch.autograd.grad(exact, (q, k, v), batch.dout[rows, head].double())
        of_queries.append(check.Sample(rows, head, {"out": exact.detach(), "dq": dq}))
        of_keys.append(check.Sample(keys, head, {"dk": dk, "dv": dv}))
    errors = check.relative_errors({"out": out, "dq": grads[0]}, of_queries)
    errors |= check.relative_errors({"dk": grads[1], "dv": grads[2]}, of_keys)
    return float(np.max(list(errors.values())))


def _checked_calls(case: Case, contender: Contender) -> tuple[dict[str, Call], float]:
    batch = case.batch

    def backward(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (batch.q, batch.k, batch.v), batch.dout, retain_graph=True)

    out = contender.forward()
    grads = backward(out)
    error = _error(case, contender.rule, out, grads)
    for grad in grads:  # the next contender gets this memory, and must not pass by leaving it unwritten
        grad.fill_(math.nan)
    if not error <= (worst := check.TOLERANCE if contender.name == _PEER else _WORST_ERROR):
        raise ValueError(f"a relative error of {error:.3g}, over {worst}")
    calls = contender.forward, partial(backward, out), lambda: backward(contender.forward())
    return dict(zip(PASSES, calls, strict=True)), error


def measure(workload: Workload, kernels: list[str], repeats: int, device: str, seed: int) -> Iterator[list[str]]:
    """The cells of a table's line for each contender. One that is wrong or raises has only its name and the reason."""
    make: Any = {"few-queries": few_queries, "sessions": sessions, "semi-local": semi_local}
    case = make.get(workload.name, causal_as_ranges)(workload, kernels, device, seed)
    calls: dict[tuple[str, str], Call] = {}
    passed = []
    for contender in case.contenders:
        try:
            own, error = _checked_calls(case, contender)
        except Exception as fault:
            synchronize(device)  # raises if the contender took the CUDA context with it
            yield [contender.name, f"failed: {type(fault).__name__}: {fault}"]
        else:
            calls |= {(contender.name, each): call for each, call in own.items()}
            passed.append((contender.name, _pairs(case, contender.rule), error))
    ms = time_calls(calls, device, repeats=repeats, seed=seed, lead_ms=LEAD_MS)
    for name, pairs, error in passed:
        yardstick, its_pairs, _ = passed[0]
        times = [f"{ms[name, each]:.3f}" for each in PASSES]
        ratios = [f"{ms[name, each] / pairs / (ms[yardstick, each] / its_pairs):.2f}" for each in PASSES]
        yield [name, f"{pairs / 1e6:.1f}", *times, *ratios, f"{error:.1e}"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ranges", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["auto"])
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    on_gpu = torch.cuda.is_available()
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU, at a tiny size'}, torch {torch.__version__}\n")
    print("A ratio is the time for each visible pair, over that of the first line of its case that was timed.\n")
    columns = ["Million pairs", *(f"{each} {unit}" for unit in ("ms", "ratio") for each in PASSES), "Error"]
    print(f"| Case | Contender | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    has_failed = False
    for case in options.cases:
        workload = workload_of(case) if on_gpu else shrunk(workload_of(case))
        for cells in measure(workload, options.kernels, options.repeats, "cuda" if on_gpu else "cpu", options.seed):
            print(f"| {case} | {' | '.join(cells)} |", flush=True)
            has_failed |= cells[1].startswith("failed") and cells[0] != _PEER
    return int(has_failed)


def shrunk(workload: Workload) -> Workload:
    least, most = (min(count, 8) for count in workload.targets)
    return replace(workload, batch=3, heads=2, max_len=96, targets=(least, most), window=min(workload.window, 16))


if __name__ == "__main__":
    sys.exit(main())
