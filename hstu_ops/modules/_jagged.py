"""Join jagged sequences, and take rows back out: differentiable, and without a host sync.

Malformed offsets raise on a CPU. Elsewhere they send every row to a spare one, and the result is filled with a mark.

Each public function calls an fx-wrapped twin, because `torch.fx.wrap` does not reach a name imported elsewhere.
"""

import functools
import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._private_apis.pytorch import assert_in_graph
from hstu_ops.modules._jagged_tensor import Jagged, is_plain, offsets_from, pack, unpack, weights_of

J = TypeVar("J", bound=Jagged)

_INDICES = (torch.int32, torch.int64)


class _MalformedError(ValueError, RuntimeError):
    """A ValueError, as from `hstu_mha`, and a RuntimeError, as from the same check once it is compiled."""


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
    history_values, history_offsets = _unpack("history", history)
    named = {"context": context, "history": history, "candidates": candidates}
    given = {name: part for name, part in named.items() if part is not None}
    parts = [_part(name, part, history_values, history_offsets) for name, part in given.items()]
    jagged = [
        (name, part[0].shape[0], part[1]) for name, part in zip(given, parts, strict=True) if not is_plain(given[name])
    ]
    is_malformed = functools.reduce(operator.or_, [check_offsets(*each) for each in jagged])
    offsets = torch.stack([part_offsets - part_offsets[0] for _, part_offsets in parts]).sum(0)
    rows = sum([values.shape[0] for values, _ in parts])
    starts, places = offsets[:-1], []
    for values, part_offsets in parts:
        places.append(_relocate(values.shape[0], part_offsets, starts, rows, is_malformed))
        starts = starts + part_offsets.diff()
    weights = [weights_of(part) for part in given.values()]
    present = [weight for weight in weights if weight is not None]
    joined = pack(
        history,
        _scatter([values for values, _ in parts], places, rows, is_malformed),
        offsets.masked_fill(is_malformed, -1).to(history_offsets.dtype),
        _scatter(present, places, rows, is_malformed) if len(present) == len(parts) else None,
    )
    num_targets = parts[-1][1].diff() if candidates is not None else torch.zeros_like(starts)
    return joined, num_targets.masked_fill(is_malformed, -1).to(history_offsets.dtype)


def _take_targets(x: Any, num_targets: Tensor, rows: Any) -> Any:
    values, offsets = _unpack("x", x)
    _checks.check_are_tensors({"num_targets": num_targets})
    if num_targets.dtype not in _INDICES:
        raise TypeError(f"num_targets must be int32 or int64, got {num_targets.dtype}")
    if num_targets.shape != (offsets.shape[0] - 1,):
        raise ValueError(f"num_targets must have shape [{offsets.shape[0] - 1}], got {list(num_targets.shape)}")
    if num_targets.device != values.device:
        raise ValueError(f"num_targets is on {num_targets.device}, but x is on {values.device}")
    if not (isinstance(rows, Tensor) and rows.dim() == 0 and rows.dtype in _INDICES):  # such a tensor costs a sync
        rows = _checks.as_integer("rows", rows)
        if not torch.compiler.is_compiling() and rows < 0:
            raise _MalformedError(f"rows must be at least the sum of num_targets, got {rows}")
    offsets, target_offsets = offsets.long(), offsets_from(num_targets)
    misfits = (num_targets < 0) | (num_targets > offsets.diff())
    is_malformed = (
        check_offsets("x", values.shape[0], offsets)
        | refuse(misfits.any(), "num_targets must lie between 0 and each sequence's length")
        | refuse(target_offsets[-1] > rows, "rows must be at least the sum of num_targets")
    )
    sources = _relocate(rows, target_offsets, offsets[1:] - num_targets, values.shape[0], is_malformed)
    weights = weights_of(x)
    return pack(
        x,
        _gather(values, sources, is_malformed),
        target_offsets.masked_fill(is_malformed, -1),
        None if weights is None else _gather(weights, sources, is_malformed),
    )


def _take_last(x: Any) -> Tensor:
    values, offsets = _unpack("x", x)
    offsets = offsets.long()
    is_malformed = check_offsets("x", values.shape[0], offsets)
    sources = (offsets[1:] - 1).masked_fill((offsets[1:] == offsets[:-1]) | is_malformed, values.shape[0])
    return _gather(values, sources, is_malformed)


torch.fx.wrap("_join_sequences")
torch.fx.wrap("_take_targets")
torch.fx.wrap("_take_last")


def _unpack(name: str, x: Any) -> tuple[Tensor, Tensor]:
    """Values and offsets, with all checked that the host can see."""
    values, offsets = unpack(name, x)
    if offsets.dtype not in _INDICES:
        raise TypeError(f"the offsets or lengths of {name} must be int32 or int64, got {offsets.dtype}")
    if offsets.dim() != 1 or values.dim() == 0:
        shapes = f"{list(values.shape)} and {list(offsets.shape)}"
        raise ValueError(f"{name} must have values [rows, ...] and offsets [batch + 1], got {shapes}")
    if offsets.device != values.device:
        raise ValueError(f"the offsets of {name} are on {offsets.device}, but its values are on {values.device}")
    weights = weights_of(x)
    if weights is not None and not torch.compiler.is_compiling() and weights.shape[:1] != values.shape[:1]:
        raise ValueError(f"{name} must have a weight for each of its {values.shape[0]} rows, got {list(weights.shape)}")
    return values, offsets


def check_offsets(name: str, rows: int, offsets: Tensor) -> Tensor:
    """Whether these int64 offsets are malformed."""
    earlier = torch.nn.functional.pad(offsets, (1, 0))[:-1]
    is_malformed = (offsets.maximum(earlier).clamp(max=rows) != offsets).any()
    return refuse(is_malformed, f"the offsets of {name} must not decrease, and must lie between 0 and its rows")


def refuse(is_malformed: Tensor, message: str) -> Tensor:
    """Raise on a CPU, also in a traced program. On a GPU, that assertion would end the process's CUDA."""
    if is_malformed.is_cpu:
        try:
            assert_in_graph(~is_malformed, message)
        except RuntimeError:
            raise _MalformedError(message) from None
    return is_malformed


def _part(name: str, part: Any, history_values: Tensor, history_offsets: Tensor) -> tuple[Tensor, Tensor]:
    """A part's values and int64 offsets, checked against the history."""
    row_shape, batch = list(history_values.shape[1:]), history_offsets.shape[0] - 1
    if is_plain(part):
        if part.dim() != history_values.dim() + 1:
            raise ValueError(f"a dense {name} must be [batch, length] of rows {row_shape}, got {list(part.shape)}")
        values, offsets = part.flatten(0, 1), torch.arange(part.shape[0] + 1, device=part.device) * part.shape[1]
    else:
        values, offsets = _unpack(name, part)
    if offsets.shape[0] - 1 != batch:
        raise ValueError(f"{name} has {offsets.shape[0] - 1} sequences, but history has {batch}")
    if list(values.shape[1:]) != row_shape:
        raise ValueError(f"{name} has rows of shape {list(values.shape[1:])}, but history has {row_shape}")
    if values.device != history_values.device:
        raise ValueError(f"{name} is on {values.device}, but history is on {history_values.device}")
    if values.is_floating_point() != history_values.is_floating_point():
        raise TypeError(f"{name} is {values.dtype}, but history is {history_values.dtype}")
    return values, offsets.long()


def _relocate(rows: int, offsets: Tensor, starts: Tensor, outside: int, is_malformed: Tensor) -> Tensor:
    """Where each row lies once its sequence begins at `starts[b]`, not `offsets[b]`. Padding goes to `outside`."""
    row = torch.arange(rows, device=offsets.device)
    shifts = torch.nn.functional.pad(starts - offsets[:-1], (1, 1))  # one for the padding at either end
    moved = row + shifts[torch.searchsorted(offsets.long().contiguous(), row, right=True)]
    return torch.where((row >= offsets[0]) & (row < offsets[-1]) & ~is_malformed, moved, outside)


def _blank_rows(like: Tensor, rows: int, dtype: torch.dtype, is_malformed: Tensor) -> Tensor:
    """Zeros, or for malformed input NaN. Integers have none, so they get the value that is farthest from zero."""
    mark: float = torch.nan
    if dtype == torch.bool:
        mark = True
    elif not (dtype.is_floating_point or dtype.is_complex):
        mark = torch.iinfo(dtype).min or torch.iinfo(dtype).max
    blank = torch.where(is_malformed, like.new_full((), mark, dtype=dtype), like.new_zeros((), dtype=dtype))
    return blank.expand(rows, *like.shape[1:])


def _scatter(parts: list[Tensor], places: list[Tensor], rows: int, is_malformed: Tensor) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:  # under autocast, a projected context meets fp32 embeddings
        dtype = torch.promote_types(dtype, part.dtype)
    joined = _blank_rows(parts[0], rows + 1, dtype, is_malformed).clone()  # the last row takes the padding
    for part, place in zip(parts, places, strict=True):
        joined.index_copy_(0, place, part.to(dtype))
    return joined[:rows]


def _gather(values: Tensor, sources: Tensor, is_malformed: Tensor) -> Tensor:
    """`values[sources]`, with a blank row one past the end. A batch without rows then needs no branch of its own."""
    return torch.cat([values, _blank_rows(values, 1, values.dtype, is_malformed)]).index_select(0, sources)
