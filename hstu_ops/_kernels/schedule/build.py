"""Builds the tile table on the device. It distrusts the user's index tensors, so that the attention need not."""

import triton
import triton.language as tl

from .paging import Paging, has_stray_ids, lacks_pages
from .table import FIELDS, MALFORMED, PADDING, TILE

_SCAN_CHUNK = tl.constexpr(1024)
_WRITE_CHUNK = tl.constexpr(32)
_CLASSES = tl.constexpr(4)
_MOST_PROGRAMS = 128


def programs_for_table(sequences: int) -> int:
    return min((sequences + 1) // 32 + 1, _MOST_PROGRAMS)


@triton.jit
def offset_at(offsets: tl.tensor, b: tl.tensor, wanted: tl.tensor, batch: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Without offsets, the sequences share the rows evenly."""
    if offsets is None:
        offset = tl.where(wanted, b * (rows // batch), 0)
    else:
        offset = tl.load(offsets + b, wanted, 0)
    return offset.to(tl.int64)


@triton.jit
def _span(offsets: tl.tensor, b: tl.tensor, batch: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Rows of sequences b. Sequences -1 and `batch` are the padding at either end; later ones are empty."""
    start = offset_at(offsets, b, (b >= 0) & (b <= batch), batch, rows)
    end = offset_at(offsets, b + 1, b < batch, batch, rows)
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
    OWN_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    batch, query_rows, key_rows, shared_context, longest = sizes
    real = (b >= 0) & (b < batch)
    start, length, bad = _span(offsets, b, batch, key_rows)
    query_start, queries = start, length
    if OWN_QUERIES:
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
        entry = table + (slot[:, None] + index + 1).to(tl.int64) * FIELDS
        wanted = index < tiles[:, None]
        for field in tl.static_range(FIELDS - 1):
            tl.store(entry + field, fields[field][:, None], wanted)
        tl.store(entry + FIELDS - 1, index, wanted)


@triton.jit
def build_table(
    program: tl.tensor,
    programs: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    context_lens: tl.tensor,
    page_ids: tl.tensor,
    page_offsets: tl.tensor,
    batch: tl.tensor,
    query_rows: tl.tensor,
    key_rows: tl.tensor,
    shared_context: tl.tensor,
    longest: tl.tensor,
    id_count: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    OWN_QUERIES: tl.constexpr,
) -> None:
    """Every program scans the whole batch, to validate it and to find where the entries of its own share go."""
    sizes = (batch, query_rows, key_rows, shared_context, longest)
    share = tl.cdiv(batch + 2, programs)
    mine = program * share - 1
    classes = tl.arange(0, _CLASSES)[None, :]

    ahead = tl.zeros([_SCAN_CHUNK, _CLASSES], tl.int32)
    counts = tl.zeros([_SCAN_CHUNK], tl.int32)
    faults = tl.zeros([_SCAN_CHUNK], tl.int32)
    for first in range(-1, batch + 1, _SCAN_CHUNK):
        b = first + tl.arange(0, _SCAN_CHUNK)
        _, length, _, _, _, queries, bad = _read_sequences(
            offsets, query_offsets, num_targets, context_lens, b, sizes, OWN_QUERIES
        )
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

    if program == 0:
        tl.store(table, tl.where(malformed, tl.cdiv(query_rows, TILE), tl.sum(counts)))
    next_slots = tl.where(malformed, 0, tl.sum(ahead, 0))[None, :]
    for first in range(mine, mine + share, _WRITE_CHUNK):
        own = first + tl.arange(0, _WRITE_CHUNK)
        start, rows, history, context, query_start, count, _bad = _read_sequences(
            offsets, query_offsets, num_targets, context_lens, own, sizes, OWN_QUERIES
        )
        sequence = tl.where(malformed, MALFORMED, tl.where(own < batch, own, PADDING))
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
