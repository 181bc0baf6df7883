"""Builds the block lists of key ranges on the device, with one warp for each tile.

The query tiles go first. Each also leaves a code for every key block, from which the key tiles derive their lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.schedule.table import TILE, Tile, count_items, is_blank, query_shift, read_item, rows_of

from . import list_sizes
from .blocks import runs_of
from .hstu import MaskParams, mask_of
from .ranges import COARSENESS, FIRST_UNIT, HALVES, LIST_BLOCK, STREAMED_ROWS, UNIT, Lists, header_of
from .runs import BlockRuns, steps_before

_ROWS_PER_UNIT = tl.constexpr(list_sizes.ROWS_PER_UNIT)
_SPARE_UNITS = tl.constexpr(list_sizes.SPARE_UNITS)
_MOST_ENTRIES = tl.constexpr(2**13)  # whose numbers fit an entry
_AT_ONCE = tl.constexpr(32)  # blocks, one for each lane and for each bit of a word
_NONE = tl.constexpr(2**30)


class _Room(NamedTuple):
    """Where the lists of a sequence's tiles lie."""

    first_unit: tl.tensor
    units: tl.tensor  # for each tile
    coarseness: tl.tensor
    streamed_rows: tl.tensor
    blocks: tl.tensor
    whole_blocks: tl.tensor


class _Tally(NamedTuple):
    """Of a tile's blocks, with a value for each lane."""

    first_only: tl.tensor
    both: tl.tensor
    rows: tl.tensor  # of all that are listed
    last_code: tl.tensor  # of a block that the sequence ends inside


@triton.jit
def _room_of(tile: Tile, KEYS_HELD: tl.constexpr) -> _Room:
    start, rows = rows_of(tile, KEYS_HELD)
    streamed_start, streamed = rows_of(tile, not KEYS_HELD)
    first_unit = start.to(tl.int64) + streamed_start // _ROWS_PER_UNIT + tile.sequence.to(tl.int64) * _SPARE_UNITS
    # An eighth is left over, since paged keys may pass their sequence's pages by its targets.
    units = (rows - tl.cdiv(rows, UNIT) + streamed // _ROWS_PER_UNIT + 1) // tl.maximum(tl.cdiv(rows, TILE), 1)
    coarseness, blocks = tl.zeros_like(rows), tl.cdiv(streamed, LIST_BLOCK)
    while blocks > tl.minimum(units, _MOST_ENTRIES // UNIT) * UNIT:
        coarseness, blocks = coarseness + 1, tl.cdiv(blocks, 2)
    return _Room(first_unit, units, coarseness, streamed, blocks, streamed // LIST_BLOCK >> coarseness)


@triton.jit
def _unit_of(room: _Room, row: tl.tensor) -> tl.tensor:
    return room.first_unit + (row // TILE).to(tl.int64) * room.units


@triton.jit
def _group_of(room: _Room, block: tl.tensor, code: tl.tensor) -> tl.tensor:
    """1 if only the first half sees a block, 3 if both do, 2 if only the second does, and else 0.

    A code has a bit for each half that must mask the block, then one for each half that sees any of it. A list goes
    by group, so each half's blocks lie together. A block that the sequence ends inside is cut short, so it goes last.
    """
    return tl.where((block >= room.whole_blocks) & (code >= 4), 2, code >> 2)


@triton.jit
def _no_blocks() -> _Tally:
    zeros = tl.zeros([_AT_ONCE], tl.int32)
    return _Tally(zeros, zeros, zeros, zeros)


@triton.jit
def _count(tally: _Tally, room: _Room, block: tl.tensor, code: tl.tensor) -> _Tally:
    group, size, is_cut = _group_of(room, block, code), LIST_BLOCK << room.coarseness, block >= room.whole_blocks
    return _Tally(
        tally.first_only + (group == 1).to(tl.int32),
        tally.both + (group == 3).to(tl.int32),
        tally.rows + tl.where(group == 0, 0, tl.where(is_cut, room.streamed_rows % size, size)),
        tally.last_code | tl.where(is_cut & (group != 0), code, 0),
    )


@triton.jit
def _write_header(header: tl.tensor, tally: _Tally, room: _Room, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return where each group begins."""
    first_only, rows = tl.sum(tally.first_only), tl.sum(tally.rows)
    first_end, count = first_only + tl.sum(tally.both), tl.cdiv(rows, LIST_BLOCK << room.coarseness)
    tl.store(header + STREAMED_ROWS, rows)
    tl.store(header + FIRST_UNIT, _unit_of(room, row).to(tl.int32))
    tl.store(header + COARSENESS, room.coarseness)
    tl.store(header + HALVES, 0)
    tl.store(header + HALVES + 1, tl.where((tl.max(tally.last_code) & 4) != 0, count, first_end))
    tl.store(header + HALVES + 2, first_only)
    tl.store(header + HALVES + 3, count)
    return first_only * 0, first_only, first_end


@triton.jit
def _place(entries: tl.tensor, ends: tl.tuple, room: _Room, block: tl.tensor, code: tl.tensor) -> tuple[tl.tensor, ...]:
    """Add blocks at the `ends` of their groups, and return the new ends. One sum counts all three, a byte for each."""
    group = _group_of(room, block, code)
    shift = 8 * group
    ones = tl.where(group == 0, 0, 1 << shift)
    number = tl.where(group == 1, ends[0], tl.where(group == 3, ends[1], ends[2])) + (
        (tl.cumsum(ones, 0) >> shift) & 255
    )
    tl.store(entries + number - 1, (block * 4 + (code & 3)).to(tl.int16), group != 0)
    added = tl.sum(ones)
    return ends[0] + ((added >> 8) & 255), ends[1] + (added >> 24), ends[2] + ((added >> 16) & 255)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _any_bits(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, AXIS, _either)


@triton.jit
def _bits_between(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Bits [first, end) of the lower word of an int64."""
    first, end = tl.minimum(tl.maximum(first, 0), _AT_ONCE), tl.minimum(tl.maximum(end, 0), _AT_ONCE)
    one = tl.full([], 1, tl.int64)
    return tl.where(first < end, (one << end.to(tl.int64)) - (one << first.to(tl.int64)), 0)


@triton.jit
def _code_of_half(found: tl.tensor, runs: BlockRuns, block: tl.tensor, room: _Room, exists: tl.tensor) -> tl.tensor:
    """`found` has a bit for each block that a row touches, and a word above for those that a row leaves uncovered."""
    lane = tl.arange(0, _AT_ONCE).to(tl.int64)
    low, high = block << room.coarseness, (block + 1) << room.coarseness
    seen = (((found >> lane) & 1) != 0) & (steps_before(runs, high) > steps_before(runs, low))
    masked = (((found >> (lane + _AT_ONCE)) & 1) != 0) | (low < runs.unmasked_start) | (high > runs.unmasked_end)
    return tl.where(exists, masked.to(tl.int32) + 4 * seen.to(tl.int32), 0)


@kernel(triton.jit, any_alignment=("key_ranges",))
def hstu_list_key_blocks(
    table: tl.tensor,
    key_ranges: tl.tensor,
    lists: Lists,
    block_codes: tl.tensor,
    row_stride: tl.int64,
    range_stride: tl.int64,
    end_stride: tl.int64,
    keys_before: tl.int32,
    keys_after: tl.int32,
    causal: tl.int32,
    window: tl.int32,
    full_rows: tl.int32,
    prefix: tl.int32,
    group: tl.int32,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
    PADDED_RANGES: tl.constexpr,
) -> None:
    if tl.program_id(0) >= count_items(table, 1):
        return
    tile = read_item(table, tl.program_id(0), 1)
    if is_blank(tile):
        return
    rows, index = tile.row + tl.arange(0, TILE)[:, None], tl.arange(0, PADDED_RANGES)[None, :]
    real, q_rows = (rows < tile.queries) & (index < RANGES), (tile.query_start + rows).to(tl.int64)
    position, length = (query_shift(tile) + rows).to(tl.int64), tile.length.to(tl.int64)
    least = tl.where(keys_before < 0, 0, tl.maximum(position - keys_before, 0))
    most = tl.where(keys_after < 0, length, tl.minimum(position + keys_after + 1, length))
    if key_ranges is not None:
        given = key_ranges + q_rows * row_stride + index * range_stride
        least = tl.maximum(tl.load(given, real, 0).to(tl.int64), least)
        most = tl.minimum(tl.load(given + end_stride, real, 0).to(tl.int64), most)
    starts = tl.where(real & (least < most), least, 0).to(tl.int32)
    ends = tl.where(real & (least < most), most, 0).to(tl.int32)
    tl.store(lists.bounds + q_rows * RANGES + index, ((ends - starts).to(tl.int64) << 32) + starts, real)
    # Ranges that touch cover a block together. Each round doubles how many of them a range has joined.
    for _ in tl.static_range(PADDED_RANGES // 2 - PADDED_RANGES // 8):
        ends = tl.max(tl.where(starts[:, None, :] <= ends[:, :, None], ends[:, None, :], 0), 2)

    room = _room_of(tile, False)
    size = LIST_BLOCK << room.coarseness
    touched_first, touched_end = starts // size, tl.cdiv(ends, size)
    covered_first, covered_end = tl.cdiv(starts, size), ends // size
    mask = mask_of(tile, MaskParams(causal, window, full_rows, prefix, group), MASK)
    has_second = tile.row + LIST_BLOCK < tile.queries
    runs0 = runs_of(tile, mask, tile.row, LIST_BLOCK, LIST_BLOCK, False, MASK)
    runs1 = runs_of(tile, mask, tile.row + has_second.to(tl.int32) * LIST_BLOCK, LIST_BLOCK, LIST_BLOCK, False, MASK)
    place, tally = _unit_of(room, tile.row) * UNIT, _no_blocks()
    lowest = tl.min(tl.min(tl.where(starts < ends, touched_first, _NONE), 1))
    highest = tl.max(tl.max(touched_end, 1))
    for first in range(0, room.blocks, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        code = tl.full([_AT_ONCE], 3, tl.int32)
        if (first < highest) & (first + _AT_ONCE > lowest):
            touched = _bits_between(touched_first - first, touched_end - first)
            covered = _bits_between(covered_first - first, covered_end - first)
            of_row = _any_bits(touched | (covered << _AT_ONCE), 1) ^ (tl.full([], -1, tl.int64) << _AT_ONCE)
            of_row = tl.where(tile.row + tl.arange(0, TILE) < tile.queries, of_row, 0)
            found0, found1 = tl.split(_any_bits(of_row.reshape(2, LIST_BLOCK), 1))
            code = _code_of_half(found0, runs0, block, room, True)
            code += 2 * _code_of_half(found1, runs1, block, room, has_second)
            tally = _count(tally, room, block, code)
        tl.store(block_codes + place + block, code.to(tl.int16), block < room.blocks)
    ends_of_groups = _write_header(header_of(lists, tile, False), tally, room, tile.row)
    tl.debug_barrier()
    for first in range(lowest // _AT_ONCE * _AT_ONCE, highest, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        code = tl.load(block_codes + place + block, block < room.blocks, 0).to(tl.int32)
        ends_of_groups = _place(lists.query_entries + place, ends_of_groups, room, block, code)


@triton.jit
def _transposed_codes(
    block_codes: tl.tensor, tile: Tile, room: _Room, of_queries: _Room, block: tl.tensor
) -> tl.tensor:
    """Those of a key tile's query blocks, from what each of these left for its key blocks."""
    code = tl.zeros([_AT_ONCE], tl.int32)
    for part in range(1 << room.coarseness):
        row = ((block.to(tl.int64) << room.coarseness) + part) * LIST_BLOCK
        codes = block_codes + _unit_of(of_queries, row) * UNIT
        for half in tl.static_range(2):
            key = tile.row + half * LIST_BLOCK
            exists = (row < tile.queries) & (key < tile.length)
            theirs = tl.load(codes + ((key // LIST_BLOCK) >> of_queries.coarseness), exists, 0).to(tl.int32)
            code |= ((theirs >> (row // LIST_BLOCK % 2).to(tl.int32)) & 5) << half
    return code


@kernel(triton.jit)
def hstu_list_query_blocks(key_table: tl.tensor, lists: Lists, block_codes: tl.tensor) -> None:
    if tl.program_id(0) >= count_items(key_table, 1):
        return
    tile = read_item(key_table, tl.program_id(0), 1, of_keys=True)
    if is_blank(tile):
        return
    room, of_queries = _room_of(tile, True), _room_of(tile, False)
    entries, tally = lists.key_entries + _unit_of(room, tile.row) * UNIT, _no_blocks()
    for first in range(0, room.blocks, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        tally = _count(tally, room, block, _transposed_codes(block_codes, tile, room, of_queries, block))
    ends = _write_header(header_of(lists, tile, True), tally, room, tile.row)
    for first in range(0, room.blocks, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        ends = _place(entries, ends, room, block, _transposed_codes(block_codes, tile, room, of_queries, block))
