"""Compare a contender's output and gradients with fp64, on a few sequences of the batch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import hstu_ops
from bench.workloads import Batch

# This tells wrong from imprecise: some peers accumulate in bf16. The errors themselves are reported.
TOLERANCE = 0.05
_LEAST_ROWS = 64  # the error over fewer rows is too noisy to compare
_MOST_DENSE_ROWS = 16384  # 2 GiB for each matrix of scores


class Sample(NamedTuple):
    """The exact "out", "dq", "dk" and "dv" of one head of one sequence."""

    rows: slice
    head: int
    exact: dict[str, torch.Tensor]


def exact_samples(batch: Batch) -> list[Sample]:
    """Compute the longest, the first, the last and a short sequence, each on another head."""
    lengths = batch.lengths
    usable = np.flatnonzero(lengths >= min(_LEAST_ROWS, lengths.max()))
    # A mask that is off by one shows most in the shortest.
    chosen = {lengths.argmax(), usable[0], usable[-1], usable[lengths[usable].argmin()]}
    heads = batch.workload.heads
    return [_exact(batch, int(index), (heads - 1 - turn) % heads) for turn, index in enumerate(sorted(chosen)[::-1])]


def _exact(batch: Batch, index: int, head: int) -> Sample:
    start, length = int(batch.lengths[:index].sum()), int(batch.lengths[index])
    rows = slice(start, start + length)
    q, k, v, dout = (tensor.detach()[rows, head, None].double() for tensor in (batch.q, batch.k, batch.v, batch.dout))
    arguments: dict[str, Any] = batch.arguments() | {
        "q": q.requires_grad_(),
        "k": k.requires_grad_(),
        "v": v.requires_grad_(),
        "seq_offsets": batch.seq_offsets.new_tensor([0, length]),
        "num_targets": batch.num_targets[index, None],
    }
    if length <= _MOST_DENSE_ROWS:
        out = hstu_ops.reference_hstu_mha(**arguments)
    else:
        out = hstu_ops.hstu_mha(**arguments, kernel="pytorch")
    results = (out.detach(), *torch.autograd.grad(out, (q, k, v), dout))
    return Sample(rows, head, {name: x[:, 0] for name, x in zip(("out", "dq", "dk", "dv"), results, strict=True)})


def relative_errors(results: Mapping[str, torch.Tensor], samples: list[Sample]) -> dict[str, float]:
    """Return each result's worst norm of the error over norm of the exact values; inf if any value is not finite."""
    errors = {}
    for name, result in results.items():
        ratios = [
            (result.detach()[rows, head].double() - exact[name]).norm() / exact[name].norm()
            for rows, head, exact in samples
        ]
        errors[name] = max(map(float, ratios)) if result.isfinite().all() else math.inf
    return errors
