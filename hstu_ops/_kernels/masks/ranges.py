"""Key ranges, as the attention reads them: each row's bounds, and for each tile a list of the blocks to visit.

An entry of a list is a block's number times 4, plus a bit for each half of the tile that must mask the block. A block
has LIST_BLOCK rows, or a power of two times that where a sequence is so long that its lists would not fit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import TILE, Tile, is_blank, query_shift, rows_of
from hstu_ops._kernels.score.activation import HIDDEN
from hstu_ops._kernels.score.tables import along, read

from . import list_sizes

LIST_BLOCK = tl.constexpr(list_sizes.LIST_BLOCK)
UNIT = tl.constexpr(list_sizes.UNIT)
_HEADER_WORDS = tl.constexpr(list_sizes.HEADER_WORDS)
# The words of a header.
STREAMED_ROWS = tl.constexpr(0)
FIRST_UNIT = tl.constexpr(1)
COARSENESS = tl.constexpr(2)  # a block has LIST_BLOCK << this many rows
HALVES = tl.constexpr(4)  # for each half of the tile, the first entry that it sees and the end of those


class Lists(NamedTuple):
    bounds: tl.tensor  # [query rows, ranges]: a start in the lower word and a width in the upper, inside the sequence
    query_headers: tl.tensor
    query_entries: tl.tensor
    key_headers: tl.tensor
    key_entries: tl.tensor


class BlockList(NamedTuple):
    entries: tl.tensor
    steps_per_entry: tl.tensor  # as a power of two
    halves: tl.tensor  # the bits of those that the held rows lie in


@triton.jit
def header_of(lists: Lists, tile: Tile, KEYS_HELD: tl.constexpr) -> tl.tensor:
    start, _ = rows_of(tile, KEYS_HELD)
    number = start // TILE + tl.maximum(tile.sequence, 0) + tile.row // TILE
    return (lists.key_headers if KEYS_HELD else lists.query_headers) + number.to(tl.int64) * _HEADER_WORDS


@triton.jit
def listed_blocks(
    lists: Lists, tile: Tile, row: tl.tensor, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, KEYS_HELD: tl.constexpr
) -> tuple[BlockList, tl.tensor, tl.tensor]:
    """The tile's list, and the first step and the end of those that held rows [row, row + ROWS) take."""
    tl.static_assert(BLOCK_N <= LIST_BLOCK)
    header = header_of(lists, tile, KEYS_HELD)
    is_listed = ~is_blank(tile)
    unit = tl.load(header + FIRST_UNIT, is_listed, 0).to(tl.uint32).to(tl.int64)
    per_entry = tl.load(header + COARSENESS, is_listed, 0) + (LIST_BLOCK // BLOCK_N) // 2
    first, end, halves = 0, (tl.load(header + STREAMED_ROWS, is_listed, 0) + BLOCK_N - 1) // BLOCK_N, 3
    if ROWS < TILE:
        half = (row - tile.row) // LIST_BLOCK
        first = tl.load(header + HALVES + 2 * half, is_listed, 0) << per_entry
        end = tl.minimum(tl.load(header + HALVES + 2 * half + 1, is_listed, 0) << per_entry, end)
        halves = 1 << half
    entries = (lists.key_entries if KEYS_HELD else lists.query_entries) + unit * UNIT
    return BlockList(entries, per_entry, halves), first, end


@triton.jit
def listed_block_at(blocks: BlockList, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    number = step >> blocks.steps_per_entry
    entry = tl.load(blocks.entries + number).to(tl.int32)
    return step + (((entry >> 2) - number) << blocks.steps_per_entry), (entry & blocks.halves) != 0


@triton.jit
def hide_outside_ranges(
    half: tl.tensor,
    lists: Lists,
    tile: Tile,
    first: tl.tensor,
    queries: tl.tensor,
    j: tl.tensor,
    RANGES: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """`queries` count from position `first`. Those past the sequence's end read any bounds, as they hold zeros."""
    bounds = along(lists.bounds + (tile.query_start + first - query_shift(tile)).to(tl.int64) * RANGES, queries, RANGES)
    for index in tl.static_range(RANGES):
        both = read(bounds + index, PTX)
        inside = (j - both.to(tl.int32)).to(tl.uint32) < (both >> 32).to(tl.uint32)
        if index == 0:
            seen = inside
        else:
            seen |= inside
    return tl.where(seen, half, HIDDEN)
