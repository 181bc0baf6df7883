"""Where sequences lie in a jagged tensor, and how to lay them out differently without a sync."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Rows(NamedTuple):
    """Sequence `b` is `counts[b]` rows from `starts[b]` on, in a tensor of `total` rows."""

    starts: Tensor
    counts: Tensor
    total: int


def offsets_of(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0), (1, 0))


def pack(rows: Rows) -> tuple[Rows, Tensor]:
    """The layout of the same sequences with no gaps between them, and its offsets."""
    offsets = offsets_of(rows.counts)
    return Rows(offsets[:-1], rows.counts, rows.total), offsets


def interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 1).flatten()


def split_sequences(offsets: Tensor, cuts: Tensor) -> Tensor:
    """The offsets of twice as many sequences: each is cut in two at row `cuts[b]`."""
    return torch.cat([interleave(offsets[:-1], cuts), offsets[-1:]])


def locate(starts: Tensor, ends: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` rows, the first sequence that ends after it, or else the last, and the row's place in it."""
    row = torch.arange(total, device=ends.device)
    owner = torch.searchsorted(ends[:-1].long().contiguous(), row, right=True)
    return owner, row - starts[owner]


def _gather(x: Tensor, source_starts: Tensor, target: Rows) -> Tensor:
    if x.shape[0] == 0:
        return x.new_zeros(target.total, *x.shape[1:])
    owner, place = locate(target.starts, target.starts + target.counts, target.total)
    is_spare = (place < 0) | (place >= target.counts[owner])
    rows = (source_starts[owner] + place).clamp(0, x.shape[0] - 1)
    return x[rows].masked_fill_(is_spare[:, None, None], 0)


class _Move(torch.autograd.Function):
    """The backward is the move back, where that of an index would sort the rows or add them atomically."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source_starts: Tensor, target_starts: Tensor, counts: Tensor, total: int
    ) -> Tensor:
        ctx.save_for_backward(source_starts, target_starts, counts)
        ctx.source_total = x.shape[0]
        return _gather(x, source_starts, Rows(target_starts, counts, total))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        source_starts, target_starts, counts = ctx.saved_tensors
        return _gather(grad, target_starts, Rows(source_starts, counts, ctx.source_total)), None, None, None, None


def move(x: Tensor, source: Rows, target: Rows) -> Tensor:
    """A copy of x in another layout of the same counts, with zeros outside the sequences."""
    if torch.compiler.is_compiling():  # torch 2.11 traces `_Move` into a backward that returns zeros
        return _gather(x, source.starts, target)
    return _Move.apply(x, source.starts, target.starts, source.counts, target.total)
