"""The tile table: one entry for each SCHEDULE_TILE query rows, built on the device in one small kernel.

Row 0 holds the number of entries and two zeroed work counters. Only this kernel reads the user's index tensors, so only
it must distrust them: if any value is malformed, the table tells the other kernels to fill every row with NaN.
Padding rows get entries that ask for zeros.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._call import MAX_ROWS, SCHEDULE_FIELDS, SCHEDULE_TILE, Batch, Call, schedule_shape
from hstu_ops._checks import key_rows_of
from hstu_ops._kernels.runtime.launcher import Options, launcher

from .paging import Paging, has_stray_ids, lacks_pages

TILE = tl.constexpr(SCHEDULE_TILE)
COUNTER_FIELD = tl.constexpr(1)
_FIELDS = tl.constexpr(SCHEDULE_FIELDS)
# In place of a sequence's number.
_PADDING = tl.constexpr(-1)
_MALFORMED = tl.constexpr(-2)

_SCAN_CHUNK = tl.constexpr(1024)
_WRITE_CHUNK = tl.constexpr(32)
_CLASSES = tl.constexpr(4)
_MOST_PROGRAMS = 128
_OPTIONS = Options(num_warps=8)


class Tile(NamedTuple):
    """One unit of work: TILE query rows of one head."""

    start: tl.tensor  # the sequence's first row in k and v
    length: tl.tensor
    history: tl.tensor  # its length without targets
    context: tl.tensor
    query_start: tl.tensor  # its first row in q, which holds its last `queries` rows
    queries: tl.tensor
    sequence: tl.tensor
    head: tl.tensor
    row: tl.tensor  # the tile's first row among those queries


@triton.jit
def count_items(table: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tl.load(table) * heads


@triton.jit
def read_item(table: tl.tensor, item: tl.tensor, heads: tl.tensor, ascending: tl.tensor = False) -> Tile:
    """A sequence's items run through one head's tiles before the next head's, to keep its keys in L2."""
    entry = table + (item // heads + 1).to(tl.int64) * _FIELDS
    queries = tl.load(entry + 5)
    tiles = (queries + TILE - 1) // TILE
    within = tl.load(entry + 7) * heads + item % heads
    return Tile(
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3),
        tl.load(entry + 4),
        queries,
        tl.load(entry + 6),
        within // tiles,
        tl.where(ascending, within % tiles, tiles - 1 - within % tiles) * TILE,
    )


@triton.jit
def is_blank(tile: Tile) -> tl.tensor:
    """Whether the tile's rows are to be filled, not computed."""
    return tile.sequence < 0


@triton.jit
def or_blank(tile: Tile, factor: tl.tensor) -> tl.tensor:
    """The factor for a tile's result. A blank tile's result is zero, and its factor makes the fill."""
    return tl.where(is_blank(tile), tl.where(tile.sequence == _MALFORMED, float("nan"), 0.0), factor)


@triton.jit
def nan_if_malformed(table: tl.tensor) -> tl.tensor:
    """Else zero. For results that belong to no row."""
    return or_blank(read_item(table, tl.zeros([], tl.int32), 1), 0.0)


@triton.jit
def _span(offsets: tl.tensor, b: tl.tensor, batch: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Rows of sequences b. Sequences -1 and `batch` are the padding at either end; later ones are empty."""
    start = tl.load(offsets + b, (b >= 0) & (b <= batch), 0).to(tl.int64)
    end = tl.load(offsets + b + 1, b < batch, 0).to(tl.int64)
    start = tl.where(b > batch, rows, start)
    end = tl.where(b >= batch, rows, end)
    return start.to(tl.int32), (end - start).to(tl.int32), end < start


@triton.jit
def _read_sequences(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    context_lens: tl.tensor,
    b: tl.tensor,
    sizes: tl.tuple,
) -> tuple[tl.tensor, ...]:
    batch, query_rows, key_rows, shared_context, longest = sizes
    real = (b >= 0) & (b < batch)
    start, length, bad = _span(offsets, b, batch, key_rows)
    query_start, queries = start, length
    if query_offsets is not None:
        query_start, queries, bad_queries = _span(query_offsets, b, batch, query_rows)
        bad |= bad_queries | (real & (queries > length))
    bad |= real & (length > longest)
    history = length
    if num_targets is not None:
        targets = tl.load(num_targets + b, real, 0)
        bad |= (targets < 0) | (targets > length)
        history -= targets.to(tl.int32)
    context = tl.zeros_like(length) + shared_context
    if context_lens is not None:
        given = tl.load(context_lens + b, real, 0)
        bad |= given < 0
        context = tl.minimum(given, length + 1).to(tl.int32)
    return start, length, history, context, query_start, queries, bad


@triton.jit
def _urgency(length: tl.tensor, key_rows: tl.tensor) -> tl.tensor:
    """Sequences that are a large part of the batch go first, or their tiles would finish alone.

    The rest keep their order: short ones wait on memory and long ones on arithmetic, so a mix is fastest.
    """
    share = key_rows // 128
    return (length > share).to(tl.int32) + (length > 3 * share).to(tl.int32) + (length > 9 * share).to(tl.int32)


@triton.jit
def _write_entries(table: tl.tensor, slot: tl.tensor, tiles: tl.tensor, fields: tl.tuple) -> None:
    for first in range(0, tl.max(tiles), 32):
        index = first + tl.arange(0, 32)[None, :]
        entry = table + (slot[:, None] + index + 1).to(tl.int64) * _FIELDS
        wanted = index < tiles[:, None]
        for field in tl.static_range(_FIELDS - 1):
            tl.store(entry + field, fields[field][:, None], wanted)
        tl.store(entry + _FIELDS - 1, index, wanted)


@launcher(triton.jit)
def _schedule_kernel(
    table: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    context_lens: tl.tensor,
    page_ids: tl.tensor,
    page_offsets: tl.tensor,
    batch: tl.int32,
    query_rows: tl.int32,
    key_rows: tl.int32,
    shared_context: tl.int32,
    longest: tl.int32,
    id_count: tl.int32,
    page_count: tl.int32,
    page_size: tl.int32,
) -> None:
    """Every program scans the whole batch, to validate it and to find where the entries of its own share go."""
    sizes = (batch, query_rows, key_rows, shared_context, longest)
    share = tl.cdiv(batch + 2, tl.num_programs(0))
    mine = tl.program_id(0) * share - 1
    classes = tl.arange(0, _CLASSES)[None, :]

    ahead = tl.zeros([_SCAN_CHUNK, _CLASSES], tl.int32)
    counts = tl.zeros([_SCAN_CHUNK], tl.int32)
    faults = tl.zeros([_SCAN_CHUNK], tl.int32)
    for first in range(-1, batch + 1, _SCAN_CHUNK):
        b = first + tl.arange(0, _SCAN_CHUNK)
        _, length, _, _, _, queries, bad = _read_sequences(offsets, query_offsets, num_targets, context_lens, b, sizes)
        tiles = tl.cdiv(queries, TILE)
        urgency = _urgency(length, key_rows)[:, None]
        ahead += tl.where((urgency > classes) | ((urgency == classes) & (b < mine)[:, None]), tiles[:, None], 0)
        counts += tiles
        if page_ids is not None:
            bad |= lacks_pages(Paging(page_ids, page_offsets), b, (b >= 0) & (b < batch), length, page_size)
        faults |= bad.to(tl.int32)
    malformed = tl.max(faults) > 0
    if page_ids is not None:
        malformed |= has_stray_ids(Paging(page_ids, page_offsets), batch, id_count, page_count)

    if tl.program_id(0) == 0:
        tl.store(table, tl.where(malformed, tl.cdiv(query_rows, TILE), tl.sum(counts)))
        tl.store(table + COUNTER_FIELD + tl.arange(0, 2), 0)
    next_slots = tl.where(malformed, 0, tl.sum(ahead, 0))[None, :]
    for first in range(mine, mine + share, _WRITE_CHUNK):
        own = first + tl.arange(0, _WRITE_CHUNK)
        start, rows, history, context, query_start, count, _bad = _read_sequences(
            offsets, query_offsets, num_targets, context_lens, own, sizes
        )
        sequence = tl.where(malformed, _MALFORMED, tl.where(own < batch, own, _PADDING))
        # When malformed, the leading padding takes every row.
        count = tl.where(malformed, tl.where(own == -1, query_rows, 0), count)
        query_start = tl.where(malformed, 0, query_start)
        start = tl.where(sequence < 0, query_start, start)
        own_tiles = tl.where(own < mine + share, tl.cdiv(count, TILE), 0)
        in_class = _urgency(rows, key_rows)[:, None] == classes
        by_class = tl.where(in_class, own_tiles[:, None], 0)
        slot = tl.sum(tl.where(in_class, next_slots + tl.cumsum(by_class, 0) - by_class, 0), 1)
        next_slots += tl.sum(by_class, 0)[None, :]
        rows = tl.where(sequence < 0, count, rows)
        history = tl.where(sequence < 0, count, history)
        _write_entries(table, slot, own_tiles, (start, rows, history, context, query_start, count, sequence))


def programs_for(sequences: int) -> int:
    return min((sequences + 1) // 32 + 1, _MOST_PROGRAMS)


def build(
    batch: Batch, query_rows: int, key_rows: int, longest: int = MAX_ROWS, cache: tuple[int, ...] = (0, 1)
) -> Tensor:
    """Build the table without a sync.

    A sequence of more than `longest` rows counts as malformed. `cache` is a paged cache's pages and page size.
    """
    offsets = batch.seq_offsets
    sequences = offsets.shape[0] - 1
    table = offsets.new_empty(schedule_shape(query_rows, sequences), dtype=torch.int32)
    page_ids, page_offsets = batch.pages or (None, None)
    id_count = 0 if page_ids is None else min(page_ids.shape[0], MAX_ROWS)
    _schedule_kernel(
        offsets.get_device(),
        programs_for(sequences),
        (table, offsets, batch.delta_offsets, batch.num_targets, batch.context_lens, page_ids, page_offsets),
        (sequences, query_rows, key_rows, batch.contextual_seq_len, longest, id_count, *cache),
        (),
        _OPTIONS,
    )
    return table


def table_for(call: Call, longest: int = MAX_ROWS) -> Tensor:
    if call.schedule is not None and longest == MAX_ROWS:
        return call.schedule.contiguous()
    batch, query_rows = call.batch, call.q.shape[0]
    if batch.pages is None:
        return build(batch, query_rows, call.k.shape[0], longest)
    return build(batch, query_rows, key_rows_of(call), longest, call.k.shape[:2])
