"""The bias by time between events, and its table's gradient.

Times may be in any order. Where they are sorted, most tiles lie on one or two levels (see `buckets`), and need no
look-up for each pair. A program *surveys* the levels of 32 streamed tiles at once, one in each lane.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...._call import Call
from ...common.launcher import Options, launcher
from ...common.schedule import Tile, nan_if_malformed
from .buckets import (
    BUCKETS,
    INT32_BUCKETS,
    bias_of_gap,
    bucket_of,
    build_tables,
    level_of,
    read_stair,
    table_of,
)
from .lanes import by_lane, slot, sum_of_slots, warps_and_lanes
from .strips import Strips, build_strips, read_ranges, read_strip
from .sums import add_to, new_sums, read_sums

_SURVEYED = tl.constexpr(32)
_CHUNK = tl.constexpr(1024)
# The kinds of tiles. They are bits, as comparisons with numbers would become a slow jump table.
_ONE_LEVEL = tl.constexpr(1)
_TWO_LEVELS = tl.constexpr(2)
_NARROW_GAPS = tl.constexpr(4)  # more levels, with gaps that fit an int32
_WIDE_GAPS = tl.constexpr(0)


class Time(NamedTuple):
    tables: tl.tensor
    query_times: tl.tensor
    key_times: tl.tensor
    query_strips: Strips  # only for the backward pass
    key_strips: Strips


class TimeGrad(NamedTuple):
    sums: tl.tensor  # [heads, BUCKETS, copies]; copies keep additions from queueing at one address
    last_copy: tl.tensor  # one under a power of two


class Survey(NamedTuple):
    first: tl.tensor  # the first tile that it covers
    findings: tl.tensor  # for each tile, 8 times its highest level, plus its kind


class TileTimes(NamedTuple):
    streamed: tl.tensor
    highest: tl.tensor  # level
    kind: tl.tensor
    edge: tl.tensor  # the least gap of the highest level
    above: tl.tensor  # its bias
    below: tl.tensor  # that of the level below


def prepare(call: Call, schedule: Tensor, step: int, backward: bool) -> Time:
    assert call.score is not None
    table, key_times, query_times = call.score.time_bias, call.score.key_times, call.score.query_times
    assert table is not None and key_times is not None and query_times is not None
    sequences = call.batch.seq_offsets.shape[0] - 1
    query_strips = key_strips = build_strips(key_times, schedule, sequences, step)
    if backward and query_times.data_ptr() != key_times.data_ptr():
        query_strips = build_strips(query_times, schedule, sequences, step)
    return Time(build_tables(table, call.q.shape[1]), query_times, key_times, query_strips, key_strips)


def new_grad(call: Call) -> TimeGrad:
    rows, heads, _ = call.q.shape
    copies = 32 if call.deterministic else min(max(triton.next_power_of_2(rows // 512), 32), 512)
    return TimeGrad(new_sums(heads * BUCKETS.value * copies, call.deterministic, call.q.device), copies - 1)


def collect(total: TimeGrad, heads: int, schedule: Tensor, grad: Tensor) -> None:
    rows, given = grad.shape
    programs, scalars = rows * min(given, BUCKETS.value), (given, total.last_copy + 1, heads // rows)
    _collect_time_kernel(grad.get_device(), programs, (schedule, total.sums, grad), scalars, (), Options(8))


@launcher(triton.jit)
def _collect_time_kernel(
    schedule: tl.tensor, sums: tl.tensor, grad: tl.tensor, given: tl.int32, copies: tl.int32, heads_per_row: tl.int32
) -> None:
    reached = tl.minimum(given, BUCKETS)
    row, bucket = tl.program_id(0) // reached, tl.program_id(0) % reached
    end = tl.where(bucket == reached - 1, BUCKETS, bucket + 1) * copies
    total = tl.zeros([_CHUNK], tl.float32)
    for member in range(heads_per_row):
        for first in range(bucket * copies, end, _CHUNK):
            index = first + tl.arange(0, _CHUNK)
            total += read_sums(sums, (row * heads_per_row + member) * BUCKETS * copies + index, index < end)
    tl.store(grad + row * given + bucket, tl.sum(total) + nan_if_malformed(schedule))


@triton.jit
def held_times(time: Time, tile: Tile, first: tl.tensor, BLOCK: tl.constexpr, KEYS_HELD: tl.constexpr) -> tl.tensor:
    from_end = tl.minimum(first + tl.arange(0, BLOCK) - tile.length, -1)
    if KEYS_HELD:
        times = tl.load(time.key_times + (tile.start + tile.length) + from_end)
    else:
        times = tl.load(time.query_times + (tile.query_start + tile.queries) + from_end)
    return times


@triton.jit
def no_survey() -> Survey:
    return Survey(tl.full([], -1, tl.int32), tl.zeros([_SURVEYED], tl.int32))


@triton.jit
def tile_times(
    time: Time,
    tile: Tile,
    head: tl.tensor,
    held: tl.tensor,
    survey: Survey,
    at: tl.tensor,
    STEP: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[TileTimes, Survey]:
    table = table_of(time.tables, head)
    strips = time.query_strips if KEYS_HELD else time.key_strips
    first, findings = at & -_SURVEYED, survey.findings
    lanes = tl.arange(0, _SURVEYED)
    if first != survey.first:
        least, greatest = read_ranges(strips, tile, first + lanes, STEP, PTX)
        own_least, own_greatest = tl.min(held), tl.max(held)
        lowest = level_of(table, least - own_greatest if KEYS_HELD else own_least - greatest, PTX)
        highest = level_of(table, greatest - own_least if KEYS_HELD else own_greatest - least, PTX)
        kind = tl.where(tl.maximum(highest, -lowest) < INT32_BUCKETS, _NARROW_GAPS, _WIDE_GAPS)
        kind = tl.where(lowest == highest, _ONE_LEVEL, tl.where(lowest + 1 == highest, _TWO_LEVELS, kind))
        findings = highest * 8 + kind
    found = tl.sum(tl.where(lanes == at - first, findings, 0))
    edge, above, below = read_stair(table, found >> 3, PTX)
    streamed = read_strip(strips, tile, at, STEP, PTX)
    return TileTimes(streamed, found >> 3, found & 7, edge, above, below), Survey(first, findings)


@triton.jit
def _on_highest_level(held: tl.tensor, times: TileTimes, KEYS_HELD: tl.constexpr) -> tl.tensor:
    # A thread has few rows and many columns, so the edge goes to the rows' side.
    return held[:, None] + times.edge <= times.streamed if KEYS_HELD else held[:, None] - times.edge >= times.streamed


@triton.jit
def _gaps(held: tl.tensor, times: TileTimes, dtype: tl.constexpr) -> tl.tensor:
    """Up to their sign."""
    return held[:, None].to(dtype) - times.streamed.to(dtype)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    time: Time,
    head: tl.tensor,
    held: tl.tensor,
    times: TileTimes,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    if times.kind & _ONE_LEVEL != 0:
        if PTX:  # or LLVM merges the three additions, and this branch pays a move for each
            half = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [half, times.above], tl.float32, True, 1)
        else:
            half += times.above
    elif times.kind & _TWO_LEVELS != 0:
        half += tl.where(_on_highest_level(held, times, KEYS_HELD), times.above, times.below)
    elif times.kind & _NARROW_GAPS != 0:
        half += bias_of_gap(table_of(time.tables, head), _gaps(held, times, tl.int32), PTX)
    else:
        half += bias_of_gap(table_of(time.tables, head), _gaps(held, times, tl.int64), PTX)
    return half


@triton.jit
def add_time_gradient(
    time: Time,
    grad: TimeGrad,
    head: tl.tensor,
    held: tl.tensor,
    times: TileTimes,
    dscores: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """`dscores` is queries by keys."""
    values = by_lane(dscores)
    warps, lanes = warps_and_lanes(values)
    copies = grad.last_copy + 1
    first = head * BUCKETS * copies + (((tl.program_id(0) * values.shape[0] + warps) * 32 + lanes) & grad.last_copy)
    if times.kind & _ONE_LEVEL != 0:
        add_to(grad.sums, first + tl.abs(times.highest) * copies, sum_of_slots(values), None)
    elif times.kind & _TWO_LEVELS != 0:
        higher = _on_highest_level(held, times, False)
        above, below = by_lane(tl.where(higher, dscores, 0.0)), by_lane(tl.where(higher, 0.0, dscores))
        add_to(grad.sums, first + tl.abs(times.highest) * copies, sum_of_slots(above), None)
        add_to(grad.sums, first + tl.abs(times.highest - 1) * copies, sum_of_slots(below), None)
    else:
        # Choosing by dscores also gives the buckets its layout.
        if times.kind & _NARROW_GAPS != 0:
            found = tl.where(
                dscores != 0, bucket_of(table_of(time.tables, head), _gaps(held, times, tl.int32), PTX), -1
            )
        else:
            found = tl.where(
                dscores != 0, bucket_of(table_of(time.tables, head), _gaps(held, times, tl.int64), PTX), -1
            )
        # Along its upper row and back along its lower one, a lane meets runs of one bucket, and adds each run once.
        buckets = by_lane(found)
        HALF: tl.constexpr = values.shape[2] // 2
        # The product is a copy for the interpreter, whose atomics misread a strided view.
        bucket, run = slot(buckets, 0), slot(values, 0) * 1.0
        for turn in tl.static_range(1, 2 * HALF):
            following = slot(buckets, turn if turn < HALF else 3 * HALF - 1 - turn)
            add_to(grad.sums, first + bucket * copies, run, (following != bucket) & (bucket >= 0))
            run = tl.where(following == bucket, run, 0.0) + slot(values, turn if turn < HALF else 3 * HALF - 1 - turn)
            bucket = following
        add_to(grad.sums, first + bucket * copies, run, bucket >= 0)
