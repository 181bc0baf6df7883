"""Exact time buckets without a logarithm for each pair.

A gap's *level* is its bucket with the gap's sign: it never falls as gaps grow. Its *cell* is the top 11 bits of the gap
as a float. A cell is narrower than a bucket, so one comparison with an edge, from a table, settles the level.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._kernels.runtime.launcher import Options, launcher

from .tables import halved, read

BUCKETS = tl.constexpr(146)  # that an int64 reaches
INT32_BUCKETS = tl.constexpr(71)  # whose gaps and edges all fit an int32
_BUCKET_WIDTH = tl.constexpr(0.301)

_CELL_SHIFT = tl.constexpr(21)
_CELLS = tl.constexpr(2048)
_CELL_OF_ONE = tl.constexpr(508)
_CELL_OF_LARGEST = tl.constexpr(760)  # 2^63

# A head's table is made of *stairs*. A stair is two int64 words: a level's least gap, and a pair of 32-bit values, its
# own and that of the level below. Each cell has the stair of its highest level, with halved biases as the values.
# Integers reach few of the cells, and two more sets of stairs lie in the room between those.
_WITH_BUCKETS = tl.constexpr(256)  # from a cell's stair to one whose values are buckets
_LEVEL_ZERO = tl.constexpr(1280)  # in the middle of a stair for each level, with biases


def _look_up_in_ptx(bits: int) -> tl.constexpr:
    """`_look_up`, in a form that keeps the compiler from holding every pair's comparison at once."""
    return tl.constexpr(
        f"{{ .reg .b32 cell, own, below; .reg .b64 stair; .reg .s{bits} edge; .reg .pred under;"
        f" cvt.rn.f32.s{bits} cell, $2; shr.u32 cell, cell, {_CELL_SHIFT.value}; mad.wide.u32 stair, cell, 16, $1;"
        f" ld.global.nc.s{bits} edge, [stair]; ld.global.nc.v2.b32 {{own, below}}, [stair+8];"
        f" setp.lt.s{bits} under, $2, edge; selp.b32 $0, below, own, under; }}"
    )


_LOOK_UP_32, _LOOK_UP_64 = _look_up_in_ptx(32), _look_up_in_ptx(64)


def build_tables(given: Tensor, heads: int) -> Tensor:
    tables = given.new_empty((heads, _CELLS.value, 2), dtype=torch.int64)
    scalars = (given.stride(0) if given.shape[0] > 1 else 0, given.stride(1), given.shape[1])
    _stairs_kernel(given.get_device(), 3 * heads, (given, tables), scalars, (), Options(8))
    return tables


@triton.jit
def table_of(tables: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tables + head * (2 * _CELLS)


@launcher(triton.jit)
def _stairs_kernel(
    given: tl.tensor, tables: tl.tensor, head_stride: tl.int64, stride: tl.int64, count: tl.int32
) -> None:
    """A program writes one set of stairs: 0 by cell with biases, 1 by cell with buckets, 2 by level."""
    head, kind, lanes = tl.program_id(0) // 3, tl.program_id(0) % 3, tl.arange(0, 512)
    cell, level = _reached_cell(lanes)
    level = tl.where(kind == 2, tl.minimum(lanes - BUCKETS, BUCKETS - 1), level)
    stairs = table_of(tables, head) + 2 * tl.where(kind == 2, level + _LEVEL_ZERO, cell + kind * _WITH_BUCKETS)
    tl.store(stairs, _least_gap(level))
    for below in tl.static_range(2):
        bucket = tl.minimum(tl.abs(level - below), BUCKETS - 1)
        bias = halved(tl.load(given + head * head_stride + tl.minimum(bucket, count - 1) * stride))
        value = tl.where(kind == 1, bucket, bias.to(tl.int32, bitcast=True))
        tl.store((stairs + 1).to(tl.pointer_type(tl.int32)) + below, value)


@triton.jit
def _reached_cell(lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each cell that an integer can have, for one of 512 lanes at least, and its highest level."""
    positive = 1 - lanes // 256
    unsigned = tl.minimum(lanes % 256 + _CELL_OF_ONE, _CELL_OF_LARGEST)
    bound = ((unsigned + positive) << _CELL_SHIFT).to(tl.float32, bitcast=True).to(tl.float64)
    bucket = tl.minimum(_in_buckets(tl.ceil(bound) - positive).to(tl.int32), BUCKETS - 1)
    is_zero = lanes == 511
    cell = tl.where(is_zero, 0, unsigned + (1 - positive) * (_CELLS // 2))
    return cell, tl.where(is_zero, 0, (2 * positive - 1) * bucket)


@triton.jit
def _in_buckets(size: tl.tensor) -> tl.tensor:
    return tl.log(size.to(tl.float64)) / tl.full([], _BUCKET_WIDTH, tl.float64)


@triton.jit
def _least_gap(level: tl.tensor) -> tl.tensor:
    bucket = tl.minimum(tl.maximum(level, 1 - level), BUCKETS - 1)
    gap = tl.exp(bucket.to(tl.float64) * tl.full([], _BUCKET_WIDTH, tl.float64)).to(tl.int64) + 1
    # The exponential rounds, and the logarithm has the last word.
    gap += (_in_buckets(gap) < bucket).to(tl.int64) - (_in_buckets(gap - 1) >= bucket).to(tl.int64)
    return tl.where(level > 0, gap, 1 - gap)


@triton.jit
def read_stair(table: tl.tensor, level: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A level's least gap, its bias, and that of the level below."""
    stair = table + 2 * (level + _LEVEL_ZERO)
    both = read(stair + 1, PTX)
    own, below = both.to(tl.int32), (both >> 32).to(tl.int32)
    return read(stair, PTX), own.to(tl.float32, bitcast=True), below.to(tl.float32, bitcast=True)


@triton.jit
def _look_up(stairs: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`gap` is int64, or int32 if its bucket is known to be under INT32_BUCKETS."""
    if not PTX:
        stair = stairs + 2 * (gap.to(tl.float32).to(tl.uint32, bitcast=True) >> _CELL_SHIFT).to(tl.int32)
        value = tl.load((stair + 1).to(tl.pointer_type(tl.int32)) + (gap < tl.load(stair)).to(tl.int32))
    elif gap.dtype == tl.int32:
        value = tl.inline_asm_elementwise(_LOOK_UP_32, "=r,l,r", [stairs, gap], tl.int32, True, 1)
    else:
        value = tl.inline_asm_elementwise(_LOOK_UP_64, "=r,l,l", [stairs, gap], tl.int32, True, 1)
    return value


@triton.jit
def bias_of_gap(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _look_up(table, gap, PTX).to(tl.float32, bitcast=True)


@triton.jit
def bucket_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _look_up(table + 2 * _WITH_BUCKETS, gap, PTX)


@triton.jit
def level_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    bucket = bucket_of(table, gap, PTX)
    return tl.where(gap < 0, -bucket, bucket)
