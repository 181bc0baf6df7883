"""Join and split jagged sequences, and take rows out: differentiable, and without a host sync.

Malformed offsets raise on a CPU. Elsewhere they send every row to a spare one, and the result is filled with a mark.

Each public function calls an fx-wrapped twin, because `torch.fx.wrap` does not reach a name imported elsewhere.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._private_apis.pytorch import assert_in_graph
from hstu_ops.modules._jagged_tensor import Jagged, is_plain, offsets_from, pack, unpack, values_of, weights_of

J = TypeVar("J", bound=Jagged)
Part: TypeAlias = Jagged | Tensor
Context: TypeAlias = Part | list[Any] | None

_INDICES = (torch.int32, torch.int64)


class _MalformedError(ValueError, RuntimeError):
    """A ValueError, as from `hstu_mha`, and a RuntimeError, as from the same check once it is compiled."""


class _Span(NamedTuple):
    """A run of rows in each sequence, and the number of rows of the tensor that is to hold them all."""

    name: str
    starts: Tensor
    lengths: Tensor
    rows: Any


@overload
def join_sequences(history: J, candidates: Part | None = None, *, context: Context = None) -> tuple[J, Tensor]: ...
@overload
def join_sequences(
    history: J,
    candidates: Part | None = None,
    *,
    context: Context = None,
    timestamps: Part,
    candidate_timestamps: Part | None = None,
) -> tuple[J, Tensor, Tensor]: ...
def join_sequences(
    history: J,
    candidates: Part | None = None,
    *,
    context: Context = None,
    timestamps: Part | None = None,
    candidate_timestamps: Part | None = None,
) -> tuple[Any, ...]:
    """Lay each user's context, history and candidates end to end. Return the sequences and their `num_targets`.

    Each part is a JaggedTensor or a (values, offsets) pair. `candidates` and `context` may also be dense,
    `[batch, length, ...]`, and `context` may be a list of features. Rows may have any shape. The result has the form of
    `history`, and weights if every part has them. The parts' padding rows become zeros at its end.

    `timestamps` and `candidate_timestamps` have a time for each row of the history and of the candidates. With them, a
    third result has the time of each joined row, which is 0 in the context.
    """
    result = _join_sequences(history, candidates, context, timestamps, candidate_timestamps)
    return (result[0], result[1]) if timestamps is None else (result[0], result[1], result[2])


def split_sequences(
    x: J, num_targets: Tensor, rows: Sequence[int], *, context_lens: Tensor | int | None = None
) -> tuple[J, ...]:
    """Undo `join_sequences`: return the history and the targets, and before them the context if it has `context_lens`.

    `rows` has each result's number of rows, or any upper bound, as for `take_targets`. Each has the form of `x`.
    """
    result = _split_sequences(x, num_targets, rows, context_lens)
    return (result[0], result[1]) if context_lens is None else (result[0], result[1], result[2])


def take_targets(x: J, num_targets: Tensor, rows: int) -> J:
    """Return the last `num_targets[b]` rows of each sequence, in the form of `x`.

    `rows` is the result's number of rows, which the host cannot work out without a sync: pass
    `candidates.values().shape[0]`, or any upper bound. Rows past the last target are zero.
    """
    return _take_targets(x, num_targets, rows)


def take_last(x: Jagged) -> Tensor:
    """Return each sequence's last row, as `[batch, ...]`. An empty sequence gives zeros."""
    return _take_last(x)


def _join_sequences(
    history: Any, candidates: Any, context: Any, timestamps: Any = None, candidate_timestamps: Any = None
) -> tuple[Any, ...]:
    history_values, history_offsets = checked_unpack("history", history)
    given = {"context": context} if context is not None else {}
    if isinstance(context, tuple) and not (len(context) == 2 and is_plain(context[1]) and context[1].dim() == 1):
        raise TypeError("a tuple for context must be (values, offsets); put several features in a list")
    if isinstance(context, list):
        given = {f"context[{index}]": feature for index, feature in enumerate(context)}
    given["history"] = history
    if candidates is not None:
        given["candidates"] = candidates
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
    num_targets = num_targets.masked_fill(is_malformed, -1).to(history_offsets.dtype)
    if timestamps is None and candidate_timestamps is None:
        return joined, num_targets
    times = [times_of("timestamps", timestamps, "history", history)]
    if candidates is not None:
        times.append(times_of("candidate_timestamps", candidate_timestamps, "candidates", candidates))
    elif candidate_timestamps is not None:
        raise TypeError("candidate_timestamps was given without candidates")
    return joined, num_targets, _scatter(times, places[-len(times) :], rows, is_malformed)


def _split_sequences(x: Any, num_targets: Tensor, rows: Any, context_lens: Any) -> list[Any]:
    values, offsets = checked_unpack("x", x)
    names = ["the history's lengths", "num_targets"]
    if context_lens is not None:
        names = ["context_lens", *names]
    if not isinstance(rows, (tuple, list)) or len(rows) != len(names):
        parts = "history and targets" if context_lens is None else "context, history and targets"
        raise TypeError(f"rows must have {len(names)} counts, of the {parts}, got {rows!r}")
    offsets = offsets.long()
    is_malformed = check_offsets("x", values.shape[0], offsets) | check_counts("num_targets", num_targets, offsets)
    starts, target_starts = offsets[:-1], offsets[1:] - num_targets
    spans = [(starts, target_starts - starts), (target_starts, num_targets)]
    if context_lens is not None:
        if not isinstance(context_lens, Tensor):
            context_lens = torch.full_like(starts, _checks.as_integer("context_lens", context_lens))
        is_malformed = is_malformed | check_counts("context_lens", context_lens, offsets, num_targets)
        history_starts = starts + context_lens
        spans = [(starts, context_lens), (history_starts, target_starts - history_starts), spans[1]]
    return _take(x, values, [_Span(names[i], *spans[i], rows[i]) for i in range(len(names))], is_malformed)


def _take_targets(x: Any, num_targets: Tensor, rows: Any) -> Any:
    values, offsets = checked_unpack("x", x)
    offsets = offsets.long()
    is_malformed = check_offsets("x", values.shape[0], offsets) | check_counts("num_targets", num_targets, offsets)
    return _take(x, values, [_Span("num_targets", offsets[1:] - num_targets, num_targets, rows)], is_malformed)[0]


def _take(x: Any, values: Tensor, spans: list[_Span], is_malformed: Tensor) -> list[Any]:
    """Each span of every sequence, in the form of x."""
    all_rows, all_offsets = [], []
    for name, _, lengths, rows in spans:
        too_few = f"rows must be at least the sum of {name}"
        if not (isinstance(rows, Tensor) and rows.dim() == 0 and rows.dtype in _INDICES):  # such a tensor costs a sync
            rows = _checks.as_integer("rows", rows)
            if not torch.compiler.is_compiling() and rows < 0:
                raise _MalformedError(f"{too_few}, got {rows}")
        all_rows.append(rows)
        all_offsets.append(offsets_from(lengths))
        is_malformed = is_malformed | refuse(all_offsets[-1][-1] > rows, too_few)
    weights = weights_of(x)
    padded_values = _with_blank_row(values, is_malformed)
    padded_weights = None if weights is None else _with_blank_row(weights, is_malformed)
    taken = []
    for span, rows, offsets in zip(spans, all_rows, all_offsets, strict=True):
        sources = _relocate(rows, offsets, span.starts, values.shape[0], is_malformed)
        span_weights = None if padded_weights is None else padded_weights.index_select(0, sources)
        taken.append(
            pack(x, padded_values.index_select(0, sources), offsets.masked_fill(is_malformed, -1), span_weights)
        )
    return taken


def _take_last(x: Any) -> Tensor:
    values, offsets = checked_unpack("x", x)
    offsets = offsets.long()
    is_malformed = check_offsets("x", values.shape[0], offsets)
    sources = (offsets[1:] - 1).masked_fill((offsets[1:] == offsets[:-1]) | is_malformed, values.shape[0])
    return _with_blank_row(values, is_malformed).index_select(0, sources)


torch.fx.wrap("_join_sequences")
torch.fx.wrap("_split_sequences")
torch.fx.wrap("_take_targets")
torch.fx.wrap("_take_last")


def checked_unpack(name: str, x: Any) -> tuple[Tensor, Tensor]:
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


def nan_where(is_wrong: Tensor, x: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # torch 2.8 cannot save a program that has NaN as a constant
        return torch.where(is_wrong, x.new_full((), -1, dtype=torch.float32).sqrt().to(x.dtype), x)
    return x.masked_fill(is_wrong, torch.nan)


def at_most(x: Tensor, size: int | Tensor) -> Tensor:
    """Under `torch.jit.trace` a size is a tensor on the CPU, which `clamp` refuses beside one on a GPU."""
    return x.minimum(size) if isinstance(size, Tensor) else x.clamp(max=size)


def check_offsets(name: str, rows: int, offsets: Tensor) -> Tensor:
    """Whether these int64 offsets are malformed."""
    earlier = torch.nn.functional.pad(offsets, (1, 0))[:-1]
    is_malformed = (at_most(offsets.maximum(earlier), rows) != offsets).any()
    return refuse(is_malformed, f"the offsets of {name} must not decrease, and must lie between 0 and its rows")


def check_per_sequence(name: str, counts: Tensor, offsets: Tensor) -> None:
    """Raise unless `counts` has an integer for each sequence."""
    _checks.check_are_tensors({name: counts})
    if counts.dtype not in _INDICES:
        raise TypeError(f"{name} must be int32 or int64, got {counts.dtype}")
    if counts.shape != (offsets.shape[0] - 1,):
        raise ValueError(f"{name} must have shape [{offsets.shape[0] - 1}], got {list(counts.shape)}")
    if counts.device != offsets.device:
        raise ValueError(f"{name} is on {counts.device}, but x is on {offsets.device}")


def check_counts(name: str, counts: Tensor, offsets: Tensor, num_targets: Tensor | None = None) -> Tensor:
    """Whether some sequence has not that many rows, beside its targets."""
    check_per_sequence(name, counts, offsets)
    room, less = (offsets.diff(), "") if num_targets is None else (offsets.diff() - num_targets, " less its targets")
    misfits = (counts < 0) | (counts > room)
    return refuse(misfits.any(), f"{name} must lie between 0 and each sequence's length{less}")


def times_of(name: str, times: Any, owner_name: str, owner: Any) -> Tensor:
    """An int64 time for each row of `owner`, which may be dense."""
    if times is None:
        raise TypeError(f"{name} is needed, with a time for each row of {owner_name}")
    times, rows = values_of(name, times), values_of(owner_name, owner)
    shape = rows.shape[: 2 if is_plain(owner) else 1]
    if times.is_floating_point() or times.is_complex() or times.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, got {times.dtype}")
    if times.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, a time for each row of {owner_name}, got {list(times.shape)}")
    if times.device != rows.device:
        raise ValueError(f"{name} is on {times.device}, but {owner_name} is on {rows.device}")
    return times.flatten().long()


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
        values, offsets = checked_unpack(name, part)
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
    zero = like.new_zeros((), dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        blank = nan_where(is_malformed, zero)
    else:
        mark = True if dtype == torch.bool else torch.iinfo(dtype).min or torch.iinfo(dtype).max
        blank = torch.where(is_malformed, zero.new_full((), mark), zero)
    return blank.expand(rows, *like.shape[1:])


def _scatter(parts: list[Tensor], places: list[Tensor], rows: int, is_malformed: Tensor) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:  # under autocast, a projected context meets fp32 embeddings
        dtype = torch.promote_types(dtype, part.dtype)
    joined = _blank_rows(parts[0], rows + 1, dtype, is_malformed).clone()  # the last row takes the padding
    for part, place in zip(parts, places, strict=True):
        joined.index_copy_(0, place, part.to(dtype))
    return joined[:rows]


def _with_blank_row(values: Tensor, is_malformed: Tensor) -> Tensor:
    """Padding is gathered from one row past the end. A batch without rows then needs no branch of its own."""
    return torch.cat([values, _blank_rows(values, 1, values.dtype, is_malformed)])
