"""Load and store one head's rows of one sequence. Pointers or TMA is decided here and nowhere else."""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.runtime.descriptor import coordinates
from hstu_ops._kernels.schedule.paging import page_at


class Operand(NamedTuple):
    """A [rows, heads, dim] tensor whose last stride is 1."""

    data: tl.tensor  # a pointer, or a ragged descriptor
    row_stride: tl.tensor
    head_stride: tl.tensor


class Pages(NamedTuple):
    """One sequence's rows in a paged cache."""

    first: Operand  # page 0
    stride: tl.tensor
    ids: tl.tensor  # points at the sequence's


class Span(NamedTuple):
    """One head of one sequence."""

    start: tl.tensor
    length: tl.tensor
    head: tl.tensor


@triton.jit
def operand(data: tl.tensor, row_stride: tl.tensor, head_stride: tl.tensor, UNIT: tl.constexpr) -> Operand:
    """Strides arrive divided by UNIT, which tells the compiler how wide its accesses may be."""
    return Operand(data, row_stride * UNIT, head_stride.to(tl.int64) * UNIT)


@triton.jit
def _addresses(
    x: Operand, span: Span, row: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    corner = x.data + span.head * x.head_stride + (span.start + row).to(tl.int64) * x.row_stride
    inside = rows < span.length - row
    if DIM < WIDTH:
        inside &= columns < DIM
    return corner + (rows * x.row_stride + columns), inside


@triton.jit
def load_tile(
    x: Operand,
    span: Span,
    row: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Return [ROWS, WIDTH] values, with zeros past the sequence's end and from column DIM on."""
    if TMA:
        values = x.data.load(coordinates(span.start, span.length, span.head, row)).reshape(ROWS, WIDTH)
    else:
        addresses, inside = _addresses(x, span, row, ROWS, DIM, WIDTH)
        values = tl.load(addresses, inside, 0.0)
    return values


@triton.jit
def load_paged_tile(
    pages: Pages,
    cached: tl.tensor,
    rest: Operand,
    span: Span,
    row: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_REST: tl.constexpr,
) -> tl.tensor:
    """As `load_tile` from `rest`, but the sequence's first `cached` rows lie in pages."""
    rows = row + tl.arange(0, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    x, page = pages.first, page_at(pages.ids, rows, cached, PAGE).to(tl.int64)
    starts = x.data + span.head * x.head_stride + page * pages.stride + (rows % PAGE).to(tl.int64) * x.row_stride
    if HAS_REST:
        others = rest.data + span.head * rest.head_stride + (span.start + rows).to(tl.int64) * rest.row_stride
        starts = tl.where(rows < cached, starts, others)
    return tl.load(starts[:, None] + columns, (rows < span.length)[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_tile(x: Operand, span: Span, row: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    addresses, inside = _addresses(x, span, row, values.shape[0], DIM, values.shape[1])
    tl.store(addresses, values.to(x.data.dtype.element_ty), inside)
