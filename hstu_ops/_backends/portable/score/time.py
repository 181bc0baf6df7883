"""The bias by time between events, and its table's gradient.

Times may be in any order. Where they are sorted, most tiles lie on one or two levels (see `buckets`), and need no
look-up for each pair. To tell, the kernels read *strips*: a streamed tile's times, after their least and greatest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._call import Call
from ...common.launcher import Options, launcher
from ...common.schedule import TILE, Tile, count_items, is_blank, nan_if_malformed, read_item
from .buckets import LAST_BUCKET, biases_of, build_stairs, stair_to, value_at
from .sums import add_to, read_sums
from .tables import along, read

_BUCKETS = tl.constexpr(LAST_BUCKET.value + 1)
_COPIES = tl.constexpr(64)  # of each bucket's sum, so that additions do not queue at one address
_WINDOW = tl.constexpr(8)  # how many of a tile's farthest buckets are summed in registers
SUMS_PER_HEAD = _BUCKETS.value * _COPIES.value


class Time(NamedTuple):
    stairs: tl.tensor
    query_times: tl.tensor
    key_times: tl.tensor
    query_strips: tl.tensor  # only for the backward pass
    key_strips: tl.tensor


class Times(NamedTuple):
    """Those of a tile's rows, or of its columns."""

    each: tl.tensor
    least: tl.tensor
    greatest: tl.tensor


def prepare(call: Call, schedule: Tensor, step: int, backward: bool) -> Time:
    assert call.score is not None
    table, key_times, query_times = call.score.time_bias, call.score.key_times, call.score.query_times
    assert table is not None and key_times is not None and query_times is not None
    heads, sequences = call.q.shape[1], call.batch.seq_offsets.shape[0] - 1
    query_strips = key_strips = _strips(key_times, schedule, sequences, step)
    if backward and query_times.data_ptr() != key_times.data_ptr():
        query_strips = _strips(query_times, schedule, sequences, step)
    return Time(build_stairs(table, heads), query_times, key_times, query_strips, key_strips)


def collect(sums: Tensor, heads: int, schedule: Tensor, grad: Tensor) -> None:
    rows, buckets = grad.shape
    programs = rows * min(buckets, _BUCKETS.value)
    scalars = (buckets, heads // rows)
    _collect_time_kernel(grad.get_device(), programs, (schedule, sums, grad), scalars, (), Options())


def _strips(times: Tensor, schedule: Tensor, sequences: int, step: int) -> Tensor:
    strips = times.new_empty((times.shape[0] // step + sequences, step + 2))
    _strips_kernel(times.get_device(), schedule.shape[0] - 1, (schedule, times, strips), (), (step,), Options(1))
    return strips


@triton.jit
def _strip(strips: tl.tensor, tile: Tile, at: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return strips + (tile.start // STEP + tile.sequence + at).to(tl.int64) * (STEP + 2)


@launcher(triton.jit)
def _strips_kernel(schedule: tl.tensor, times: tl.tensor, strips: tl.tensor, STEP: tl.constexpr) -> None:
    if tl.program_id(0) >= count_items(schedule, 1):
        return
    tile = read_item(schedule, tl.program_id(0), 1)
    lanes = tl.arange(0, STEP)[None, :]
    # With delta queries a sequence has fewer programs than tiles of keys.
    for row in range(tile.row, tl.where(is_blank(tile), 0, tile.length), tl.cdiv(tile.queries, TILE) * TILE):
        at = row // STEP + tl.arange(0, TILE // STEP)[:, None]
        values = tl.load(times + tile.start + tl.minimum(at * STEP + lanes, tile.length - 1))
        strip, exists = _strip(strips, tile, at, STEP), at * STEP < tile.length
        tl.store(strip, tl.min(values, 1, keep_dims=True), exists)
        tl.store(strip + 1, tl.max(values, 1, keep_dims=True), exists)
        tl.store(strip + 2 + lanes, values, exists)


@launcher(triton.jit)
def _collect_time_kernel(
    schedule: tl.tensor, sums: tl.tensor, grad: tl.tensor, buckets: tl.int32, heads_per_row: tl.int32
) -> None:
    reached = tl.minimum(buckets, _BUCKETS)
    row, bucket = tl.program_id(0) // reached, tl.program_id(0) % reached
    end = tl.where(bucket == reached - 1, _BUCKETS, bucket + 1) * _COPIES
    total = tl.zeros([8 * _COPIES], tl.float32)
    for member in range(heads_per_row):
        for first in range(bucket * _COPIES, end, 8 * _COPIES):
            index = first + tl.arange(0, 8 * _COPIES)
            total += read_sums(sums, (row * heads_per_row + member) * (_BUCKETS * _COPIES) + index, index < end)
    tl.store(grad + row * buckets + bucket, tl.sum(total) + nan_if_malformed(schedule))


@triton.jit
def held_times(time: Time, tile: Tile, first: tl.tensor, BLOCK: tl.constexpr, KEYS_HELD: tl.constexpr) -> Times:
    from_end = tl.minimum(first + tl.arange(0, BLOCK) - tile.length, -1)
    if KEYS_HELD:
        times = tl.load(time.key_times + (tile.start + tile.length) + from_end)
    else:
        times = tl.load(time.query_times + (tile.query_start + tile.queries) + from_end)
    return Times(times[:, None], tl.min(times), tl.max(times))


@triton.jit
def streamed_times(
    time: Time, tile: Tile, at: tl.tensor, STEP: tl.constexpr, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> Times:
    if KEYS_HELD:
        strip = _strip(time.query_strips, tile, at, STEP)
    else:
        strip = _strip(time.key_strips, tile, at, STEP)
    return Times(read(along(strip + 2, STEP, 1), PTX), read(strip, PTX), read(strip + 1, PTX))


@triton.jit
def _levels(time: Time, queries: Times, keys: Times, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Bounds on the levels of a tile's pairs."""
    lowest = value_at(time.stairs, queries.least - keys.greatest, PTX)
    highest = value_at(time.stairs, queries.greatest - keys.least, PTX)
    return lowest.to(tl.int32), highest.to(tl.int32)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    time: Time,
    head: tl.tensor,
    queries: Times,
    keys: Times,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    lowest, highest = _levels(time, queries, keys, PTX)
    biases = biases_of(time.stairs, head)
    edge, below, above = stair_to(biases, highest, PTX)
    if lowest == highest:
        half += above
    elif lowest + 1 == highest:
        # A thread has few rows and many columns, so the edge goes to the rows' side.
        reaches = queries.each >= keys.each + edge if KEYS_HELD else queries.each - edge >= keys.each
        half += tl.where(reaches, above, below)
    else:
        half += value_at(biases, queries.each - keys.each, PTX)
    return half


@triton.jit
def add_time_gradient(
    time: Time, sums: tl.tensor, head: tl.tensor, queries: Times, keys: Times, dscores: tl.tensor, PTX: tl.constexpr
) -> None:
    """`dscores` is queries by keys."""
    lowest, highest = _levels(time, queries, keys, PTX)
    rows = tl.arange(0, dscores.shape[0])[:, None]
    first = head * _BUCKETS
    if (lowest == highest) | (lowest + 1 == highest):
        edge, _, _ = stair_to(time.stairs, highest, PTX)
        reaches = queries.each - edge >= keys.each
        both = tl.join(tl.sum(tl.where(reaches, dscores, 0.0), 1), tl.sum(tl.where(reaches, 0.0, dscores), 1))
        two = tl.abs(tl.maximum(highest - tl.arange(0, 2)[None, :], lowest))
        add_to(sums, (first + two) * _COPIES + rows % _COPIES, both, None)
    else:
        bucket = tl.abs(value_at(time.stairs, queries.each - keys.each, PTX))
        base = tl.maximum(tl.maximum(tl.abs(lowest), tl.abs(highest)) - (_WINDOW - 1), 0)
        slots = tl.arange(0, _WINDOW)[None, :]
        window = tl.zeros([dscores.shape[0], _WINDOW], tl.float32)
        for slot in tl.static_range(_WINDOW):
            total = tl.sum(tl.where(bucket == (base + slot).to(tl.float32), dscores, 0.0), 1, keep_dims=True)
            window = tl.where(slots == slot, total, window)
        add_to(sums, (first + base + slots) * _COPIES + rows % _COPIES, window, None)
        if (lowest < base) & (highest > -base):
            copy = (rows + tl.arange(0, dscores.shape[1])[None, :]) % _COPIES
            nearer = (bucket < base.to(tl.float32)) & (dscores != 0)
            add_to(sums, (first + bucket.to(tl.int32)) * _COPIES + copy, dscores, nearer)
