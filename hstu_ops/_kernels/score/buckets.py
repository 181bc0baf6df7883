"""Exact time buckets without a logarithm for each pair.

A *signed bucket* has its gap's sign, so it never falls as gaps grow. Gaps whose floats share their top 11 bits, their
*prefix*, span less than a bucket. So one comparison with an edge, from a look-up table, settles a gap's bucket.
"""

import triton
import triton.language as tl

from .tables import Table, halved_entries, read

BUCKETS = tl.constexpr(146)  # that an int64 reaches
INT32_BUCKETS = tl.constexpr(71)  # whose gaps and edges all fit an int32
_BUCKET_WIDTH = tl.constexpr(0.301)

_PREFIX_SHIFT = tl.constexpr(21)
_PREFIXES = tl.constexpr(2048)
_PREFIX_OF_ONE = tl.constexpr(508)
_PREFIX_OF_LARGEST = tl.constexpr(760)  # 2^63

# An entry of a head's look-up table is two int64 words: a signed bucket's least gap, and a pair of 32-bit values, its
# own and that of the one below. Each prefix has the entry of its highest signed bucket, with halved biases as values.
# Integers reach few of the prefixes, and two more sets of entries lie in the room between those.
_WITH_BUCKETS = tl.constexpr(256)  # from a prefix's entry to one whose values are buckets
_BUCKET_ZERO = tl.constexpr(1280)  # in the middle of an entry for each signed bucket, with biases
LOOK_UP_BYTES = 16 * _PREFIXES.value
LOOK_UP_PROGRAMS = tl.constexpr(3)


def _look_up_in_ptx(bits: int) -> tl.constexpr:
    """`_look_up`, in a form that keeps the compiler from holding every pair's comparison at once."""
    return tl.constexpr(
        f"{{ .reg .b32 prefix, own, below; .reg .b64 entry; .reg .s{bits} edge; .reg .pred under;"
        f" cvt.rn.f32.s{bits} prefix, $2; shr.u32 prefix, prefix, {_PREFIX_SHIFT.value};"
        " mad.wide.u32 entry, prefix, 16, $1;"
        f" ld.global.nc.s{bits} edge, [entry]; ld.global.nc.v2.b32 {{own, below}}, [entry+8];"
        f" setp.lt.s{bits} under, $2, edge; selp.b32 $0, below, own, under; }}"
    )


_LOOK_UP_32, _LOOK_UP_64 = _look_up_in_ptx(32), _look_up_in_ptx(64)


@triton.jit
def table_of(tables: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tables + head * (2 * _PREFIXES)


@triton.jit
def fill_look_up(program: tl.tensor, given: Table, tables: tl.tensor) -> None:
    """A program writes one set of entries: 0 by prefix with biases, 1 by prefix with buckets, 2 by signed bucket."""
    head, kind, index = program // LOOK_UP_PROGRAMS, program % LOOK_UP_PROGRAMS, tl.arange(0, 512)
    prefix, signed = _reached_prefix(index)
    signed = tl.where(kind == 2, tl.minimum(index - BUCKETS, BUCKETS - 1), signed)
    entries = table_of(tables, head) + 2 * tl.where(kind == 2, signed + _BUCKET_ZERO, prefix + kind * _WITH_BUCKETS)
    tl.store(entries, _least_gap(signed))
    for below in tl.static_range(2):
        bucket = tl.minimum(tl.abs(signed - below), BUCKETS - 1)
        bias = halved_entries(given, head, bucket)
        value = tl.where(kind == 1, bucket, bias.to(tl.int32, bitcast=True))
        tl.store((entries + 1).to(tl.pointer_type(tl.int32)) + below, value)


@triton.jit
def _reached_prefix(index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each prefix that an integer can have, at one of 512 indices at least, and its highest signed bucket."""
    positive = 1 - index // 256
    unsigned = tl.minimum(index % 256 + _PREFIX_OF_ONE, _PREFIX_OF_LARGEST)
    bound = ((unsigned + positive) << _PREFIX_SHIFT).to(tl.float32, bitcast=True).to(tl.float64)
    bucket = tl.minimum(_in_buckets(tl.ceil(bound) - positive).to(tl.int32), BUCKETS - 1)
    is_zero = index == 511
    prefix = tl.where(is_zero, 0, unsigned + (1 - positive) * (_PREFIXES // 2))
    return prefix, tl.where(is_zero, 0, (2 * positive - 1) * bucket)


@triton.jit
def _in_buckets(size: tl.tensor) -> tl.tensor:
    return tl.log(size.to(tl.float64)) / tl.full([], _BUCKET_WIDTH, tl.float64)


@triton.jit
def _least_gap(signed: tl.tensor) -> tl.tensor:
    bucket = tl.minimum(tl.maximum(signed, 1 - signed), BUCKETS - 1)
    gap = tl.exp(bucket.to(tl.float64) * tl.full([], _BUCKET_WIDTH, tl.float64)).to(tl.int64) + 1
    # The exponential rounds, and the logarithm has the last word.
    gap += (_in_buckets(gap) < bucket).to(tl.int64) - (_in_buckets(gap - 1) >= bucket).to(tl.int64)
    return tl.where(signed > 0, gap, 1 - gap)


@triton.jit
def read_edge(table: tl.tensor, signed: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A signed bucket's least gap, its bias, and that of the one below."""
    entry = table + 2 * (signed + _BUCKET_ZERO)
    both = read(entry + 1, PTX)
    own, below = both.to(tl.int32), (both >> 32).to(tl.int32)
    return read(entry, PTX), own.to(tl.float32, bitcast=True), below.to(tl.float32, bitcast=True)


@triton.jit
def _look_up(entries: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`gap` is int64, or int32 if its bucket is known to be under INT32_BUCKETS."""
    if not PTX:
        entry = entries + 2 * (gap.to(tl.float32).to(tl.uint32, bitcast=True) >> _PREFIX_SHIFT).to(tl.int32)
        value = tl.load((entry + 1).to(tl.pointer_type(tl.int32)) + (gap < tl.load(entry)).to(tl.int32))
    elif gap.dtype == tl.int32:
        value = tl.inline_asm_elementwise(_LOOK_UP_32, "=r,l,r", [entries, gap], tl.int32, True, 1)
    else:
        value = tl.inline_asm_elementwise(_LOOK_UP_64, "=r,l,l", [entries, gap], tl.int32, True, 1)
    return value


@triton.jit
def bias_of_gap(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _look_up(table, gap, PTX).to(tl.float32, bitcast=True)


@triton.jit
def bucket_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _look_up(table + 2 * _WITH_BUCKETS, gap, PTX)


@triton.jit
def signed_bucket_of(table: tl.tensor, gap: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    bucket = bucket_of(table, gap, PTX)
    return tl.where(gap < 0, -bucket, bucket)
