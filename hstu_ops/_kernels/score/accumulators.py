"""Sums that many programs add to: fp64, or integers, whose total does not depend on the order.

One entry of a table can take billions of addends, and in fp32 a sum stops growing after 2^24 that are alike.

An integer sum has one int64 for each run of 16 exponents, so it needs no scale. That holds 2^24 addends exactly. Where
there may be more, `headroom` drops as many of each addend's lowest bits as keeps the sum from wrapping round.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import TILE

_BINS = tl.constexpr(16)
_RUN = tl.constexpr(4)  # neighbouring sums keep the same bin side by side, in one 32-byte sector
_OVERFLOW = tl.constexpr(15)  # counts NaN, infinities and addends from 2^113 on
# A sum takes at most one addend for each 32 pairs, so this many blocks of TILE by TILE pairs need no headroom.
MOST_EXACT_BLOCKS = tl.constexpr(2**24 * 32 // TILE.value**2)
_EXACT_EXPONENT = tl.constexpr(127 + MOST_EXACT_BLOCKS.value.bit_length() - 2)


class Accumulators(NamedTuple):
    sums: tl.tensor
    blocks: tl.tensor  # points at how many blocks a head visits; it may be 0 below MOST_EXACT_BLOCKS


def accumulator_bytes(count: int, ordered: bool) -> int:
    return 8 * ((count + _RUN.value) * _BINS.value if ordered else count)


@triton.jit
def headroom(total: Accumulators) -> tl.tensor:
    if total.sums.dtype.element_ty == tl.int64:
        bits = tl.maximum((tl.load(total.blocks).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - _EXACT_EXPONENT, 0)
    else:
        bits = 0
    return bits


@triton.jit
def _bin_address(sums: tl.tensor, index: tl.tensor, number: tl.tensor) -> tl.tensor:
    return sums + (index // _RUN).to(tl.int64) * (_BINS * _RUN) + (number * _RUN + index % _RUN)


@triton.jit
def add_to(total: Accumulators, dropped: tl.tensor, index: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    """`dropped` is the `headroom`."""
    # Flat, or the compiler picks another layout for the atomics, and gets there through shared memory.
    index, values = index.reshape(index.numel), values.reshape(values.numel)
    mask = None if wanted is None else wanted.reshape(wanted.numel)
    if total.sums.dtype.element_ty == tl.int64:
        bits = values.to(tl.int32, bitcast=True)
        exponent = (bits >> 23) & 0xFF
        # With the bin's part of the exponent replaced, the value counts that bin's units.
        whole = ((bits & ~0x78000000) + ((150 - dropped) << 23)).to(tl.float32, bitcast=True).to(tl.int64)
        whole = tl.where(exponent >> 4 == _OVERFLOW, 1, tl.where(exponent == 0, 0, whole))
        tl.atomic_add(_bin_address(total.sums, index, exponent >> 4), whole, mask, sem="relaxed")
    else:
        tl.atomic_add(total.sums + index, values.to(tl.float64), mask, sem="relaxed")


@triton.jit
def read_sums(total: Accumulators, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """In fp64."""
    sums = total.sums
    if sums.dtype.element_ty == tl.int64:
        values = tl.zeros(index.shape, tl.float64)
        for number in tl.static_range(_OVERFLOW):
            unit = tl.full([], 2.0 ** (16 * number - 150), tl.float64)
            values += tl.load(_bin_address(sums, index, number), wanted, 0).to(tl.float64) * unit
        values *= ((127 + headroom(total)) << 23).to(tl.float32, bitcast=True).to(tl.float64)
        values = tl.where(tl.load(_bin_address(sums, index, _OVERFLOW), wanted, 0) > 0, float("nan"), values)
    else:
        values = tl.load(sums + index, wanted, 0.0)
    return values
