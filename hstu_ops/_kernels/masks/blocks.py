"""All that a kernel knows of the masks: which streamed blocks its held rows visit, and which pairs in them are hidden.

Blocks count from a sequence's first key, or from its first query. Without key ranges they follow from the HSTU mask by
arithmetic, as `BlockRuns`, and with them they are read from a `BlockList`.
Rows past a sequence's end are loaded as zeros and never stored.
"""

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import Tile, is_blank, query_shift
from hstu_ops._kernels.score.activation import HIDDEN
from hstu_ops._kernels.score.axes import Axes

from .hstu import FULL, SequenceMask, hide_unseen
from .ranges import Lists, hide_outside_ranges, listed_block_at, listed_blocks
from .runs import BlockRuns, all_blocks, block_at, count_steps, key_blocks, needs_mask, query_blocks, steps_before


@triton.jit
def runs_of(
    tile: Tile,
    mask: SequenceMask,
    row: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    MASK: tl.constexpr,
) -> BlockRuns:
    """The blocks that the HSTU mask leaves to held rows [row, row + ROWS)."""
    if MASK == FULL and KEYS_HELD:
        runs = all_blocks(tile.queries, tile.queries + BLOCK_N - 1, BLOCK_N)
    elif MASK == FULL:
        runs = all_blocks(tile.length, tile.length, BLOCK_N)
    elif KEYS_HELD:
        runs = query_blocks(mask, row, query_shift(tile), ROWS, BLOCK_N)
    else:
        runs = key_blocks(mask, query_shift(tile) + row, ROWS, BLOCK_N)
    return runs


@triton.jit
def blocks_of(
    lists: Lists,
    tile: Tile,
    mask: SequenceMask,
    row: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """The blocks for held rows [row, row + ROWS), with their first step and the end of their steps."""
    if RANGES:
        blocks, first, end = listed_blocks(lists, tile, row, ROWS, BLOCK_N, KEYS_HELD)
    else:
        blocks = runs_of(tile, mask, row, ROWS, BLOCK_N, KEYS_HELD, MASK)
        first, end = 0, tl.where(is_blank(tile), 0, count_steps(blocks))
    return blocks, first, end


@triton.jit
def part_of(
    whole: tl.tuple,
    lists: Lists,
    tile: Tile,
    mask: SequenceMask,
    row: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """As `blocks_of`, in the steps of the `whole` tile. Blocks at either end may be for its other rows alone."""
    if RANGES:
        blocks, first, end = listed_blocks(lists, tile, row, ROWS, BLOCK_N, KEYS_HELD)
    else:
        own = runs_of(tile, mask, row, ROWS, BLOCK_N, KEYS_HELD, MASK)
        first = steps_before(whole, block_at(own, 0))
        end = steps_before(whole, block_at(own, count_steps(own) - 1) + 1)
        blocks = BlockRuns(
            whole.end0, whole.start1, whole.end1, whole.start2, whole.end2, own.unmasked_start, own.unmasked_end
        )
    return blocks, first, end


@triton.jit
def visit(blocks: tl.tuple, step: tl.tensor, RANGES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's block, and whether it may hold hidden pairs."""
    if RANGES:
        at, masked = listed_block_at(blocks, step)
    else:
        at = block_at(blocks, step)
        masked = needs_mask(blocks, at)
    return at, masked


@triton.jit
def hide(
    half: tl.tensor,
    lists: Lists,
    tile: Tile,
    mask: SequenceMask,
    held: tl.tensor,
    streamed: tl.tensor,
    axes: Axes,
    KEYS_HELD: tl.constexpr,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Give weight zero to a tile's hidden half scores. `held` and `streamed` are its first rows on either side."""
    if KEYS_HELD:
        first, queries, j = query_shift(tile) + streamed, axes.columns[None, :], held + axes.rows[:, None]
    else:
        first, queries, j = query_shift(tile) + held, axes.rows[:, None], streamed + axes.columns[None, :]
    if MASK != FULL:
        half = hide_unseen(half, mask, first + queries, j)
    elif not RANGES:
        half = tl.where(j < tile.length, half, HIDDEN)  # a dense term may hold anything there
    if RANGES:
        half = hide_outside_ranges(half, lists, tile, first, queries, j, RANGES, PTX)
    return half
