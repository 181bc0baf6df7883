"""The bias by time between events, and its table's gradient.

Times may be in any order. Where they are sorted, most tiles lie on one or two levels (see `buckets`), and need no
look-up for each pair. A program *surveys* the levels of 32 streamed tiles at once, one in each lane.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._call import Call
from hstu_ops._kernels.runtime.launcher import Options, launcher
from hstu_ops._kernels.schedule.table import Tile, nan_if_malformed

from .axes import Axes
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
from .tables import read

_SURVEYED = tl.constexpr(32)
_COPIES_AT_ONCE = tl.constexpr(1024)
# The kinds of tiles. They are bits, as comparisons with numbers would become a slow jump table.
_ONE_LEVEL = tl.constexpr(1)
_TWO_LEVELS = tl.constexpr(2)  # with gaps that differ by less than 2^31
_NARROW_GAPS = tl.constexpr(4)  # any levels, with gaps that fit an int32
_WIDE_GAPS = tl.constexpr(0)
_CHOOSE = tl.constexpr("{ .reg .s32 excess; sub.s32 excess, $1, $2; slct.f32.s32 $0, $3, $4, excess; }")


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


class Rows(NamedTuple):
    """Where the given times of a tile's rows lie. Rows past the sequence's end get its last time."""

    first: tl.tensor  # an address
    last: tl.tensor  # an index from there


class TileTimes(NamedTuple):
    streamed: tl.tensor  # the lower 32 bits, which do for all but wide gaps
    whole: Rows
    highest: tl.tensor  # level
    kind: tl.tensor
    edge: tl.tensor  # the lower 32 bits of the highest level's least gap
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
    total = tl.zeros([_COPIES_AT_ONCE], tl.float32)
    for member in range(heads_per_row):
        for first in range(bucket * copies, end, _COPIES_AT_ONCE):
            index = first + tl.arange(0, _COPIES_AT_ONCE)
            total += read_sums(sums, (row * heads_per_row + member) * BUCKETS * copies + index, index < end)
    tl.store(grad + row * given + bucket, tl.sum(total) + nan_if_malformed(schedule))


@triton.jit
def _rows_from(time: Time, tile: Tile, first: tl.tensor, OF_KEYS: tl.constexpr) -> Rows:
    end = tile.start + tile.length if OF_KEYS else tile.query_start + tile.queries
    times = time.key_times if OF_KEYS else time.query_times
    return Rows(times + (end - tile.length + first), tile.length - 1 - first)


@triton.jit
def _addresses(rows: Rows, index: tl.tensor) -> tl.tensor:
    return rows.first + tl.minimum(index, rows.last)


@triton.jit
def held_times(time: Time, tile: Tile, first: tl.tensor, axes: Axes, KEYS_HELD: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(_rows_from(time, tile, first, KEYS_HELD), axes.rows))


@triton.jit
def _held_range(held: Rows, axes: Axes) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest time. Each warp reads them all, so that it waits for no other."""
    BLOCK: tl.constexpr = axes.rows.shape[0]
    least = tl.load(_addresses(held, axes.lanes % BLOCK))
    greatest = least
    for first in tl.static_range(_SURVEYED, BLOCK, _SURVEYED):
        more = tl.load(_addresses(held, axes.lanes + first))
        least, greatest = tl.minimum(least, more), tl.maximum(greatest, more)
    return tl.min(least), tl.max(greatest)


@triton.jit
def no_survey(axes: Axes) -> Survey:
    return Survey(tl.cast(-1, tl.int32), axes.lanes)


@triton.jit
def tile_times(
    time: Time,
    tile: Tile,
    head: tl.tensor,
    first_held: tl.tensor,
    survey: Survey,
    at: tl.tensor,
    axes: Axes,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[TileTimes, Survey]:
    table = table_of(time.tables, head)
    strips = time.query_strips if KEYS_HELD else time.key_strips
    first, findings = at & -_SURVEYED, survey.findings
    lanes, columns = axes.lanes, axes.columns[None, :]
    if first != survey.first:
        least, greatest = read_ranges(strips, tile, first + lanes, columns.shape[1], PTX)
        own_least, own_greatest = _held_range(_rows_from(time, tile, first_held, KEYS_HELD), axes)
        least_gap = least - own_greatest if KEYS_HELD else own_least - greatest
        greatest_gap = greatest - own_least if KEYS_HELD else own_greatest - least
        lowest, highest = level_of(table, least_gap, PTX), level_of(table, greatest_gap, PTX)
        kind = tl.where(tl.maximum(highest, -lowest) < INT32_BUCKETS, _NARROW_GAPS, _WIDE_GAPS)
        kind = tl.where((lowest + 1 == highest) & ((greatest_gap - least_gap) >> 31 == 0), _TWO_LEVELS, kind)
        kind = tl.where(lowest == highest, _ONE_LEVEL, kind)
        findings = highest * 8 + kind
    found = tl.sum(tl.where(lanes == at - first, findings, 0))
    edge, above, below = read_stair(table, found >> 3, PTX)
    streamed = read_strip(strips, tile, at, columns, PTX)
    whole = _rows_from(time, tile, at * columns.shape[1], not KEYS_HELD)
    return TileTimes(streamed, whole, found >> 3, found & 7, edge.to(tl.int32), above, below), Survey(first, findings)


@triton.jit
def _by_level(
    held: tl.tensor, times: TileTimes, higher: tl.tensor, lower: tl.tensor, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Choose for each pair of a tile with two levels."""
    # A thread has few rows and many columns, so the edge goes to the rows' side.
    if KEYS_HELD:
        later, earlier = times.streamed, held[:, None].to(tl.int32) + times.edge
    else:
        later, earlier = held[:, None].to(tl.int32) - times.edge, times.streamed
    if PTX:  # or LLVM moves the edge back, and keeps each comparison for the gradient
        chosen = tl.inline_asm_elementwise(_CHOOSE, "=f,r,r,f,f", [later, earlier, higher, lower], tl.float32, True, 1)
    else:
        chosen = tl.where(later - earlier >= 0, higher, lower)
    return chosen


@triton.jit
def _narrow_gaps(held: tl.tensor, times: TileTimes) -> tl.tensor:
    """Up to their sign, as are the wide ones."""
    return held[:, None].to(tl.int32) - times.streamed


@triton.jit
def _wide_gaps(held: tl.tensor, times: TileTimes, axes: Axes, PTX: tl.constexpr) -> tl.tensor:
    return held[:, None] - read(_addresses(times.whole, axes.columns[None, :]), PTX)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    time: Time,
    head: tl.tensor,
    held: tl.tensor,
    times: TileTimes,
    axes: Axes,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    if times.kind & _ONE_LEVEL != 0:
        if PTX:  # or LLVM merges the three additions, and this branch pays a move for each
            half = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [half, times.above], tl.float32, True, 1)
        else:
            half += times.above
    elif times.kind & _TWO_LEVELS != 0:
        half += _by_level(held, times, times.above, times.below, KEYS_HELD, PTX)
    elif times.kind & _NARROW_GAPS != 0:
        half += bias_of_gap(table_of(time.tables, head), _narrow_gaps(held, times), PTX)
    else:
        half += bias_of_gap(table_of(time.tables, head), _wide_gaps(held, times, axes, PTX), PTX)
    return half


@triton.jit
def add_time_gradient(
    time: Time,
    grad: TimeGrad,
    head: tl.tensor,
    held: tl.tensor,
    times: TileTimes,
    axes: Axes,
    dscores: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """`dscores` is queries by keys."""
    values = by_lane(dscores)
    warps, lanes = warps_and_lanes(axes)
    copies = grad.last_copy + 1
    first = head * BUCKETS * copies + (((tl.program_id(0) * values.shape[0] + warps) * 32 + lanes) & grad.last_copy)
    if times.kind & _ONE_LEVEL != 0:
        add_to(grad.sums, first + tl.abs(times.highest) * copies, sum_of_slots(values), None)
    elif times.kind & _TWO_LEVELS != 0:
        above = by_lane(_by_level(held, times, dscores, 0.0, False, PTX))
        below = by_lane(_by_level(held, times, 0.0, dscores, False, PTX))
        add_to(grad.sums, first + tl.abs(times.highest) * copies, sum_of_slots(above), None)
        add_to(grad.sums, first + tl.abs(times.highest - 1) * copies, sum_of_slots(below), None)
    else:
        if times.kind & _NARROW_GAPS != 0:
            buckets = by_lane(bucket_of(table_of(time.tables, head), _narrow_gaps(held, times), PTX))
        else:
            buckets = by_lane(bucket_of(table_of(time.tables, head), _wide_gaps(held, times, axes, PTX), PTX))
        # Along its upper row and back along its lower one, a lane meets runs of one bucket, and adds each run once.
        HALF: tl.constexpr = values.shape[2] // 2
        # The product is a copy for the interpreter, whose atomics misread a strided view.
        bucket, run = slot(buckets, 0), slot(values, 0) * 1.0
        for turn in tl.static_range(1, 2 * HALF):
            following = slot(buckets, turn if turn < HALF else 3 * HALF - 1 - turn)
            add_to(grad.sums, first + bucket * copies, run, (following != bucket) & (run != 0))
            run = tl.where(following == bucket, run, 0.0) + slot(values, turn if turn < HALF else 3 * HALF - 1 - turn)
            bucket = following
        add_to(grad.sums, first + bucket * copies, run, run != 0)
