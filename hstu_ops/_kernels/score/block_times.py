"""The times of streamed blocks: BLOCK_N for each, filled up with its sequence's last, and their range.

Block `at` of the sequence `b` that begins at row `start` has the number `start // BLOCK_N + b + at`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.build import offset_at

from .tables import along, read

BLOCKS_PER_PROGRAM = tl.constexpr(32)


class BlockTimes(NamedTuple):
    times: tl.tensor  # [blocks, BLOCK_N]: the lower 32 bits
    ranges: tl.tensor  # [blocks, 2]: the least and the greatest


class Extent(NamedTuple):
    """One sequence's keys, or its queries."""

    sequence: tl.tensor
    start: tl.tensor
    rows: tl.tensor


@triton.jit
def _number(extent: Extent, at: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return (extent.start // BLOCK_N + extent.sequence + at).to(tl.int64)


@triton.jit
def copy_block_times(
    program: tl.tensor,
    given: tl.tensor,
    blocks: BlockTimes,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """It runs beside the table's builder, so it finds each block's sequence itself, in bounds whatever the offsets."""
    number = program * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)[:, None]
    b, width = tl.zeros_like(number), batch
    while width > 1:
        later = b + width // 2
        b = tl.where(offset_at(offsets, later, later < batch, batch, rows) // BLOCK_N + later <= number, later, b)
        width -= width // 2
    start, end = offset_at(offsets, b, b < batch, batch, rows), offset_at(offsets, b + 1, b < batch, batch, rows)
    column = tl.arange(0, BLOCK_N)[None, :]
    row = tl.minimum(start + (number - b - start // BLOCK_N) * BLOCK_N + column, end - 1)
    values = tl.load(given + tl.minimum(tl.maximum(row, 0), rows - 1))
    place = number.to(tl.int64)
    tl.store(blocks.times + place * BLOCK_N + column, values.to(tl.int32))
    tl.store(blocks.ranges + 2 * place, tl.min(values, 1, keep_dims=True))
    tl.store(blocks.ranges + 2 * place + 1, tl.max(values, 1, keep_dims=True))


@triton.jit
def read_times(blocks: BlockTimes, extent: Extent, at: tl.tensor, columns: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    BLOCK_N: tl.constexpr = columns.shape[1]
    times = blocks.times + _number(extent, at, BLOCK_N) * BLOCK_N
    # A thread holds neighbouring columns, so it reads two at once.
    both = read(along(times, columns & ~1, 1).to(tl.pointer_type(tl.int64)), PTX)
    return tl.where(columns & 1 == 0, both, both >> 32).to(tl.int32)


@triton.jit
def read_ranges(
    blocks: BlockTimes, extent: Extent, at: tl.tensor, BLOCK_N: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Blocks past the sequence's end get the last one's."""
    bounds = blocks.ranges + 2 * _number(extent, tl.minimum(at, (extent.rows - 1) // BLOCK_N), BLOCK_N)
    return read(bounds, PTX), read(bounds + 1, PTX)
