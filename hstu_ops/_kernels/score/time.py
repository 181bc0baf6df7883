"""The bias by time between events, and its table's gradient.

Times may be in any order. Where they are sorted, most tiles lie in one or two buckets, and need no look-up for each
pair. A program sorts 32 streamed tiles into these kinds at once, one in each lane.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import Tile, query_shift

from .accumulators import Accumulators, add_to, read_sums
from .axes import Axes
from .block_times import BlockTimes, Extent, read_ranges, read_times
from .buckets import (
    BUCKETS,
    INT32_BUCKETS,
    bias_of_gap,
    bucket_of,
    read_edge,
    signed_bucket_of,
    table_of,
)
from .lanes import by_lane, slot, sum_of_slots, warps_and_lanes
from .tables import read

_SORTED_AT_ONCE = tl.constexpr(32)
_COPIES_AT_ONCE = tl.constexpr(1024)
# The kinds of tiles. They are bits, as comparisons with numbers would become a slow jump table.
_ONE_BUCKET = tl.constexpr(1)
_TWO_BUCKETS = tl.constexpr(2)  # with gaps that differ by less than 2^31
_NARROW_GAPS = tl.constexpr(4)  # any buckets, with gaps that fit an int32
_WIDE_GAPS = tl.constexpr(0)
_CHOOSE = tl.constexpr("{ .reg .s32 excess; sub.s32 excess, $1, $2; slct.f32.s32 $0, $3, $4, excess; }")


class Time(NamedTuple):
    tables: tl.tensor
    query_times: tl.tensor
    key_times: tl.tensor
    query_blocks: BlockTimes  # only for the backward pass
    key_blocks: BlockTimes


class TimeGrad(NamedTuple):
    total: Accumulators  # [heads, BUCKETS, copies]; copies keep additions from queueing at one address
    last_copy: tl.tensor  # one under a power of two


class BlockKinds(NamedTuple):
    first: tl.tensor  # the first tile that it covers
    findings: tl.tensor  # for each tile, 8 times its highest signed bucket, plus its kind


class TimeSpan(NamedTuple):
    """Where the given times of a tile's rows lie. Rows past the sequence's end get its last time."""

    first: tl.tensor  # an address
    last: tl.tensor  # an index from there


class TileTimes(NamedTuple):
    streamed: tl.tensor  # the lower 32 bits, which do for all but wide gaps
    whole: TimeSpan
    highest: tl.tensor  # signed bucket
    kind: tl.tensor
    edge: tl.tensor  # the lower 32 bits of the highest signed bucket's least gap
    above: tl.tensor  # its bias
    below: tl.tensor  # that of the one below


@triton.jit
def collect_times(
    program: tl.tensor, sums: TimeGrad, grad: tl.tensor, entries: tl.tensor, heads_per_row: tl.tensor, nan: tl.tensor
) -> None:
    """A program writes one entry. `nan` is NaN or zero, and goes into it."""
    row, bucket, copies = program // entries, program % entries, sums.last_copy + 1
    end = tl.where(bucket == entries - 1, BUCKETS, tl.minimum(bucket + 1, BUCKETS)) * copies
    total = tl.zeros([_COPIES_AT_ONCE], tl.float64)
    for member in range(heads_per_row):
        for first in range(tl.minimum(bucket, BUCKETS) * copies, end, _COPIES_AT_ONCE):
            index = first + tl.arange(0, _COPIES_AT_ONCE)
            total += read_sums(sums.total, (row * heads_per_row + member) * BUCKETS * copies + index, index < end)
    tl.store(grad + program, tl.sum(total).to(tl.float32) + nan)


@triton.jit
def _span_from(time: Time, tile: Tile, first: tl.tensor, OF_KEYS: tl.constexpr) -> TimeSpan:
    end = tile.start + tile.length if OF_KEYS else tile.query_start + tile.queries
    times = time.key_times if OF_KEYS else time.query_times
    return TimeSpan(times + (end - tile.length + first), tile.length - 1 - first)


@triton.jit
def _addresses(rows: TimeSpan, index: tl.tensor) -> tl.tensor:
    return rows.first + tl.minimum(index, rows.last)


@triton.jit
def held_times(time: Time, tile: Tile, first: tl.tensor, axes: Axes, KEYS_HELD: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(_span_from(time, tile, first, KEYS_HELD), axes.rows))


@triton.jit
def _held_range(held: TimeSpan, axes: Axes) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest time. Each warp reads them all, so that it waits for no other."""
    BLOCK_M: tl.constexpr = axes.rows.shape[0]
    least = tl.load(_addresses(held, axes.lanes % BLOCK_M))
    greatest = least
    for first in tl.static_range(_SORTED_AT_ONCE, BLOCK_M, _SORTED_AT_ONCE):
        more = tl.load(_addresses(held, axes.lanes + first))
        least, greatest = tl.minimum(least, more), tl.maximum(greatest, more)
    return tl.min(least), tl.max(greatest)


@triton.jit
def no_kinds(axes: Axes) -> BlockKinds:
    return BlockKinds(tl.cast(-1, tl.int32), axes.lanes)


@triton.jit
def tile_times(
    time: Time,
    tile: Tile,
    head: tl.tensor,
    first_held: tl.tensor,
    kinds: BlockKinds,
    at: tl.tensor,
    axes: Axes,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[TileTimes, BlockKinds]:
    table = table_of(time.tables, head)
    if KEYS_HELD:
        blocks, extent = time.query_blocks, Extent(tile.sequence, tile.query_start, tile.queries)
    else:
        blocks, extent = time.key_blocks, Extent(tile.sequence, tile.start, tile.length)
    first, findings = at & -_SORTED_AT_ONCE, kinds.findings
    lanes, columns = axes.lanes, axes.columns[None, :]
    if first != kinds.first:
        least, greatest = read_ranges(blocks, extent, first + lanes, columns.shape[1], PTX)
        own_least, own_greatest = _held_range(_span_from(time, tile, first_held, KEYS_HELD), axes)
        least_gap = least - own_greatest if KEYS_HELD else own_least - greatest
        greatest_gap = greatest - own_least if KEYS_HELD else own_greatest - least
        lowest, highest = signed_bucket_of(table, least_gap, PTX), signed_bucket_of(table, greatest_gap, PTX)
        kind = tl.where(tl.maximum(highest, -lowest) < INT32_BUCKETS, _NARROW_GAPS, _WIDE_GAPS)
        kind = tl.where((lowest + 1 == highest) & ((greatest_gap - least_gap) >> 31 == 0), _TWO_BUCKETS, kind)
        kind = tl.where(lowest == highest, _ONE_BUCKET, kind)
        findings = highest * 8 + kind
    found = tl.sum(tl.where(lanes == at - first, findings, 0))
    edge, above, below = read_edge(table, found >> 3, PTX)
    streamed = read_times(blocks, extent, at, columns, PTX)
    whole = _span_from(time, tile, at * columns.shape[1] + (query_shift(tile) if KEYS_HELD else 0), not KEYS_HELD)
    return TileTimes(streamed, whole, found >> 3, found & 7, edge.to(tl.int32), above, below), BlockKinds(
        first, findings
    )


@triton.jit
def _by_bucket(
    held: tl.tensor, times: TileTimes, higher: tl.tensor, lower: tl.tensor, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Choose for each pair of a tile with two buckets."""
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
    if times.kind & _ONE_BUCKET != 0:
        if PTX:  # or LLVM merges the three additions, and this branch pays a move for each
            half = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [half, times.above], tl.float32, True, 1)
        else:
            half += times.above
    elif times.kind & _TWO_BUCKETS != 0:
        half += _by_bucket(held, times, times.above, times.below, KEYS_HELD, PTX)
    elif times.kind & _NARROW_GAPS != 0:
        half += bias_of_gap(table_of(time.tables, head), _narrow_gaps(held, times), PTX)
    else:
        half += bias_of_gap(table_of(time.tables, head), _wide_gaps(held, times, axes, PTX), PTX)
    return half


@triton.jit
def add_time_gradient(
    time: Time,
    grad: TimeGrad,
    dropped: tl.tensor,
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
    # Atomics in fp64 take twice the traffic, so lanes 16 apart first add their sums together.
    if times.kind & _ONE_BUCKET != 0:
        own = sum_of_slots(values)
        both = own + tl.gather(own, lanes ^ 16, 1)
        add_to(grad.total, dropped, first + tl.abs(times.highest) * copies, both, lanes < 16)
    elif times.kind & _TWO_BUCKETS != 0:
        above = sum_of_slots(by_lane(_by_bucket(held, times, dscores, 0.0, False, PTX)))
        below = sum_of_slots(by_lane(_by_bucket(held, times, 0.0, dscores, False, PTX)))
        both = tl.where(lanes >= 16, below, above) + tl.gather(tl.where(lanes >= 16, above, below), lanes ^ 16, 1)
        add_to(grad.total, dropped, first + tl.abs(times.highest - (lanes >> 4)) * copies, both, None)
    else:
        if times.kind & _NARROW_GAPS != 0:
            buckets = by_lane(bucket_of(table_of(time.tables, head), _narrow_gaps(held, times), PTX))
        else:
            buckets = by_lane(bucket_of(table_of(time.tables, head), _wide_gaps(held, times, axes, PTX), PTX))
        # Along its upper row and back along its lower one, a lane meets runs of one bucket, and adds each run once.
        HALF: tl.constexpr = values.shape[2] // 2
        # The product is a copy for the interpreter, whose atomics misread a strided view.
        bucket, run = slot(buckets, 0), slot(values, 0) * 1.0
        for visit in tl.static_range(1, 2 * HALF):
            following = slot(buckets, visit if visit < HALF else 3 * HALF - 1 - visit)
            add_to(grad.total, dropped, first + bucket * copies, run, (following != bucket) & (run != 0))
            run = tl.where(following == bucket, run, 0.0) + slot(
                values, visit if visit < HALF else 3 * HALF - 1 - visit
            )
            bucket = following
        add_to(grad.total, dropped, first + bucket * copies, run, run != 0)
