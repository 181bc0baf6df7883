"""Which tiles a block of rows must visit under the mask, and which of them need no masking.

Rows past a sequence's end are loaded as zeros and never stored, so they need no masking either.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .hstu import Sight, group_start, key_interval, lowest_rank, prefix_end, rank


class Walk(NamedTuple):
    """Up to three ascending runs of tiles, the first from tile 0. Bounds count tiles."""

    end0: tl.tensor
    start1: tl.tensor
    end1: tl.tensor
    start2: tl.tensor
    end2: tl.tensor
    clear_start: tl.tensor  # every pair in tiles [clear_start, clear_end) is visible
    clear_end: tl.tensor


@triton.jit
def steps_before(walk: Walk, tile: tl.tensor) -> tl.tensor:
    second = _clamp(tile, walk.start1, walk.end1) - walk.start1
    third = _clamp(tile, walk.start2, walk.end2) - walk.start2
    return tl.minimum(tile, walk.end0) + second + third


@triton.jit
def steps_of(walk: Walk) -> tl.tensor:
    return walk.end0 + (walk.end1 - walk.start1) + (walk.end2 - walk.start2)


@triton.jit
def tile_at(walk: Walk, step: tl.tensor) -> tl.tensor:
    tile = tl.where(step < walk.end0, step, step + (walk.start1 - walk.end0))
    return tl.where(tile < walk.end1, tile, tile + (walk.start2 - walk.end1))


@triton.jit
def needs_mask(walk: Walk, tile: tl.tensor) -> tl.tensor:
    return (tile < walk.clear_start) | (tile >= walk.clear_end)


@triton.jit
def walk_keys(sight: Sight, row: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> Walk:
    """The key tiles that queries [row, row + ROWS) see."""
    last = tl.minimum(row + ROWS, sight.length) - 1
    # An interval's bounds grow with the row, but for a jump where the context, the window or the history ends.
    top_first, top_end = key_interval(sight, row)
    bottom_first, bottom_end = key_interval(sight, last)
    latest_first, _ = key_interval(sight, _clamp(sight.full_from - 1, row, last))
    _, early_end = key_interval(sight, _clamp(sight.context, row, last))
    _, late_end = key_interval(sight, _clamp(sight.history - 1, row, last))
    first = tl.minimum(top_first, bottom_first)
    end = tl.maximum(tl.maximum(top_end, bottom_end), late_end)
    clear_end = tl.minimum(tl.minimum(top_end, bottom_end), early_end)
    prefix = tl.maximum(prefix_end(sight, row), prefix_end(sight, last))
    return _cover(prefix, first, end, group_start(sight, row), last + 1, latest_first, clear_end, STEP)


@triton.jit
def walk_queries(sight: Sight, row: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> Walk:
    """The query tiles that see keys [row, row + ROWS)."""
    last = tl.minimum(row + ROWS, sight.length) - 1
    history, length, window = sight.history, sight.length, sight.window
    has_history = row < history
    windowed = (window > 0) & (row >= sight.prefix)
    low, high = rank(sight, row), rank(sight, last)

    behind = tl.minimum(low - window, sight.full_from)
    first = tl.where(sight.causal, row, tl.where(windowed & (behind > lowest_rank(sight)), behind, 0))
    end = tl.where(windowed & (window < history - high), high + window + 1, length)
    end = tl.where(has_history, end, tl.where(sight.causal, 0, history))

    # Last come the full rows if these keys are history, and their own groups if they are targets.
    tail_first = tl.where(has_history, tl.maximum(sight.full_from, 0), row)
    group_end = tl.minimum(group_start(sight, last) + sight.group, length)
    tail_end = tl.where(has_history, tl.where(sight.full_from <= history, length, 0), group_end)

    clear_first = tl.where(sight.causal, last + 1, tl.where(window > 0, tl.maximum(high - window, 0), 0))
    clear_end = tl.where((window > 0) & (window < history - low), low + window + 1, length + STEP - 1)
    clear_end = tl.where(last < history, clear_end, 0)
    context = tl.where(has_history, sight.context, 0)
    return _cover(context, first, end, tail_first, tail_end, clear_first, clear_end, STEP)


@triton.jit
def _cover(
    end0: tl.tensor,
    start1: tl.tensor,
    end1: tl.tensor,
    start2: tl.tensor,
    end2: tl.tensor,
    clear_start: tl.tensor,
    clear_end: tl.tensor,
    STEP: tl.constexpr,
) -> Walk:
    """Cover three runs of rows, which may overlap or be empty, with tiles. Rows before start1 join only run 0."""
    end0 = _tiles(end0 + STEP - 1, STEP)
    start1 = tl.maximum(_tiles(start1, STEP), end0)
    end1 = tl.maximum(_tiles(end1 + STEP - 1, STEP), start1)
    start2 = tl.maximum(_tiles(start2, STEP), end1)
    end2 = tl.maximum(_tiles(end2 + STEP - 1, STEP), start2)
    return Walk(end0, start1, end1, start2, end2, _tiles(clear_start + STEP - 1, STEP), _tiles(clear_end, STEP))


@triton.jit
def _tiles(rows: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    # Unsigned division by a power of two is one shift.
    return (rows.to(tl.uint32) // STEP).to(tl.int32)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
