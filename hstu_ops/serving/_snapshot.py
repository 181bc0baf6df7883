"""Some users' cached histories as plain tensors, and the index arithmetic on them. Nothing here syncs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hstu_ops import _checks
from hstu_ops._page_table import PageTable
from hstu_ops._private_apis.pytorch import register_for_export


class CacheSnapshot(NamedTuple):
    """What `HSTUStack.score_candidates` reads. Made by `PagedKVCache.snapshot`, and its fields are private.

    It is all tensors, so it can be an input of a CUDA graph or of an exported program.
    """

    # The cache's own tensors.
    k: Tensor
    v: Tensor
    times: Tensor
    current_versions: Tensor  # torch.export garbles a field whose name begins with another's, such as v
    # The users' part of them.
    page_ids: Tensor  # never empty: blank pages follow the users' own
    page_versions: Tensor  # see _versions.py
    page_offsets: Tensor
    lengths: Tensor
    context_lens: Tensor

    def dynamic_shapes(self, users: Any) -> Any:
        """Its entry in `torch.export.export`'s `dynamic_shapes`, for any number of pages and the `Dim` of users."""
        pages = torch.export.Dim("snapshot_pages")
        sizes: list[Any] = [None] * 4 + [{0: dim} for dim in (pages, pages, users + 1, users, users)]
        return CacheSnapshot(*sizes)


register_for_export(CacheSnapshot, "hstu_ops.CacheSnapshot")
torch.serialization.add_safe_globals([CacheSnapshot])

_FIELDS = tuple(f"snapshot.{name}" for name in CacheSnapshot._fields)
_NDIMS = (5, 5, 2, 1, 1, 1, 1, 1, 1)
_INDEX_DTYPES = (torch.int64, torch.int64, torch.int32, torch.int64, torch.int32, torch.int32, torch.int32)


def check_layout(snapshot: CacheSnapshot) -> None:
    """Its fields' kinds and sizes, which the device cannot check."""
    _checks.check_are_tensors(dict(zip(_FIELDS, snapshot, strict=True)))
    k, v, times, current_versions, page_ids, page_versions, page_offsets, lengths, context_lens = snapshot
    device, dtypes = k.device, (k.dtype, k.dtype, *_INDEX_DTYPES)
    for name, field, dtype, ndim in zip(_FIELDS, snapshot, dtypes, _NDIMS, strict=True):
        if field.dtype != dtype or field.ndim != ndim or field.device != device:
            raise ValueError(
                f"the snapshot is damaged: {name} must be {ndim}-d, {dtype} and on {device}, "
                f"got {field.ndim}-d, {field.dtype} and on {field.device}"
            )
    if (
        list(v.shape[:4]) != list(k.shape[:4])
        or list(times.shape) != list(k.shape[1:3])
        or current_versions.shape[0] != k.shape[1]
        or page_ids.shape[0] == 0
        or page_versions.shape[0] != page_ids.shape[0]
        or page_offsets.shape[0] != lengths.shape[0] + 1
        or context_lens.shape[0] != lengths.shape[0]
    ):
        raise ValueError(f"the snapshot is damaged: its shapes disagree, {[list(field.shape) for field in snapshot]}")


def locate(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sequence and the position in it of `count` entries. Those past the end are in sequence `batch`."""
    entry = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    sequence = (torch.searchsorted(offsets, entry, right=True) - 1).clamp(min=0)
    return sequence, entry - offsets[sequence]


def pages_and_slots(
    table: PageTable | CacheSnapshot, sequence: Tensor, position: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """Where those rows are kept. A row that no sequence has gets any place in bounds."""
    return _read(table.page_ids, table.page_offsets[sequence] + position // page_size), position % page_size


def key_times(times: Tensor, table: PageTable, seq_offsets: Tensor) -> Tensor:
    """The cached times, laid out by `seq_offsets`."""
    return _cached_times(times, table, *locate(seq_offsets, table.page_ids.shape[0] * times.shape[1]))


def key_times_with_targets(snapshot: CacheSnapshot, seq_offsets: Tensor, times: Tensor, offsets: Tensor) -> Tensor:
    """Each user's cached times and then its candidates' `times`, which `offsets` lays out."""
    sequence, position = locate(seq_offsets, snapshot.page_ids.shape[0] * snapshot.times.shape[1] + times.shape[0])
    target = position - pad(snapshot.lengths, (0, 1))[sequence]
    own = _read(pad(times, (0, 1)), offsets[sequence] + target)
    return torch.where(target < 0, _cached_times(snapshot.times, snapshot, sequence, position), own)


def _cached_times(times: Tensor, table: PageTable | CacheSnapshot, sequence: Tensor, position: Tensor) -> Tensor:
    pages, slots = pages_and_slots(table, sequence, position, times.shape[1])
    return times[pages.clamp(0, times.shape[0] - 1), slots]  # a damaged snapshot may name any page


def _read(values: Tensor, index: Tensor) -> Tensor:
    return values[index.clamp(0, values.shape[0] - 1)]
