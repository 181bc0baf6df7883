"""The blocks that the HSTU mask leaves visible to some held rows, and which of them need no masking."""

from typing import NamedTuple

import triton
import triton.language as tl

from .hstu import SequenceMask, group_start, key_interval, lowest_rank, prefix_end, rank


class BlockRuns(NamedTuple):
    """Up to three ascending runs of blocks, the first from block 0. Bounds count blocks."""

    end0: tl.tensor
    start1: tl.tensor
    end1: tl.tensor
    start2: tl.tensor
    end2: tl.tensor
    unmasked_start: tl.tensor  # every pair in blocks [unmasked_start, unmasked_end) is visible
    unmasked_end: tl.tensor


@triton.jit
def steps_before(blocks: BlockRuns, block: tl.tensor) -> tl.tensor:
    second = _clamp(block, blocks.start1, blocks.end1) - blocks.start1
    third = _clamp(block, blocks.start2, blocks.end2) - blocks.start2
    return tl.minimum(block, blocks.end0) + second + third


@triton.jit
def count_steps(blocks: BlockRuns) -> tl.tensor:
    return blocks.end0 + (blocks.end1 - blocks.start1) + (blocks.end2 - blocks.start2)


@triton.jit
def block_at(blocks: BlockRuns, step: tl.tensor) -> tl.tensor:
    block = tl.where(step < blocks.end0, step, step + (blocks.start1 - blocks.end0))
    return tl.where(block < blocks.end1, block, block + (blocks.start2 - blocks.end1))


@triton.jit
def needs_mask(blocks: BlockRuns, block: tl.tensor) -> tl.tensor:
    return (block < blocks.unmasked_start) | (block >= blocks.unmasked_end)


@triton.jit
def key_blocks(mask: SequenceMask, row: tl.tensor, ROWS: tl.constexpr, BLOCK_N: tl.constexpr) -> BlockRuns:
    """The key blocks that queries [row, row + ROWS) see."""
    last = tl.minimum(row + ROWS, mask.length) - 1
    # An interval's bounds grow with the row, but for a jump where the context, the window or the history ends.
    top_first, top_end = key_interval(mask, row)
    bottom_first, bottom_end = key_interval(mask, last)
    latest_first, _ = key_interval(mask, _clamp(mask.full_from - 1, row, last))
    _, early_end = key_interval(mask, _clamp(mask.context, row, last))
    _, late_end = key_interval(mask, _clamp(mask.history - 1, row, last))
    first = tl.minimum(top_first, bottom_first)
    end = tl.maximum(tl.maximum(top_end, bottom_end), late_end)
    unmasked_end = tl.minimum(tl.minimum(top_end, bottom_end), early_end)
    prefix = tl.maximum(prefix_end(mask, row), prefix_end(mask, last))
    return _cover(prefix, first, end, group_start(mask, row), last + 1, latest_first, unmasked_end, BLOCK_N)


@triton.jit
def query_blocks(
    mask: SequenceMask, row: tl.tensor, shift: tl.tensor, ROWS: tl.constexpr, BLOCK_N: tl.constexpr
) -> BlockRuns:
    """The query blocks that see keys [row, row + ROWS). They count from the first query, at position `shift`."""
    last = tl.minimum(row + ROWS, mask.length) - 1
    history, length, window = mask.history, mask.length, mask.window
    has_history = row < history
    windowed = (window > 0) & (row >= mask.prefix)
    low, high = rank(mask, row), rank(mask, last)

    behind = tl.minimum(low - window, mask.full_from)
    first = tl.where(mask.causal, row, tl.where(windowed & (behind > lowest_rank(mask)), behind, 0))
    end = tl.where(windowed & (window < history - high), high + window + 1, length)
    end = tl.where(has_history, end, tl.where(mask.causal, 0, history))

    # Last come the full rows if these keys are history, and their own groups if they are targets.
    tail_first = tl.where(has_history, tl.maximum(mask.full_from, 0), row)
    group_end = tl.minimum(group_start(mask, last) + mask.group, length)
    tail_end = tl.where(has_history, tl.where(mask.full_from <= history, length, 0), group_end)

    unmasked_start = tl.where(mask.causal, last + 1, tl.where(window > 0, tl.maximum(high - window, 0), 0))
    unmasked_end = tl.where((window > 0) & (window < history - low), low + window + 1, length + BLOCK_N - 1)
    unmasked_end = tl.where(last < history, unmasked_end, 0)
    context = tl.where(has_history, mask.context, 0)
    return _cover(
        _from(context, shift), _from(first, shift), _from(end, shift), _from(tail_first, shift), _from(tail_end, shift),
        _from(unmasked_start, shift), _from(unmasked_end, shift), BLOCK_N,
    )  # fmt: skip


@triton.jit
def all_blocks(rows: tl.tensor, unmasked_end: tl.tensor, BLOCK_N: tl.constexpr) -> BlockRuns:
    end = _blocks(rows + BLOCK_N - 1, BLOCK_N)
    return BlockRuns(end, end, end, end, end, end * 0, _blocks(unmasked_end, BLOCK_N))


@triton.jit
def _from(position: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.maximum(position - shift, 0)


@triton.jit
def _cover(
    end0: tl.tensor,
    start1: tl.tensor,
    end1: tl.tensor,
    start2: tl.tensor,
    end2: tl.tensor,
    unmasked_start: tl.tensor,
    unmasked_end: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> BlockRuns:
    """Cover three runs of rows, which may overlap or be empty, with blocks. Rows before start1 join only run 0."""
    end0 = _blocks(end0 + BLOCK_N - 1, BLOCK_N)
    start1 = tl.maximum(_blocks(start1, BLOCK_N), end0)
    end1 = tl.maximum(_blocks(end1 + BLOCK_N - 1, BLOCK_N), start1)
    start2 = tl.maximum(_blocks(start2, BLOCK_N), end1)
    end2 = tl.maximum(_blocks(end2 + BLOCK_N - 1, BLOCK_N), start2)
    return BlockRuns(
        end0, start1, end1, start2, end2, _blocks(unmasked_start + BLOCK_N - 1, BLOCK_N), _blocks(unmasked_end, BLOCK_N)
    )


@triton.jit
def _blocks(rows: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    # Unsigned division by a power of two is one shift.
    return (rows.to(tl.uint32) // BLOCK_N).to(tl.int32)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
