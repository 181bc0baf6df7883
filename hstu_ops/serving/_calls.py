"""Run a stack on new rows alone, with each user's earlier rows in a `PagedKVCache`."""

import functools
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks, _functional
from hstu_ops._call import MAX_ROWS
from hstu_ops._functional import RelativeBias, hstu_mha
from hstu_ops._page_table import PageTable
from hstu_ops.modules import _layer
from hstu_ops.modules._attention import Sequences, mask_of, mha_keywords, shared_schedule
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged import nan_where
from hstu_ops.modules._jagged_tensor import offsets_for, offsets_from, with_values
from hstu_ops.serving import _audit, _snapshot
from hstu_ops.serving._append import Append
from hstu_ops.serving._cache import PagedKVCache, Users, as_users
from hstu_ops.serving._page_pool import History, admit_new
from hstu_ops.serving._snapshot import CacheSnapshot


class _Whole(NamedTuple):
    """The paged sequences whose last rows are the new ones."""

    k: Tensor  # this and v hold every layer
    v: Tensor
    pages: PageTable | CacheSnapshot
    seq_offsets: Tensor
    num_targets: Tensor | None  # if given, the new rows are targets, and not in the pages
    context: int | Tensor
    key_times: Tensor | None


def _keywords(layer: Any, new: Sequences, rows: int) -> dict[str, Any]:
    attention = layer.attention
    return mha_keywords(layer.config, attention.kernel, attention.position_bias, attention.time_bias, new, rows)


def _attend_among(layer: Any, new: Sequences, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    assert new.seq_offsets is not None
    return hstu_mha(q=q, k=k, v=v, seq_offsets=new.seq_offsets, **_keywords(layer, new, q.shape[0]))


def _attend_to_pages(layer: Any, index: int, new: Sequences, whole: _Whole, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    fields = _keywords(layer, new, q.shape[0])
    fields.update(q=q, k=whole.k[index], v=whole.v[index], seq_offsets=whole.seq_offsets)
    fields.update(page_ids=whole.pages.page_ids, page_offsets=whole.pages.page_offsets)
    fields.update(is_delta=True, delta_offsets=new.seq_offsets, contextual_seq_len=whole.context)
    if whole.num_targets is not None:  # what a target sees does not depend on `causal`
        fields.update(num_targets=whole.num_targets, target_k=k, target_v=v, causal=True)
    if whole.key_times is not None:
        bias = fields["relative_bias"]
        query_times = bias.key_times if bias.query_times is None else bias.query_times
        fields["relative_bias"] = RelativeBias(bias.position, bias.time, whole.key_times, query_times)
    return _functional.attend(fields)


def _read_input(stack: Any, given: Any, new: Sequences, cached: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and their offsets, checked against the stack and the cache's k."""
    x = _layer.checked_rows(stack.config, _layer.device_of(stack.layers[0].projection), given)
    offsets = offsets_for("x", given, new.seq_offsets)
    _checks.check_are_tensors({"seq_offsets": offsets})
    _checks.check_are_tensors({"context_lens": new.context_lens}, optional=True)
    _checks.check_field_kinds(x.device, seq_offsets=offsets, context_lens=new.context_lens)
    if not torch.compiler.is_compiling():
        _checks.check_batch_sizes(offsets, None, new.context_lens)
    if cached.device != x.device:
        raise ValueError(f"x is on {x.device}, but the cache is on {cached.device}")
    if cached.dtype != (dtype := _layer.compute_dtype(x)):
        raise TypeError(f"the cache holds {cached.dtype}, but the stack computes in {dtype} (x's dtype, or autocast's)")
    return x, offsets


def _run_layers(stack: Any, x: Tensor, attend: Callable[..., Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The result with `attend(layer, index, q, k, v)` as the attention, and the checksums of the weights used."""
    checksums = []

    def sum_and_attend(layer: Any, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        checksums.append(_audit.layer_checksum(layer, index))
        return attend(layer, index, q, k, v)

    for index, layer in enumerate(stack.layers):
        x = _layer.infer(layer, x, functools.partial(sum_and_attend, layer, index))
    return x, checksums


def _admit_known(config: HSTUConfig, user: Hashable, history: History | None, count: int) -> None:
    if history is None:
        raise KeyError(f"user {user!r} is not in the cache: prefill it first")
    # The first layer's k and v depend on their own row alone.
    if config.num_layers == 1 or history.length == 0 or count == 0:
        return
    if history.context:
        cause = "context rows see the whole history"
    elif config.max_attn_len and config.min_full_attn_seq_len:
        cause = "min_full_attn_seq_len lifts the window from whichever rows come last"
    else:
        return
    raise ValueError(
        f"cannot append to user {user!r}: {cause}, so the cached rows of every layer after the first would go stale; "
        "free the user and prefill the whole history"
    )


@torch.no_grad()
def extend(stack: Any, cache: PagedKVCache, users: Users, given: Any, new: Sequences, is_prefill: bool) -> Any:
    """Encode new rows and cache them."""
    config = stack.config
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"cache must be a PagedKVCache, got {type(cache).__name__}")
    if cache.config != config:
        raise ValueError(f"the cache must be made for the stack's config, {config}, got one for {cache.config}")
    x, offsets = _read_input(stack, given, new, cache.k)
    new = new.with_offsets(offsets)
    bias = _keywords(stack.layers[0], new, x.shape[0])["relative_bias"]
    bounds = offsets.tolist()  # the host hands out the pages
    counts = [stop - start for start, stop in pairwise(bounds)]
    if min(bounds[0], x.shape[0] - bounds[-1], *counts) < 0:
        raise ValueError(f"seq_offsets must not decrease and must lie in [0, {x.shape[0]}], got {offsets}")
    contexts = [config.contextual_seq_len] * len(counts) if new.context_lens is None else new.context_lens.tolist()
    _checks.check_at_least(0, context_lens=min(contexts, default=0))
    real = slice(bounds[0], bounds[-1])

    admit = admit_new if is_prefill else functools.partial(_admit_known, config)
    with Append(cache, as_users(users), counts, [min(context, MAX_ROWS) for context in contexts], admit) as rows:
        if config.time_bias_buckets:
            rows._write_times(bias.key_times[real].to(x.device))
        whole = None
        if is_prefill:
            context = config.contextual_seq_len if new.context_lens is None else new.context_lens
            schedule, ranges = shared_schedule(offsets, x.shape[0], None, context, new.key_ranges, mask_of(config))
            new = new._replace(schedule=schedule, key_ranges=ranges)
        else:
            table, seq_offsets = rows.page_table, rows.seq_offsets
            contexts = [growth.after.context for growth in rows._growths]
            times = _snapshot.key_times(cache._times, table, seq_offsets) if config.time_bias_buckets else None
            whole = _Whole(
                cache.k, cache.v, table, seq_offsets, None, cache._indices(contexts) if any(contexts) else 0, times
            )

        def attend(layer: Any, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            rows.write(index, k[real], v[real])
            if whole is None:
                return _attend_among(layer, new, q, k, v)
            return _attend_to_pages(layer, index, new, whole, q, k, v)

        x, checksums = _run_layers(stack, x, attend)
        usage = _audit.usage_of(config, new)
        cache._accept(stack, _audit.stack_checksum(stack, usage, checksums), usage)
        return with_values(given, x)


def _check_snapshot(config: HSTUConfig, snapshot: CacheSnapshot, offsets: Tensor) -> None:
    needed = [config.num_layers, config.num_heads, config.attention_dim, config.hidden_dim]
    if (held := [snapshot.k.shape[0], *snapshot.k.shape[3:], snapshot.v.shape[4]]) != needed:
        raise ValueError(f"the snapshot must have the stack's layers, heads and head dims, {needed}, got {held}")
    if (users := snapshot.lengths.shape[0]) != offsets.shape[0] - 1:
        raise ValueError(f"x must have one sequence for each of the snapshot's {users} users, got {len(offsets) - 1}")
    if offsets.is_cpu and not torch.compiler.is_compiling():  # or the attention would meet the damage first
        _audit.check_pages(snapshot)


@torch.no_grad()
def score(stack: Any, snapshot: CacheSnapshot, given: Any, new: Sequences) -> Any:
    """Encode candidates, and write nothing."""
    config = stack.config
    if not isinstance(snapshot, CacheSnapshot):
        raise TypeError(f"snapshot must come from PagedKVCache.snapshot, got {type(snapshot).__name__}")
    _snapshot.check_layout(snapshot)
    x, offsets = _read_input(stack, given, new, snapshot.k)
    _check_snapshot(config, snapshot, offsets)
    new, counts = new.with_offsets(offsets), offsets.diff().int()
    seq_offsets, times = offsets_from(snapshot.lengths + counts), None
    if config.time_bias_buckets:
        own_times = _keywords(stack.layers[0], new, x.shape[0])["relative_bias"].key_times
        times = _snapshot.key_times_with_targets(snapshot, seq_offsets, own_times.to(x.device), offsets)
    whole = _Whole(snapshot.k, snapshot.v, snapshot, seq_offsets, counts, snapshot.context_lens, times)

    def attend(layer: Any, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend_to_pages(layer, index, new, whole, q, k, v)

    x, checksums = _run_layers(stack, x, attend)
    is_refused = _audit.is_refused(stack, _audit.usage_of(config, new), snapshot, checksums)
    return with_values(given, nan_where(is_refused, x))
