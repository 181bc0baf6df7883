"""Cuts a batch into tiles of query rows by key rows, and hands them out a bounded number at a time.

A tile lies inside one sequence, which keeps sequences apart even through NaN. Tiles of one shape are computed
together, whichever sequences they come from, so the number of Python steps follows the work and not the batch size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call, query_offsets_of
from hstu_ops._kernels.pytorch.visibility import Intervals, visible_intervals

# The side of a tile, by the longest sequence that takes it. Small ones waste less on padding and on the diagonal.
_SIDES = (1, 4, 8, 16, 32, 64, 128, 256)
_LONGEST = (1, 4, 8, 16, 32, 512, 4096)

# Elements in one step's tensors: a CPU wants them in its cache, and a GPU wants few launches.
_STEP_ELEMENTS_CPU = 2**20
_STEP_ELEMENTS_GPU = 2**25


class Tiles(NamedTuple):
    """Tiles of one shape. A slot past the end of its sequence repeats the last row, and is hidden."""

    sequence: Tensor  # [tiles]
    query_positions: Tensor  # [tiles, queries], counted inside the sequence
    key_positions: Tensor  # [tiles, keys]
    query_rows: Tensor  # [tiles, queries], rows of q
    key_rows: Tensor  # [tiles, keys], as seq_offsets counts them: rows of k and v, unless those are paged
    hidden: Tensor  # [tiles, 1, queries, keys]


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
    key_offsets = call.seq_offsets.long()
    query_offsets = query_offsets_of(call).long()
    length = key_offsets.diff()
    return _Sequences(
        number=torch.arange(len(length), device=length.device),
        key_start=key_offsets[:-1],
        length=length,
        query_stop=query_offsets[1:],
        queries=query_offsets.diff(),
        context=(
            torch.full_like(length, min(call.contextual_seq_len, MAX_ROWS))
            if call.context_lens is None
            else torch.minimum(call.context_lens, length + 1)
        ),
        targets=torch.zeros_like(length) if call.num_targets is None else call.num_targets.long(),
    )


def _ceil_div(count: Tensor, size: int) -> Tensor:
    return (count + size - 1) // size


def _key_tile_runs(intervals: Intervals, positions: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """For each block of query rows, three disjoint runs of key tiles that cover what it sees: starts and counts."""
    prefix_stop = _ceil_div(intervals.prefix_stop.amax(1), side)
    start = torch.maximum(intervals.start.amin(1) // side, prefix_stop)
    stop = torch.maximum(_ceil_div(intervals.stop.amax(1), side), start)
    group_start = torch.maximum(intervals.group_start.amin(1) // side, stop)
    group_stop = torch.maximum(positions[:, -1] // side + 1, group_start)
    starts = torch.stack([torch.zeros_like(start), start, group_start], 1)
    stops = torch.stack([prefix_stop, stop, group_stop], 1)
    return starts.flatten(), (stops - starts).flatten()


def _hidden(call: Call, intervals: Intervals, positions: Tensor, keys: Tensor) -> Tensor:
    """`intervals` and `positions` are [tiles, queries, 1], and `keys` is [tiles, 1, keys]."""
    hidden = keys >= intervals.stop
    if call.max_attn_len:
        hidden |= keys < intervals.start
        if call.global_prefix_len:
            hidden &= keys >= intervals.prefix_stop
    if call.num_targets is not None or call.context_lens is not None or call.contextual_seq_len:
        hidden &= (keys < intervals.group_start) | (keys > positions)
    return hidden


def _tiles_of_shape(call: Call, sequences: _Sequences, query_side: int, key_side: int) -> Iterator[Tiles]:
    device = call.q.device
    block_counts = _ceil_div(sequences.queries, query_side)
    owner = torch.repeat_interleave(block_counts)
    block_in_sequence = torch.arange(len(owner), device=device) - (block_counts.cumsum(0) - block_counts)[owner]
    blocks = sequences.take(owner[:, None])
    slots = blocks.length - blocks.queries + block_in_sequence[:, None] * query_side
    slots = slots + torch.arange(query_side, device=device)
    is_spare = slots >= blocks.length
    positions = torch.minimum(slots, blocks.length - 1)
    rows = blocks.query_stop - blocks.length + positions
    intervals = visible_intervals(call, positions, blocks.length, blocks.context, blocks.targets)

    # The tiles are quadratic in number, so each step finds its own from these running totals.
    run_starts, run_counts = _key_tile_runs(intervals, positions, key_side)
    run_ends = run_counts.cumsum(0)
    key_tile_shift = run_starts + run_counts - run_ends
    tile_count = int(run_ends[-1])

    _, heads, qk_dim = call.q.shape
    tile_elements = heads * (query_side * key_side + (query_side + key_side) * (qk_dim + call.v.shape[-1]) // 2)
    step = max((_STEP_ELEMENTS_CPU if call.q.is_cpu else _STEP_ELEMENTS_GPU) // tile_elements, 1)
    key_slots = torch.arange(key_side, device=device)
    # Spare slots see nothing. Comparisons are faster in 32 bits.
    bounds = torch.stack([*intervals, positions]).masked_fill_(is_spare, -1).int()[..., None]
    for first in range(0, tile_count, step):
        tile = torch.arange(first, min(first + step, tile_count), device=device)
        run = torch.searchsorted(run_ends, tile, right=True)
        block = run // 3
        keys = (tile + key_tile_shift[run])[:, None] * key_side + key_slots
        *tile_intervals, tile_positions = bounds[:, block]
        hidden = _hidden(call, Intervals(*tile_intervals), tile_positions, keys.int()[:, None])
        keys = torch.minimum(keys, blocks.length[block] - 1)
        key_rows = blocks.key_start[block] + keys
        yield Tiles(blocks.number[block, 0], positions[block], keys, rows[block], key_rows, hidden[:, None])


def visible_tiles(call: Call) -> Iterator[Tiles]:
    """Every tile in which some row may see some key. The index tensors must be well formed."""
    sequences = _sequences(call)
    longest = torch.tensor(_LONGEST, device=call.q.device)
    shape = torch.bucketize(sequences.queries, longest) * len(_SIDES) + torch.bucketize(sequences.length, longest)
    has_queries = sequences.queries > 0
    for code in shape[has_queries].unique().tolist():
        query_side, key_side = (_SIDES[index] for index in divmod(code, len(_SIDES)))
        chosen = ((shape == code) & has_queries).nonzero()[:, 0]
        yield from _tiles_of_shape(call, sequences.take(chosen), query_side, key_side)
