"""Read small tables straight into the registers that hold a tile's scores."""

from typing import NamedTuple

import triton
import triton.language as tl

# SiLU and its slope are exactly 0 here, whatever else is added. At -inf both are NaN.
_LOWEST = tl.constexpr(-1.0e30)


class Table(NamedTuple):
    """A bias table as the user gave it."""

    data: tl.tensor
    head_stride: tl.tensor  # 0 if the heads share it
    stride: tl.tensor
    entries: tl.tensor


@triton.jit
def halved(bias: tl.tensor) -> tl.tensor:
    """A bias, as it is added to half scores."""
    return 0.5 * tl.maximum(bias.to(tl.float32), _LOWEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def halved_entries(table: Table, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    """An index past either end reads the entry at that end."""
    index = tl.minimum(tl.maximum(index, 0), table.entries - 1)
    return halved(tl.load(table.data + head * table.head_stride + index * table.stride))


@triton.jit
def read(addresses: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Load fp32 or int64 values. `tl.load` would pick a layout of its own, and come back through shared memory."""
    if not PTX:
        values = tl.load(addresses)
    elif addresses.dtype.element_ty == tl.int64:
        values = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [addresses], tl.int64, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [addresses], tl.float32, True, 1)
    return values


@triton.jit
def along(addresses: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Step along a tile's columns. In a matmul's result bits 1 and 2 pick the thread, so the rest become constants."""
    return addresses + (columns & 6) * STRIDE + (columns & ~6) * STRIDE
