"""The keys and values that an `STULayer` keeps between calls: one batch's, end to end."""

from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops.modules._jagged import check_counts, join_sequences, refuse, take_targets


class Cache(NamedTuple):
    k: Tensor  # this and the next are [rows, heads * dim], and zero past the last offset
    v: Tensor
    offsets: Tensor
    max_len: int


def first_rows(k: Tensor, v: Tensor, offsets: Tensor, lengths: Tensor, max_len: int) -> Cache:
    """Of each sequence, `lengths[b]` rows. It syncs only to find a `max_len` that is 0."""
    is_malformed = check_counts("kv_caching_lengths", lengths, offsets)
    if _checks.as_integer("max_kv_caching_len", max_len) == 0:
        max_len, rows = (int(lengths.max()), int(lengths.sum())) if lengths.numel() else (0, 0)
    else:
        too_short = "max_kv_caching_len must be 0, or at least the longest of kv_caching_lengths"
        is_malformed = is_malformed | refuse((lengths > max_len).any(), too_short)
        rows = max_len * lengths.shape[0]
    if not torch.jit.is_tracing():  # which would record one side of each comparison
        rows = max(0, min(rows, k.shape[0]))
    # With these as the offsets, the wanted rows end their sequences.
    ends = torch.cat([offsets[:1], offsets[:-1] + lengths])
    (k, kept), (v, _) = (take_targets((each, ends), lengths.masked_fill(is_malformed, -1), rows) for each in (k, v))
    return Cache(k, v, kept, max_len)


def extended(cache: Cache, k: Tensor, v: Tensor) -> Cache:
    """With equally many new rows after each sequence."""
    batch, rows = cache.offsets.shape[0] - 1, k.shape[0]
    each = rows // batch if torch.jit.is_tracing() or batch else 0
    if not torch.jit.is_tracing() and each * batch != rows:
        raise ValueError(f"delta_x must have equally many rows for each of the {batch} cached sequences, got {rows}")
    ((k, offsets), _), ((v, _), _) = (
        join_sequences((old.to(new.dtype), cache.offsets), new.unflatten(0, (batch, each)))
        for old, new in ((cache.k, k), (cache.v, v))
    )
    return Cache(k, v, offsets, cache.max_len + each)
