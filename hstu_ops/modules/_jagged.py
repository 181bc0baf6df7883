"""Join jagged sequences, and take rows back out: differentiable, and without a host sync.

Each public function calls an fx-wrapped twin, because `torch.fx.wrap` does not reach a name imported elsewhere.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from hstu_ops.modules._jagged_tensor import Jagged, offsets_from, pack, unpack, weights_of

J = TypeVar("J", bound=Jagged)


def join_sequences(
    history: J, candidates: Jagged | Tensor | None = None, *, context: Jagged | Tensor | None = None
) -> tuple[J, Tensor]:
    """Lay each user's context, history and candidates end to end. Return the sequences and their `num_targets`.

    Each part is a JaggedTensor or a (values, offsets) pair. `candidates` and `context` may also be dense,
    `[batch, length, ...]`. Rows may have any shape, so timestamps join as embeddings do. The result has the form of
    `history`, and weights if every part has them. The parts' padding rows become zeros at its end.
    """
    result = _join_sequences(history, candidates, context)
    return result[0], result[1]


def take_targets(x: J, num_targets: Tensor, rows: int) -> J:
    """Return the last `num_targets[b]` rows of each sequence, in the form of `x`.

    `rows` is the result's number of rows, which the host cannot work out without a sync: pass
    `candidates.values().shape[0]`, or any upper bound. Rows past the last target are zero.
    """
    return _take_targets(x, num_targets, rows)


def take_last(x: Jagged) -> Tensor:
    """Return each sequence's last row, as `[batch, ...]`. An empty sequence gives zeros."""
    return _take_last(x)


def _join_sequences(history: Any, candidates: Any, context: Any) -> tuple[Any, Tensor]:
    history_values, history_offsets = unpack("history", history)
    given = {"context": context, "history": history, "candidates": candidates}
    parts = [_part(name, part, history_values, history_offsets) for name, part in given.items() if part is not None]
    offsets = torch.stack([part_offsets - part_offsets[0] for _, part_offsets in parts]).sum(0)
    rows = sum([values.shape[0] for values, _ in parts])
    starts, places = offsets[:-1], []
    for values, part_offsets in parts:
        places.append(_relocate(values.shape[0], part_offsets, starts, outside=rows))
        starts = starts + part_offsets.diff()
    weights = [weights_of(part) for part in given.values() if part is not None]
    present = [weight for weight in weights if weight is not None]
    joined = pack(
        history,
        _scatter([values for values, _ in parts], places, rows),
        offsets.to(history_offsets.dtype),
        _scatter(present, places, rows) if len(present) == len(parts) else None,
    )
    num_targets = parts[-1][1].diff() if candidates is not None else torch.zeros_like(starts)
    return joined, num_targets.to(history_offsets.dtype)


def _take_targets(x: Any, num_targets: Tensor, rows: int) -> Any:
    values, offsets = unpack("x", x)
    if num_targets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"num_targets must be int32 or int64, got {num_targets.dtype}")
    if num_targets.shape != (offsets.shape[0] - 1,):
        raise ValueError(f"num_targets must have shape [{offsets.shape[0] - 1}], got {list(num_targets.shape)}")
    target_offsets = offsets_from(num_targets)
    fits = ((num_targets >= 0) & (num_targets <= offsets.diff())).all()
    torch._assert_async(fits, "num_targets must lie between 0 and each sequence's length")
    torch._assert_async(target_offsets[-1] <= rows, "rows must be at least the sum of num_targets")
    sources = _relocate(rows, target_offsets, offsets[1:] - num_targets, outside=values.shape[0])
    weights = weights_of(x)
    return pack(x, _gather(values, sources), target_offsets, None if weights is None else _gather(weights, sources))


def _take_last(x: Any) -> Tensor:
    values, offsets = unpack("x", x)
    return _gather(values, torch.where(offsets.diff() > 0, offsets[1:].long() - 1, values.shape[0]))


torch.fx.wrap("_join_sequences")
torch.fx.wrap("_take_targets")
torch.fx.wrap("_take_last")


def _part(name: str, part: Any, history_values: Tensor, history_offsets: Tensor) -> tuple[Tensor, Tensor]:
    """A part's values and int64 offsets, checked against the history."""
    row_shape, batch = list(history_values.shape[1:]), history_offsets.shape[0] - 1
    if isinstance(part, Tensor):
        if part.dim() != history_values.dim() + 1:
            raise ValueError(f"a dense {name} must be [batch, length] of rows {row_shape}, got {list(part.shape)}")
        values, offsets = part.flatten(0, 1), torch.arange(part.shape[0] + 1, device=part.device) * part.shape[1]
    else:
        values, offsets = unpack(name, part)
    if offsets.shape[0] - 1 != batch:
        raise ValueError(f"{name} has {offsets.shape[0] - 1} sequences, but history has {batch}")
    if list(values.shape[1:]) != row_shape:
        raise ValueError(f"{name} has rows of shape {list(values.shape[1:])}, but history has {row_shape}")
    if values.device != history_values.device:
        raise ValueError(f"{name} is on {values.device}, but history is on {history_values.device}")
    if values.is_floating_point() != history_values.is_floating_point():
        raise TypeError(f"{name} is {values.dtype}, but history is {history_values.dtype}")
    return values, offsets.long()


def _relocate(rows: int, offsets: Tensor, starts: Tensor, outside: int) -> Tensor:
    """Where each row lies once its sequence begins at `starts[b]`, not `offsets[b]`. Padding goes to `outside`."""
    row = torch.arange(rows, device=offsets.device)
    shifts = torch.nn.functional.pad(starts - offsets[:-1], (1, 1))  # one for the padding at either end
    moved = row + shifts[torch.searchsorted(offsets.long().contiguous(), row, right=True)]
    return torch.where((row >= offsets[0]) & (row < offsets[-1]), moved, outside)


def _scatter(parts: list[Tensor], places: list[Tensor], rows: int) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:  # under autocast, a projected context meets fp32 embeddings
        dtype = torch.promote_types(dtype, part.dtype)
    joined = parts[0].new_zeros((rows + 1, *parts[0].shape[1:]), dtype=dtype)  # the last row takes the padding
    for part, place in zip(parts, places, strict=True):
        joined.index_copy_(0, place, part.to(dtype))
    return joined[:rows]


def _gather(values: Tensor, sources: Tensor) -> Tensor:
    """`values[sources]`, with zeros one past the end. A batch without rows then needs no branch of its own."""
    return torch.cat([values, values.new_zeros((1, *values.shape[1:]))]).index_select(0, sources)
