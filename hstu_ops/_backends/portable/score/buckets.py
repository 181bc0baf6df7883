"""Exact time buckets without a logarithm for each pair.

A float's bits are a rough logarithm, good enough to find the nearest edge between buckets. One comparison with that
edge, from a table, settles the bucket. A gap's *level* is its bucket with the gap's sign: it never falls as gaps grow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launcher import Options, launcher
from .tables import halved, read

BUCKETS = tl.constexpr(146)  # that an int64 reaches
INT32_BUCKETS = tl.constexpr(71)  # whose gaps and edges all fit an int32
_BUCKET_WIDTH = tl.constexpr(0.301)
_EDGES_PER_BIT = tl.constexpr(1179)  # 2^32 * ln(2) / _BUCKET_WIDTH / 2^23
_EDGE_OF_ONE = tl.constexpr(292)  # what the bits of 1.0 give


# A head's table has a *stair* for each level. That is two int64 words: the level's least gap, and a pair of halved fp32
# biases, its own and that of the level below.
_LEVELS = tl.constexpr(2 * BUCKETS.value)
_STAIR_BYTES = 16
_TO_EDGE = -_STAIR_BYTES * _EDGE_OF_ONE.value


def _search(bits: int, ending: str) -> tl.constexpr:
    """`bucket_of` as PTX, which keeps the compiler from holding every pair's comparison at once."""
    return tl.constexpr(
        f"{{ .reg .s{bits} size, edge; .reg .b32 nearest; .reg .b64 entry; .reg .pred under;"
        f" abs.s{bits} size, $2; max.s{bits} size, size, 1; cvt.rn.f32.s{bits} nearest, size;"
        f" mul.hi.u32 nearest, nearest, {_EDGES_PER_BIT.value}; mad.wide.u32 entry, nearest, {_STAIR_BYTES}, $1;"
        f" ld.global.nc.s{bits} edge, [entry+{_TO_EDGE}]; setp.lt.s{bits} under, size, edge; {ending} }}"
    )


_BIAS = f".reg .f32 a, b; ld.global.nc.v2.f32 {{a, b}}, [entry+{_TO_EDGE + 8}]; selp.f32 $0, b, a, under;"
_BUCKET = f"@under sub.s32 nearest, nearest, 1; sub.s32 $0, nearest, {_EDGE_OF_ONE.value};"
_BIAS_32, _BIAS_64 = _search(32, _BIAS), _search(64, _BIAS)
_BUCKET_32, _BUCKET_64 = _search(32, _BUCKET), _search(64, _BUCKET)


def build_tables(given: Tensor, heads: int) -> Tensor:
    tables = given.new_empty((heads, _LEVELS.value, 2), dtype=torch.int64)
    scalars = (given.stride(0) if given.shape[0] > 1 else 0, given.stride(1), given.shape[1])
    _stairs_kernel(given.get_device(), heads, (given, tables), scalars, (), Options(8))
    return tables


@triton.jit
def table_of(tables: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of level 0's stair."""
    return tables + 2 * (head * _LEVELS + BUCKETS)


@launcher(triton.jit)
def _stairs_kernel(
    given: tl.tensor, tables: tl.tensor, head_stride: tl.int64, stride: tl.int64, count: tl.int32
) -> None:
    head, level = tl.program_id(0), tl.arange(0, 512) - BUCKETS
    stairs = table_of(tables, head) + 2 * level
    for below in tl.static_range(2):
        values = tl.load(given + head * head_stride + tl.minimum(tl.abs(level - below), count - 1) * stride)
        tl.store((stairs + 1).to(tl.pointer_type(tl.float32)) + below, halved(values), level < BUCKETS)
    bucket = tl.minimum(tl.maximum(level, 1 - level), BUCKETS - 1)
    width = tl.full([], _BUCKET_WIDTH, tl.float64)
    gap = tl.exp(bucket.to(tl.float64) * width).to(tl.int64) + 1
    # The exponential rounds, and the logarithm has the last word.
    too_high = tl.log((gap - 1).to(tl.float64)) / width >= bucket
    too_low = tl.log(gap.to(tl.float64)) / width < bucket
    gap += too_low.to(tl.int64) - too_high.to(tl.int64)
    tl.store(stairs, tl.where(level > 0, gap, 1 - gap), level < BUCKETS)


@triton.jit
def read_stair(table: tl.tensor, level: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A level's least gap, its bias, and that of the level below."""
    both = read(table + 2 * level + 1, PTX)
    own, below = both.to(tl.int32), (both >> 32).to(tl.int32)
    return read(table + 2 * level, PTX), own.to(tl.float32, bitcast=True), below.to(tl.float32, bitcast=True)


@triton.jit
def bucket_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`gap` is int64, or int32 if its bucket is known to be under INT32_BUCKETS."""
    if not PTX:
        size = tl.maximum(tl.abs(gap), 1)
        bits = size.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = tl.umulhi(bits, tl.full([], _EDGES_PER_BIT, tl.uint32)).to(tl.int32) - _EDGE_OF_ONE
        bucket = nearest - (size < tl.load(table + 2 * nearest)).to(tl.int32)
    elif gap.dtype == tl.int32:
        bucket = tl.inline_asm_elementwise(_BUCKET_32, "=r,l,r", [table, gap], tl.int32, True, 1)
    else:
        bucket = tl.inline_asm_elementwise(_BUCKET_64, "=r,l,l", [table, gap], tl.int32, True, 1)
    return bucket


@triton.jit
def bias_of_gap(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if not PTX:
        bias = tl.load((table + 2 * bucket_of(table, gap, PTX) + 1).to(tl.pointer_type(tl.float32)))
    elif gap.dtype == tl.int32:
        bias = tl.inline_asm_elementwise(_BIAS_32, "=f,l,r", [table, gap], tl.float32, True, 1)
    else:
        bias = tl.inline_asm_elementwise(_BIAS_64, "=f,l,l", [table, gap], tl.float32, True, 1)
    return bias


@triton.jit
def level_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    bucket = bucket_of(table, gap, PTX)
    return tl.where(gap < 0, -bucket, bucket)
