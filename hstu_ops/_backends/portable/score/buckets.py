"""Exact time buckets without a logarithm for each pair.

A gap's *level* is its bucket with the gap's sign, so it never falls as the gap grows. A *stair* is two int64: the least
gap of a level, and the fp32 values below and from that gap. The leading bits of a gap as a float place it within a
factor of 1.25, and a bucket spans 1.35, so one stair settles its value.

A table has a stair for each pattern of leading bits, then one for each level. The values of table 0 are the levels,
and those of table 1 + h are head h's halved biases.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launcher import Options, launcher
from .tables import halved, read

LAST_BUCKET = tl.constexpr(145)  # of the largest int64
_BUCKET_WIDTH = tl.constexpr(0.301)
_SHIFT = tl.constexpr(21)  # leaves the sign, the exponent and two bits
_PATTERNS = tl.constexpr(2048)
_LEVEL_ZERO = tl.constexpr(_PATTERNS.value + 256)
_STAIRS = tl.constexpr(_PATTERNS.value + 512)
_CHUNK = tl.constexpr(128)

_CLIMB = tl.constexpr(
    "{ .reg .b64 stair, edge, both; .reg .f32 below, above; .reg .pred up; mad.wide.u32 stair, $3, 16, $1;"
    " ld.global.nc.v2.b64 {edge, both}, [stair]; mov.b64 {below, above}, both;"
    " setp.ge.s64 up, $2, edge; selp.f32 $0, above, below, up; }"
)


def build_stairs(table: Tensor, heads: int) -> Tensor:
    stairs = table.new_empty((1 + heads, _STAIRS.value, 2), dtype=torch.int64)
    scalars = (table.stride(0) if table.shape[0] > 1 else 0, table.stride(1), table.shape[1])
    programs = (1 + heads) * _STAIRS.value // _CHUNK.value
    _stairs_kernel(table.get_device(), programs, (table, stairs), scalars, (), Options())
    return stairs


@triton.jit
def _in_buckets(gap: tl.tensor) -> tl.tensor:
    return tl.log(gap.to(tl.float64)) / tl.full([], _BUCKET_WIDTH, tl.float64)


@triton.jit
def _least_gap(bucket: tl.tensor) -> tl.tensor:
    gap = tl.exp(bucket.to(tl.float64) * tl.full([], _BUCKET_WIDTH, tl.float64)).to(tl.int64) + 1
    # The exponential rounds, and the logarithm has the last word.
    return gap - (_in_buckets(gap - 1) >= bucket).to(tl.int64) + (_in_buckets(gap) < bucket).to(tl.int64)


@launcher(triton.jit)
def _stairs_kernel(
    table: tl.tensor, stairs: tl.tensor, head_stride: tl.int64, stride: tl.int64, buckets: tl.int32
) -> None:
    place = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    head, index = place // _STAIRS - 1, place % _STAIRS
    middle = ((2 * (index % (_PATTERNS // 2)) + 1) << (_SHIFT - 1)).to(tl.float32, bitcast=True)
    middle = tl.where(middle < 1.0e19, tl.maximum(middle, 1.25), 1.0e19)
    nearest_edge = (_in_buckets(middle) + 0.5).to(tl.int32)
    level = tl.where(index < _PATTERNS // 2, nearest_edge, 1 - nearest_edge)
    level = tl.where(index < _PATTERNS, level, index - _LEVEL_ZERO)
    level = tl.minimum(tl.maximum(level, 1 - LAST_BUCKET), LAST_BUCKET)
    gap = _least_gap(tl.maximum(level, 1 - level))
    tl.store(stairs + 2 * place, tl.where(level > 0, gap, 1 - gap))

    levels = level[:, None] - 1 + tl.arange(0, 2)[None, :]
    addresses = table + tl.maximum(head, 0)[:, None] * head_stride + tl.minimum(tl.abs(levels), buckets - 1) * stride
    values = tl.where(head[:, None] < 0, levels.to(tl.float32), halved(tl.load(addresses)))
    words = (stairs + 2 * place + 1).to(tl.pointer_type(tl.float32))
    tl.store(words[:, None] + tl.arange(0, 2)[None, :], values)


@triton.jit
def biases_of(stairs: tl.tensor, head: tl.tensor) -> tl.tensor:
    return stairs + (head + 1) * (2 * _STAIRS)


@triton.jit
def _read_stair(address: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    both = read(address + 1, PTX)
    below, above = both.to(tl.int32), (both >> 32).to(tl.int32)
    return read(address, PTX), below.to(tl.float32, bitcast=True), above.to(tl.float32, bitcast=True)


@triton.jit
def stair_to(table: tl.tensor, level: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The least gap of a level, the value of the level below, and its own."""
    return _read_stair(table + 2 * (level + _LEVEL_ZERO), PTX)


@triton.jit
def value_at(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    pattern = (gap.to(tl.float32).to(tl.uint32, bitcast=True) >> _SHIFT).to(tl.int32)
    if PTX:
        value = tl.inline_asm_elementwise(_CLIMB, "=f,l,l,r", [table, gap, pattern], tl.float32, True, 1)
    else:
        edge, below, above = _read_stair(table + 2 * pattern, PTX)
        value = tl.where(gap >= edge, above, below)
    return value
