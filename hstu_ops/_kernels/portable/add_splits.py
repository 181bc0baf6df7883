"""Share a tile's steps between programs, and add up their partial results, in a fixed order."""

import triton
import triton.language as tl

from hstu_ops._kernels.runtime.launcher import kernel

_ELEMENTS = tl.constexpr(128)
_SPLITS_AT_ONCE = tl.constexpr(32)


@triton.jit
def share_of(first: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One program's part of the steps [first, end)."""
    share = tl.cdiv(end - first, splits)
    return first + split * share, tl.minimum(first + split * share + share, end)


@kernel(triton.jit)
def hstu_add_splits(partials: tl.tensor, out: tl.tensor, elements: tl.int32, splits: tl.int32) -> None:
    """Both are contiguous, and small: only few tiles are ever split."""
    element = tl.program_id(0) * _ELEMENTS + tl.arange(0, _ELEMENTS)
    total = tl.zeros([_SPLITS_AT_ONCE, _ELEMENTS], tl.float32)
    for first in range(0, splits, _SPLITS_AT_ONCE):
        split = (first + tl.arange(0, _SPLITS_AT_ONCE))[:, None]
        total += tl.load(partials + split * elements + element[None, :], (split < splits) & (element < elements), 0.0)
    tl.store(out + element, tl.sum(total, 0).to(out.dtype.element_ty), element < elements)


def programs_for_sum(elements: int) -> int:
    return -(-elements // _ELEMENTS.value)
