"""Drives the kernels' integer accumulators alone."""

import torch
import triton
import triton.language as tl

from hstu_ops._call import SCHEDULE_TILE
from hstu_ops._kernels.score.accumulators import Accumulators, accumulator_bytes, add_to, headroom, read_sums


@triton.jit
def _add_or_read(sums, blocks, values, totals, COUNT: tl.constexpr, ADDS: tl.constexpr):
    total, index = Accumulators(sums, blocks), tl.arange(0, COUNT)
    if ADDS:
        add_to(total, headroom(total), index, tl.load(values + index), index < COUNT)
    else:
        tl.store(totals + index, read_sums(total, index, index < COUNT))


def sums_of(values, addends):
    """What the accumulators read after each value was added that many times, once for each 32 pairs."""
    sums = values.new_zeros(accumulator_bytes(len(values), True) // 8, dtype=torch.int64)
    blocks = sums.new_tensor([-(-addends * 32 // SCHEDULE_TILE**2)])
    totals = values.new_empty(len(values), dtype=torch.float64)
    _add_or_read[(1,)](sums, blocks, values, totals, len(values), True)
    _add_or_read[(1,)](sums * addends, blocks, values, totals, len(values), False)
    return totals
