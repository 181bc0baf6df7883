"""Ragged TMA descriptors, whose loads give zeros and whose stores do nothing past a sequence's last row.

A descriptor has the axes (wrap, end, head, row, column). The row axis is MAX_ROWS long, and a sequence is placed at
its far end, so the hardware's bounds check falls on the sequence's last row. The `end` axis moves the address to that
row, and the `wrap` axis takes back MAX_ROWS rows through 64-bit overflow. `triton.tools.ragged_tma` has the idea.
"""

from typing import Any

import triton
import triton.language as tl

from hstu_ops._call import MAX_ROWS
from hstu_ops._kernels.signature import Spec

from .arguments import Described

_SPAN = tl.constexpr(MAX_ROWS)
_LONGEST_AXIS = 0x7FFF0000
_WRAP_STRIDE = 2**64 // MAX_ROWS


def is_describable(x: Spec) -> bool:
    """Whether TMA can address x, or its first page: it takes addresses and positive strides in whole 16 bytes."""
    row, head, column = x.strides[-3:]
    if x.shape[-2] == 1:
        head = row
    is_aligned = x.is_aligned and (row | head) * x.dtype.itemsize % 16 == 0
    return column == 1 and is_aligned and 0 < row < _WRAP_STRIDE and 0 < head < _WRAP_STRIDE


def describe(kind: type, name: str, x: Spec, rows: int, columns: int, **fields: Any) -> Described:
    """A Triton or Gluon `TensorDescriptor` for tiles of one head of x."""
    (heads, dim), (row, head, _) = x.shape[-2:], x.strides[-3:]
    fields["shape"] = [_LONGEST_AXIS, _LONGEST_AXIS, heads, MAX_ROWS, dim]
    fields["strides"] = [_WRAP_STRIDE - row, row, head if heads > 1 else row, row, 1]
    return Described(name, kind, fields | {"block_shape": [1, 1, 1, rows, columns]})


@triton.jit
def coordinates(start: tl.tensor, length: tl.tensor, head: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where the tile lies that begins `row` rows into the sequence at [start, start + length)."""
    # In the interpreter, a constexpr minus a tensor is a constexpr, which Triton 3.9 rejects as a coordinate.
    return _SPAN, start + length, head, _SPAN.value - length + row, 0
