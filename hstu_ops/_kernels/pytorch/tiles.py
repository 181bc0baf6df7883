"""Cuts a batch into tiles of query rows by key rows, and hands them out a bounded number at a time.

A tile lies inside one sequence, which keeps sequences apart even through NaN. Tiles of one shape are computed
together, whichever sequences they come from, so the number of Python steps follows the work and not the batch size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call
from hstu_ops._index_values import extents_of
from hstu_ops._kernels.pytorch.visibility import Intervals, row_ranges, visible_intervals

# The side of a tile, by the longest sequence that takes it. Small ones waste less on padding and on the diagonal.
_SIDES = (1, 4, 8, 16, 32, 64, 128, 256)
_LONGEST = (1, 4, 8, 16, 32, 512, 4096)

# Elements in one step's tensors: a CPU wants them in its cache, and a GPU wants few launches.
_STEP_ELEMENTS_CPU = 2**20
_STEP_ELEMENTS_GPU = 2**25


class Tiles(NamedTuple):
    """Tiles of one shape. A slot past the end of its sequence repeats the last row, and is hidden."""

    sequence: Tensor  # [tiles]
    query_positions: Tensor  # [tiles, queries], among the sequence's keys; in cross attention, among its queries
    key_positions: Tensor  # [tiles, keys]
    query_rows: Tensor  # [tiles, queries], rows of q
    key_rows: Tensor  # [tiles, keys], as seq_offsets counts them: rows of k and v, unless those are paged
    hidden: Tensor  # [tiles, 1, queries, keys]
    target_rows: Tensor | None  # [tiles, keys], rows of target_k and target_v; -1 for the history


class _Sequences(NamedTuple):
    """One int64 entry per sequence."""

    number: Tensor
    key_start: Tensor
    length: Tensor
    query_stop: Tensor
    queries: Tensor
    context: Tensor
    targets: Tensor

    def take(self, chosen: Tensor) -> "_Sequences":
        return _Sequences(*(field[chosen] for field in self))


def _sequences(call: Call) -> _Sequences:
    query_stop, queries, length, targets, _ = extents_of(call)
    context = min(call.contextual_seq_len, MAX_ROWS) if call.context_lens is None else call.context_lens.long()
    return _Sequences(
        number=torch.arange(len(length), device=length.device),
        key_start=call.seq_offsets[:-1].long(),
        length=length,
        query_stop=query_stop,
        queries=queries,
        context=(length - targets if call.trims_to_fit else length + 1).clamp_(max=context),
        targets=targets,
    )


def _ceil_div(count: Tensor, size: int) -> Tensor:
    return (count + size - 1) // size


def _key_tile_runs(intervals: Intervals, ranges: Tensor | None, positions: Tensor, side: int) -> tuple[Tensor, ...]:
    """Disjoint runs of the key tiles that each block of query rows sees: their blocks, starts and counts."""
    starts = torch.stack([torch.zeros_like(positions), intervals.start, intervals.group_start], -1).int()
    stops = torch.stack([intervals.prefix_stop, intervals.stop, positions + 1], -1).int()
    if ranges is not None:
        starts = torch.maximum(starts[..., None], ranges[..., None, :, 0])
        stops = torch.minimum(stops[..., None], ranges[..., None, :, 1])
    stops = _ceil_div(stops, side).masked_fill_(stops <= starts, 0).flatten(1)
    starts, order = (starts // side).flatten(1).sort(1)
    # In this order, an interval adds only the tiles past those of all the intervals before it.
    reached = stops.gather(1, order).cummax(1).values
    starts[:, 1:].clamp_(min=reached[:, :-1])
    block, run = (reached > starts).nonzero(as_tuple=True)
    return block, starts[block, run], (reached - starts)[block, run]


def _hidden(call: Call, intervals: Intervals, ranges: Tensor | None, positions: Tensor, keys: Tensor) -> Tensor:
    """`intervals` and `positions` are [tiles, queries, 1], and `keys` is [tiles, 1, keys]."""
    hidden = keys >= intervals.stop
    if call.max_attn_len:
        hidden |= keys < intervals.start
        if call.global_prefix_len:
            hidden &= keys >= intervals.prefix_stop
    if call.num_targets is not None or call.context_lens is not None or call.contextual_seq_len:
        hidden &= (keys < intervals.group_start) | (keys > positions)
    if ranges is not None:
        outside = torch.ones_like(hidden)
        for each in ranges.unbind(2):
            outside &= (keys < each[..., :1]) | (keys >= each[..., 1:])
        hidden |= outside
    return hidden


def _tiles_of_shape(call: Call, sequences: _Sequences, query_side: int, key_side: int) -> Iterator[Tiles]:
    device = call.q.device
    block_counts = _ceil_div(sequences.queries, query_side)
    owner = torch.repeat_interleave(block_counts)
    block_in_sequence = torch.arange(len(owner), device=device) - (block_counts.cumsum(0) - block_counts)[owner]
    blocks = sequences.take(owner[:, None])
    position_stop = blocks.queries if call.is_cross else blocks.length
    slots = position_stop - blocks.queries + block_in_sequence[:, None] * query_side
    slots = slots + torch.arange(query_side, device=device)
    is_spare = slots >= position_stop
    positions = torch.minimum(slots, position_stop - 1)
    rows = blocks.query_stop - position_stop + positions
    intervals = visible_intervals(call, positions, blocks.length, blocks.context, blocks.targets)
    ranges = row_ranges(call, rows, positions)

    # The tiles are quadratic in number, so each step finds its own from these running totals.
    run_blocks, run_starts, run_counts = _key_tile_runs(intervals, ranges, positions, key_side)
    run_ends = run_counts.cumsum(0)
    key_tile_shift = run_starts + run_counts - run_ends
    tile_count = int(run_counts.sum())

    _, heads, qk_dim = call.q.shape
    tile_elements = heads * (query_side * key_side + (query_side + key_side) * (qk_dim + call.v.shape[-1]) // 2)
    step = max((_STEP_ELEMENTS_CPU if call.q.is_cpu else _STEP_ELEMENTS_GPU) // tile_elements, 1)
    key_slots = torch.arange(key_side, device=device)
    # Spare slots see nothing. Comparisons are faster in 32 bits.
    bounds = torch.stack([*intervals, positions]).masked_fill_(is_spare, -1).int()[..., None]
    for first in range(0, tile_count, step):
        tile = torch.arange(first, min(first + step, tile_count), device=device)
        run = torch.searchsorted(run_ends, tile, right=True)
        block = run_blocks[run]
        keys = (tile + key_tile_shift[run])[:, None] * key_side + key_slots
        *tile_intervals, tile_positions = bounds[:, block]
        tile_ranges = None if ranges is None else ranges[block]
        hidden = _hidden(call, Intervals(*tile_intervals), tile_ranges, tile_positions, keys.int()[:, None])[:, None]
        keys = torch.minimum(keys, blocks.length[block] - 1)
        key_rows, target_rows = blocks.key_start[block] + keys, None
        if call.target_k is not None:
            from_end = blocks.length[block] - keys
            target_rows = torch.where(from_end <= blocks.targets[block], blocks.query_stop[block] - from_end, -1)
        yield Tiles(blocks.number[block, 0], positions[block], keys, rows[block], key_rows, hidden, target_rows)


def visible_tiles(call: Call) -> Iterator[Tiles]:
    """Every tile in which some row may see some key. The index tensors must be well formed."""
    sequences = _sequences(call)
    longest = torch.tensor(_LONGEST, device=call.q.device)
    shape = torch.bucketize(sequences.queries, longest) * len(_SIDES) + torch.bucketize(sequences.length, longest)
    has_pairs = (sequences.queries > 0) & (sequences.length > 0)
    for code in shape[has_pairs].unique().tolist():
        query_side, key_side = (_SIDES[index] for index in divmod(code, len(_SIDES)))
        chosen = ((shape == code) & has_pairs).nonzero()[:, 0]
        yield from _tiles_of_shape(call, sequences.take(chosen), query_side, key_side)
