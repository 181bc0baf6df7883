"""Find keys in a paged cache. The schedule has checked every page that a sequence uses."""

from typing import NamedTuple

import triton
import triton.language as tl

_ID_CHUNK = tl.constexpr(4096)


class Paging(NamedTuple):
    """A call's page table."""

    page_ids: tl.tensor
    page_offsets: tl.tensor


@triton.jit
def pages_of(paging: Paging, sequence: tl.tensor) -> tl.tensor:
    """Point at a sequence's page ids. A blank tile has no sequence, and reads none."""
    return paging.page_ids + tl.load(paging.page_offsets + tl.maximum(sequence, 0))


@triton.jit
def page_at(pages: tl.tensor, position: tl.tensor, length: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(pages + position // PAGE, position < length, 0)


@triton.jit
def check_pages(
    page_offsets: tl.tensor,
    last_page_lens: tl.tensor,
    b: tl.tensor,
    real: tl.tensor,
    matters: tl.tensor,
    rows: tl.tensor,
    page_size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the sequences' page ids begin, and whether their pages fail to hold their rows."""
    first = tl.load(page_offsets + b, real, 0).to(tl.int64)
    pages = tl.load(page_offsets + b + 1, real, 0).to(tl.int64) - first
    if last_page_lens is None:
        differs = pages < tl.cdiv(rows, page_size)
    else:
        last = tl.minimum(tl.maximum(tl.load(last_page_lens + b, real, 0), 0), page_size)
        differs = tl.where(pages > 0, (pages - 1) * page_size + last, 0) != rows
    return first, (pages < 0) | (matters & differs)


@triton.jit
def has_stray_ids(paging: Paging, batch: tl.tensor, id_count: tl.tensor, page_count: tl.tensor) -> tl.tensor:
    """Whether the offsets leave `page_ids`, or an id between them names no page."""
    first, end = tl.load(paging.page_offsets), tl.load(paging.page_offsets + batch)
    outside = (first < 0) | (end > id_count) | (end < first)
    stray = tl.zeros([_ID_CHUNK], tl.int32)
    for start in range(tl.where(outside, 0, first).to(tl.int32), tl.where(outside, 0, end).to(tl.int32), _ID_CHUNK):
        index = start + tl.arange(0, _ID_CHUNK)
        ids = tl.load(paging.page_ids + index, index < end, 0)
        stray |= ((ids < 0) | (ids >= page_count)).to(tl.int32)
    return outside | (tl.max(stray) > 0)
