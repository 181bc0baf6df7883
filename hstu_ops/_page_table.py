"""The public page table, which says where a paged cache keeps each sequence."""

from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._private_apis.pytorch import register_for_export


class PageTable(NamedTuple):
    """The pages of a batch, in the layout that FBGEMM's HSTU and flashinfer take. Each is int32 or int64.

    Row `j` of sequence `b` is row `j % page_size` of page `page_ids[page_offsets[b] + j // page_size]`.

    Attributes:
        page_ids: Each sequence's pages in order, one sequence after another. Later entries are ignored.
        page_offsets: `[batch + 1]`. Sequence `b` has `page_ids[page_offsets[b]:page_offsets[b + 1]]`.
        last_page_lens: `[batch]`. The rows in use on each sequence's last page, up to the page size.
    """

    page_ids: Tensor
    page_offsets: Tensor
    last_page_lens: Tensor

    def seq_offsets(self, page_size: int) -> Tensor:
        """The `seq_offsets` of these sequences, without a sync. Work them out once for all the layers."""
        page_size = _checks.as_integer("page_size", page_size)
        _checks.check_at_least(1, page_size=page_size)
        _checks.check_last_page_lens(self.page_offsets, self.last_page_lens)
        pages, last = self.page_offsets.diff(), self.last_page_lens
        # A negative length makes the attention refuse the batch, where a wrong one would pass unseen.
        lengths = torch.where((last < 0) | (last > page_size), -1, (pages - 1) * page_size + last)
        ends = lengths.masked_fill(pages == 0, 0).cumsum(0, dtype=pages.dtype)
        return torch.nn.functional.pad(ends, (1, 0))


register_for_export(PageTable, "hstu_ops.PageTable")
torch.serialization.add_safe_globals([PageTable])
