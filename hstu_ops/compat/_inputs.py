"""The tensors of an FBGEMM call, and errors that use FBGEMM's names for them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._index_values import validates_everywhere
from hstu_ops.compat._rows import Rows


class Inputs(NamedTuple):
    """torch 2.8 cannot compile a named tuple's slices or `_replace`, so unpack it whole, and use `changed`."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    num_contexts: Tensor | None
    num_targets: Tensor | None
    rab: Tensor | None

    def changed(self, **changes: Any) -> "Inputs":
        fields: dict[str, Any] = dict(zip(Inputs._fields, self, strict=True))
        return Inputs(**{**fields, **changes})


class Cache(NamedTuple):
    kv_cache: Tensor
    page_offsets: Tensor
    page_ids: Tensor
    last_page_lens: Tensor


def _rows(offsets: Tensor, used: Tensor | None, x: Tensor) -> Rows:
    return Rows(offsets[:-1], offsets.diff() if used is None else used, x.shape[0])


def query_rows(inputs: Inputs) -> Rows:
    return _rows(inputs.cu_seqlens_q, inputs.seqused_q, inputs.q)


def key_rows(inputs: Inputs) -> Rows:
    return _rows(inputs.cu_seqlens_k, inputs.seqused_k, inputs.k)


def _check_index(name: str, tensor: Tensor, length: int | None, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype torch.int32 or torch.int64, got {tensor.dtype}")
    if tensor.ndim != 1 or (length is not None and tensor.shape[0] != length):
        needed = "one dimension" if length is None else f"shape [{length}] to match cu_seqlens_q"
        raise ValueError(f"{name} must have {needed}, got {list(tensor.shape)}")
    _check_device(name, tensor, device)


def _leading(name: str, tensor: Tensor, length: int, device: torch.device) -> Tensor:
    """The batch's own entries. Callers that replay CUDA graphs pass buffers sized for their largest batch."""
    _check_index(name, tensor, None, device)
    if tensor.shape[0] < length:
        raise ValueError(f"{name} must have at least {length} entries to match cu_seqlens_q, got {tensor.shape[0]}")
    return tensor if tensor.shape[0] == length else tensor[:length]


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, got {tensor.device}")


def checked_inputs(inputs: Inputs) -> Inputs:
    q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, num_contexts, num_targets, rab = inputs
    counts = {"seqused_q": seqused_q, "seqused_k": seqused_k, "num_contexts": num_contexts, "num_targets": num_targets}
    _checks.check_are_tensors({"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k})
    _checks.check_are_tensors({**counts, "rab": rab}, optional=True)
    device = q.device
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3:
            raise ValueError(f"{name} must have shape [rows, heads, dim], got {list(x.shape)}")
        _check_device(name, x, device)
    if v.shape[0] != k.shape[0]:
        raise ValueError(f"v must have k's {k.shape[0]} rows, got {v.shape[0]}")

    _check_index("cu_seqlens_q", cu_seqlens_q, None, device)
    batch = cu_seqlens_q.shape[0] - 1
    if batch < 0:
        raise ValueError("cu_seqlens_q must have shape [batch + 1], so at least one entry, got [0]")
    _check_index("cu_seqlens_k", cu_seqlens_k, batch + 1, device)
    for name, count in counts.items():
        if count is not None and (own := _leading(name, count, batch, device)) is not count:
            inputs = inputs.changed(**{name: own})
    if rab is not None:
        _check_rab(rab, batch, q)
    return inputs


def _check_rab(rab: Tensor, batch: int, q: Tensor) -> None:
    if not rab.is_floating_point():
        raise TypeError(f"rab must have a floating-point dtype, got {rab.dtype}")
    shape, heads = rab.shape, q.shape[1]
    if rab.ndim != 4 or shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2] != shape[3]:
        raise ValueError(f"rab must have shape [{batch}, {heads} or 1, max_seqlen_k, max_seqlen_k], got {list(shape)}")
    _check_device("rab", rab, q.device)


def checked_cache(cache: Cache, inputs: Inputs) -> Cache:
    kv_cache, page_offsets, page_ids, last_page_lens = cache
    for name, tensor in zip(Cache._fields, cache, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                "kv_cache, page_offsets, page_ids and last_page_lens must be all tensors or all None, "
                f"got {type(tensor).__name__} for {name}"
            )
    q, k, v, *_ = inputs
    if inputs.rab is not None:
        raise NotImplementedError("rab cannot be combined with kv_cache: pass contiguous k and v")
    if k.shape[0] != q.shape[0] or v.shape != k.shape:
        needed = [q.shape[0], *k.shape[1:]]
        raise ValueError(
            f"with kv_cache, k and v hold q's rows and must have shape {needed}, "
            f"got {list(k.shape)} and {list(v.shape)}"
        )
    if kv_cache.dtype != q.dtype:
        raise TypeError(f"kv_cache must have q's dtype, {q.dtype}, got {kv_cache.dtype}")
    shape = kv_cache.shape
    if kv_cache.ndim != 5 or shape[0] == 0 or shape[1] != 2 or shape[2] == 0 or shape[3:] != k.shape[1:]:
        raise ValueError(
            f"kv_cache must have shape [pages, 2, page_size, {k.shape[1]}, {k.shape[2]}] and not be empty, "
            f"got {list(shape)}"
        )
    _check_device("kv_cache", kv_cache, q.device)
    batch = inputs.cu_seqlens_q.shape[0] - 1
    page_offsets = _leading("page_offsets", page_offsets, batch + 1, q.device)
    _check_index("page_ids", page_ids, None, q.device)
    return Cache(kv_cache, page_offsets, page_ids, _leading("last_page_lens", last_page_lens, batch, q.device))


# One value per sequence, negative where the sequence breaks the rule, and the rule in words.
Rule = tuple[Tensor, str]


def _offset_rules(name: str, offsets: Tensor, end: int, meaning: str) -> Iterator[Rule]:
    yield offsets[:-1], f"{name} must not be negative"
    yield offsets.diff(), f"{name} must not decrease"
    yield end - offsets[1:], f"{name} must not pass {meaning}"


def _cache_rules(cache: Cache, queries: Tensor, keys: Tensor, targets: Tensor | None) -> Iterator[Rule]:
    yield from _offset_rules("page_offsets", cache.page_offsets, cache.page_ids.shape[0], "the end of page_ids")
    history = keys
    if targets is not None:
        yield queries - targets, "with kv_cache, num_targets must not exceed the number of queries"
        history = keys - targets
    page_size, last, pages = cache.kv_cache.shape[2], cache.last_page_lens, cache.page_offsets.diff()
    cached = torch.where(pages > 0, (pages - 1) * page_size + last.clamp(0, page_size), 0)
    # A batch padded for a CUDA graph ends in sequences without queries, whose pages nobody keeps up to date.
    mismatch = (cached != history) & (queries > 0)
    yield -mismatch.int(), "page_offsets and last_page_lens must describe cu_seqlens_k's rows without the targets"


def rules(inputs: Inputs, cache: Cache | None) -> Iterator[Rule]:
    yield from _offset_rules("cu_seqlens_q", inputs.cu_seqlens_q, inputs.q.shape[0], "q's last row")
    if cache is None:
        yield from _offset_rules("cu_seqlens_k", inputs.cu_seqlens_k, inputs.k.shape[0], "k's last row")
    for name, used, offsets in (
        ("seqused_q", inputs.seqused_q, inputs.cu_seqlens_q),
        ("seqused_k", inputs.seqused_k, inputs.cu_seqlens_k),
    ):
        if used is not None:
            yield torch.minimum(used, offsets.diff() - used), f"{name} must be between 0 and the length"
    queries, keys, targets = query_rows(inputs).counts, key_rows(inputs).counts, inputs.num_targets
    yield keys - queries, "cu_seqlens_q and seqused_q must not give more queries than there are keys"
    if targets is not None:
        yield torch.minimum(targets, keys - targets), "num_targets must be between 0 and the number of keys"
    if inputs.num_contexts is not None:
        yield inputs.num_contexts, "num_contexts must not be negative"
    if inputs.rab is not None:
        yield inputs.rab.shape[3] - keys, "rab must have a row and a column for every key"
    if cache is not None:
        yield from _cache_rules(cache, queries, keys, targets)


def may_read_values(offsets: Tensor) -> bool:
    """Whether the attention will read its index tensors on the host anyway."""
    if torch.compiler.is_compiling() or type(offsets) is not Tensor:
        return False
    if offsets.is_cuda:
        return validates_everywhere() and not torch.cuda.is_current_stream_capturing()
    return offsets.is_cpu


def check_values(inputs: Inputs, cache: Cache | None) -> None:
    for slack, rule in rules(inputs, cache):
        if (slack < 0).any():
            raise ValueError(f"{rule}, which fails for sequence {int((slack < 0).nonzero()[0])}")


def is_well_formed(inputs: Inputs, cache: Cache | None) -> Tensor:
    """The verdict of `check_values`, as a 0-d tensor and without a sync."""
    return torch.cat([slack for slack, _ in rules(inputs, cache)]).amin() >= 0


def spoil_unless(well_formed: Tensor, offsets: Tensor) -> Tensor:
    """Derived offsets can be valid where the caller's were not. Negative ones make the attention return NaN."""
    return torch.where(well_formed, offsets, -1)
