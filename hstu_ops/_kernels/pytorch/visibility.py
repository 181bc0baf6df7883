"""The mask, as three intervals of key positions for each query row, and the ranges that narrow them."""

from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call, has_ranges


class Intervals(NamedTuple):
    """A row at position i sees keys `[0, prefix_stop)`, `[start, stop)` and `[group_start, i]`.

    `start <= group_start`, and the intervals may overlap.
    """

    prefix_stop: Tensor
    start: Tensor
    stop: Tensor
    group_start: Tensor


def visible_intervals(call: Call, position: Tensor, length: Tensor, context: Tensor, targets: Tensor) -> Intervals:
    """All tensors are int64, and broadcast to the shape of `position`."""
    if call.is_cross:
        first = torch.zeros_like(position)
        return Intervals(prefix_stop=first, start=first, stop=first + length, group_start=position + 1)
    history_stop = length - targets
    is_target = position >= history_stop
    is_context = position < context
    # A sequence with no room for its context and targets shows each row only itself.
    is_short = history_stop < context
    shift = (context - 1).clamp(min=0)
    top = history_stop - shift
    rank = torch.minimum((position - shift).clamp(min=0), top)

    def first_position(of_rank: Tensor) -> Tensor:
        return torch.where(of_rank > top, length, torch.where(of_rank > 0, of_rank + shift, 0))

    def stop_within(reach: Tensor | int) -> Tensor:
        stop = position + 1 if call.causal else first_position(rank + reach + 1)
        stop = torch.where(is_context, torch.maximum(stop, history_stop), stop)
        return torch.where(is_target, history_stop, stop).masked_fill_(is_short, 0)

    reach: Tensor | int = min(call.max_attn_len, MAX_ROWS) or MAX_ROWS
    if call.min_full_attn_seq_len:
        reach = torch.where(rank >= top - min(call.min_full_attn_seq_len, MAX_ROWS), MAX_ROWS, reach)
    in_group = (position - history_stop) % call.target_group_size
    return Intervals(
        prefix_stop=stop_within(MAX_ROWS).clamp_(max=call.global_prefix_len),
        start=first_position(rank - reach).masked_fill_(is_short, 0),
        stop=stop_within(reach),
        group_start=torch.where(is_target & ~is_short, position - in_group, position),
    )


def row_ranges(call: Call, row: Tensor, position: Tensor) -> Tensor | None:
    """`key_ranges`, cut to `keys_before` and `keys_after`: int32 [*row.shape, ranges, 2]. None if there are none."""
    if not has_ranges(call):
        return None
    before, after = (MAX_ROWS if side < 0 else min(side, MAX_ROWS) for side in (call.keys_before, call.keys_after))
    window = torch.stack([position - before, position + after + 1], -1).clamp_(0, MAX_ROWS)[..., None, :]
    if call.key_ranges is None:
        return window.int()
    return call.key_ranges[row].long().clamp_(window[..., :1], window[..., 1:]).int()
