"""Sums that many programs add to: fp32, or exact integers, whose total does not depend on the order.

An exact sum has one int64 for each run of 16 exponents, so it needs no scale. Each takes at least 2^24 addends.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BINS = tl.constexpr(16)
_RUN = tl.constexpr(4)  # neighbouring sums keep the same bin side by side, in one 32-byte sector
_OVERFLOW = tl.constexpr(15)  # counts NaN, infinities and addends from 2^113 on


def new_sums(count: int, exact: bool, device: torch.device) -> Tensor:
    if exact:
        return torch.zeros((count + _RUN.value) * _BINS.value, dtype=torch.int64, device=device)
    return torch.zeros(count, dtype=torch.float32, device=device)


@triton.jit
def _bin_address(sums: tl.tensor, index: tl.tensor, number: tl.tensor) -> tl.tensor:
    return sums + (index // _RUN).to(tl.int64) * (_BINS * _RUN) + (number * _RUN + index % _RUN)


@triton.jit
def add_to(sums: tl.tensor, index: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    # Flat, or the compiler picks another layout for the atomics, and gets there through shared memory.
    index, values = index.reshape(index.numel), values.reshape(values.numel)
    mask = None if wanted is None else wanted.reshape(wanted.numel)
    if sums.dtype.element_ty == tl.int64:
        bits = values.to(tl.int32, bitcast=True)
        exponent = (bits >> 23) & 0xFF
        whole = ((bits & 0x7FFFFF) | 0x800000).to(tl.int64) << (exponent & 15).to(tl.int64)
        whole = tl.where(exponent == 0, 0, whole)
        whole = tl.where(exponent >> 4 == _OVERFLOW, 1, tl.where(bits < 0, -whole, whole))
        tl.atomic_add(_bin_address(sums, index, exponent >> 4), whole, mask, sem="relaxed")
    else:
        tl.atomic_add(sums + index, values, mask, sem="relaxed")


@triton.jit
def read_sums(sums: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if sums.dtype.element_ty == tl.int64:
        total = tl.zeros(index.shape, tl.float64)
        for number in tl.static_range(_OVERFLOW):
            unit = tl.full([], 2.0 ** (16 * number - 150), tl.float64)
            total += tl.load(_bin_address(sums, index, number), wanted, 0).to(tl.float64) * unit
        overflows = tl.load(_bin_address(sums, index, _OVERFLOW), wanted, 0)
        values = tl.where(overflows > 0, float("nan"), total.to(tl.float32))
    else:
        values = tl.load(sums + index, wanted, 0.0)
    return values
