"""Ready-made `key_ranges`, built on the device without a sync. Padding rows get empty ranges.

An interval cannot describe times that are out of order, or a session that resumes after another. Such values raise on
a CPU, and on a GPU with `validate`, which syncs. Unchecked, they hide keys and never show one that the rule hides.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hstu_ops import _checks
from hstu_ops._index_values import validates_everywhere
from hstu_ops.modules._jagged import check_offsets, refuse

__all__ = ["earlier_events", "semi_local", "sessions", "sessions_by_gap"]


@torch.fx.wrap
def sessions(
    seq_offsets: Tensor, session_ids: Tensor, num_targets: Tensor | None = None, *, validate: bool = False
) -> Tensor:
    """Each row sees its own session: the run of rows that share its id, in `session_ids`, `[rows]`.

    With `causal=True` that is the session so far, and with `causal=False` all of it. Give the attention the same
    `num_targets`: each target then continues the history's last session, or opens its own.
    """
    ids = _integers("session_ids", session_ids, seq_offsets)
    rows = _locate(seq_offsets, ids.shape[0], num_targets)
    start, end = _runs(rows, ids != ids[rows.previous])
    if _is_checked(ids, validate):
        order = ids.argsort(stable=True)
        is_same = (ids[order].diff() == 0) & (rows.sequence[order].diff() == 0) & rows.is_real[order][1:]
        _refuse_any(is_same & (start[order].diff() != 0), "session_ids must not return to an earlier session")
    return _ranges(rows, start, end)


@torch.fx.wrap
def sessions_by_gap(
    seq_offsets: Tensor, times: Tensor, max_gap: int, num_targets: Tensor | None = None, *, validate: bool = False
) -> Tensor:
    """As `sessions`, where a row that comes more than `max_gap` after the one before opens a new session."""
    times, max_gap = _integers("times", times, seq_offsets), _checks.as_integer("max_gap", max_gap)
    _checks.check_at_least(0, max_gap=max_gap)
    rows = _locate(seq_offsets, times.shape[0], num_targets)
    before = times[rows.previous]
    if _is_checked(times, validate):
        _refuse_any((times < before) & rows.has_previous, _UNSORTED)
    gap = times - before  # negative if it overflows
    return _ranges(rows, *_runs(rows, (times < before) | (gap < 0) | (gap > max_gap)))


@torch.fx.wrap
def earlier_events(
    seq_offsets: Tensor,
    times: Tensor,
    num_targets: Tensor | None = None,
    *,
    query_times: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    """Each row sees the history's events whose time is strictly before its own, or before its `query_times`.

    The history must be in order of time, and the targets need not be. It is the whole mask, so the attention takes
    any `causal` and needs no `num_targets`; `causal=True` also hides later rows from a later query time.
    """
    times = _integers("times", times, seq_offsets)
    query_times = times if query_times is None else _integers("query_times", query_times, seq_offsets)
    count = times.shape[0]
    if query_times.shape[0] != count:
        raise ValueError(f"query_times must have the shape of times, [{count}], got {list(query_times.shape)}")
    rows = _locate(seq_offsets, count, num_targets)
    if _is_checked(times, validate):
        _refuse_any((times < times[rows.previous]) & rows.has_previous & ~rows.is_target, _UNSORTED)
    # One search serves all sequences, on ranks, since times with the sequence packed above them could overflow.
    ordered, base = times.sort().values, rows.sequence * (count + 1)
    latest = (base + torch.searchsorted(ordered, times).masked_fill(rows.is_target, count)).cummax(0).values
    end = torch.searchsorted(latest, base + torch.searchsorted(ordered, query_times)) - rows.first
    return _ranges(rows, torch.zeros_like(end), end)


@torch.fx.wrap
def semi_local(
    seq_offsets: Tensor, rows: int, window: int, prefix: int = 0, num_targets: Tensor | None = None
) -> Tensor:
    """TorchEasyRec's semi-local mask, for a q of `rows` rows.

    A row of the history sees the last `window` rows up to itself, and the first `prefix` that are not after it. A
    target sees the whole history and no target, not even itself. It is the whole mask, so the attention takes any
    `causal` and needs no `num_targets`. `window` is `sla_k1`, and `prefix` is `max(sla_k2, contextual_seq_len)`.
    """
    rows = _checks.as_integer("rows", rows)
    window, prefix = _checks.as_length("window", window), _checks.as_length("prefix", prefix)
    _checks.check_at_least(0, rows=rows, window=window, prefix=prefix)
    each = _locate(seq_offsets, rows, num_targets)
    end = torch.minimum(each.position + 1, each.history)
    prefix_end = torch.where(each.is_target, end, end.clamp(max=prefix))
    return _ranges(each, torch.zeros_like(end), prefix_end, torch.maximum(end - window, prefix_end), end)


_UNSORTED = "times must not decrease within a sequence: sort its events, or pass num_targets for its last rows"


class _Rows(NamedTuple):
    """One entry for each row. The padding at either end counts as a sequence, and any offsets index in bounds."""

    sequence: Tensor
    first: Tensor  # the row at which its sequence starts
    position: Tensor
    history: Tensor  # its sequence's length, less the targets
    is_real: Tensor
    is_target: Tensor
    previous: Tensor  # the row before it; for a target, the history's last
    has_previous: Tensor


def _locate(seq_offsets: Tensor, count: int, num_targets: Tensor | None) -> _Rows:
    _checks.check_are_tensors({"seq_offsets": seq_offsets})
    _checks.check_are_tensors({"num_targets": num_targets}, optional=True)
    _checks.check_field_kinds(seq_offsets.device, seq_offsets=seq_offsets, num_targets=num_targets)
    _checks.check_batch_sizes(seq_offsets, num_targets, None)
    offsets = seq_offsets.long().contiguous()
    check_offsets("the sequences", count, offsets)  # on a GPU, the attention refuses them
    histories = offsets.diff()
    if num_targets is not None:
        if offsets.is_cpu:
            _refuse_any((num_targets < 0) | (num_targets > histories), "num_targets must lie in [0, the length]")
        histories = histories - num_targets
    row = torch.arange(count, device=offsets.device)
    sequence = torch.searchsorted(offsets, row, right=True)
    first, history = pad(offsets, (1, 0))[sequence], pad(histories, (1, 1))[sequence]
    position, is_real = row - first, (sequence > 0) & (sequence < offsets.shape[0])
    before = torch.minimum(position, history)
    previous = torch.minimum(first + before - 1, row).clamp(min=0)
    return _Rows(sequence, first, position, history, is_real, position >= history, previous, before > 0)


def _runs(rows: _Rows, breaks: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's session starts and ends, if `breaks` marks the rows that do not continue the previous one's."""
    opens = breaks | ~rows.has_previous
    number = (opens | rows.is_target).cumsum(0)
    start, end = (torch.searchsorted(number, number, right=right) - rows.first for right in (False, True))
    return torch.where(rows.is_target, torch.where(opens, rows.history, start[rows.previous]), start), end


def _ranges(rows: _Rows, *bounds: Tensor) -> Tensor:
    return (torch.stack(bounds, 1) * rows.is_real[:, None]).int().unflatten(1, (len(bounds) // 2, 2))


def _integers(name: str, values: Tensor, seq_offsets: Tensor) -> Tensor:
    _checks.check_are_tensors({name: values, "seq_offsets": seq_offsets})
    if values.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {values.dtype}")
    if values.dim() != 1 or values.device != seq_offsets.device:
        raise ValueError(f"{name} must be [rows] on {seq_offsets.device}, got {list(values.shape)} on {values.device}")
    return values.long().contiguous()


def _is_checked(values: Tensor, validate: bool) -> bool:
    return values.is_cpu or validate or (not torch.compiler.is_compiling() and validates_everywhere())


def _refuse_any(faults: Tensor, message: str) -> None:
    refuse(faults.any().cpu(), message)
