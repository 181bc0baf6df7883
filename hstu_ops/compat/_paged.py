"""Calls whose history is in a paged cache, which is read in place and never written.

The targets' keys are in k and v, at the rows of their queries. With no softmax, a target's attention to the history
and to its own group simply add.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hstu_ops._functional import delta_hstu_mha, hstu_mha
from hstu_ops._page_table import PageTable
from hstu_ops.compat._inputs import Cache, Inputs, is_well_formed, key_rows, query_rows, spoil_unless
from hstu_ops.compat._mask import Settings, mask_keywords
from hstu_ops.compat._rows import locate, move, offsets_of, pack, split_sequences


def attend(inputs: Inputs, cache: Cache, settings: Settings) -> Tensor:
    well_formed = is_well_formed(inputs, cache)
    if inputs.seqused_q is None:
        return _attend_packed(inputs, cache, settings, well_formed)
    queries = query_rows(inputs)
    packed, offsets = pack(queries)
    q, k, v = (move(x, queries, packed) for x in (inputs.q, inputs.k, inputs.v))
    inputs = inputs.changed(q=q, k=k, v=v, cu_seqlens_q=offsets, seqused_q=None)
    return move(_attend_packed(inputs, cache, settings, well_formed), packed, queries)


def _attend_packed(inputs: Inputs, cache: Cache, settings: Settings, well_formed: Tensor) -> Tensor:
    q, k, v, query_offsets, *_ = inputs
    keys, targets = key_rows(inputs).counts, inputs.num_targets
    if targets is None:
        offsets = spoil_unless(well_formed, offsets_of(torch.where(query_offsets.diff() > 0, keys, 0)))
        table = PageTable(cache.page_ids, cache.page_offsets, cache.last_page_lens)
        mask = mask_keywords(settings, offsets, inputs.num_contexts, None)
        return _over_pages(q, cache, settings, offsets, delta_offsets=query_offsets, page_table=table, **mask)

    history, first_target = keys - targets, query_offsets[1:] - targets
    from_history = _from_history(inputs, cache, settings, history, targets, well_formed)
    # Cut off from the rows before them, the targets see only their groups. Those rows get a result that is dropped.
    offsets = spoil_unless(well_formed, split_sequences(query_offsets, first_target))
    from_group = hstu_mha(
        settings.divisor, settings.alpha, q, k, v, offsets,
        num_targets=offsets.diff(), target_group_size=settings.target_group_size,
    )  # fmt: skip
    owner, place = locate(first_target, query_offsets[1:], q.shape[0])
    from_history = torch.where((history != 0)[owner, None, None], from_history, 0)
    return from_history + torch.where((place >= 0)[:, None, None], from_group, 0)


def _over_pages(q: Tensor, cache: Cache, settings: Settings, offsets: Tensor, **keywords: Any) -> Tensor:
    k, v = cache.kv_cache.unbind(1)
    return delta_hstu_mha(settings.divisor, settings.alpha, q, k, v, offsets, **keywords)


def _from_history(
    inputs: Inputs, cache: Cache, settings: Settings, history: Tensor, targets: Tensor, well_formed: Tensor
) -> Tensor:
    """Every query's attention to the cached rows. The result is arbitrary where a sequence has none.

    `delta_hstu_mha` takes no more queries than keys, so each sequence becomes several pieces that list the same
    pages: one for its new history, then its targets, as many at a time as the history has rows. A piece of targets
    is all context, which makes each of its queries see every key.
    """
    rows, query_offsets, page_size = inputs.q.shape[0], inputs.cu_seqlens_q, cache.kv_cache.shape[2]
    length = history.clamp(min=1)
    piece_offsets = offsets_of(1 + (targets + length - 1) // length)
    # Histories of one row would need a piece for every query. The pieces to spare come last, and are empty.
    owner, place = locate(piece_offsets[:-1], piece_offsets[1:], history.shape[0] + rows + 1)
    is_new_history, length, end = place == 0, length[owner], query_offsets[1:][owner]
    target_start = torch.minimum(end - targets[owner] + (place - 1) * length, end)
    delta_offsets = torch.where(is_new_history, query_offsets[owner], target_start)

    owner, is_new_history = owner[:-1], is_new_history[:-1]
    length = torch.where(delta_offsets.diff() > 0, length[:-1], 0)
    own_context = 0 if inputs.num_contexts is None else torch.minimum(inputs.num_contexts[owner], length)
    context = torch.where(is_new_history, own_context, length)

    # A sequence without a history borrows page 0, listed after the others.
    id_count = cache.page_ids.shape[0]
    first_id = torch.where(history > 0, cache.page_offsets[:-1], id_count)[owner]
    page_offsets = offsets_of((length + page_size - 1) // page_size)
    # A list is repeated twice, and once more for as many targets as its pages hold rows.
    piece, page = locate(page_offsets[:-1], page_offsets[1:], 2 * id_count + rows)
    page_ids = pad(cache.page_ids, (0, 1))[(first_id[piece] + page).clamp(0, id_count)]
    return _over_pages(
        inputs.q, cache, settings, spoil_unless(well_formed, offsets_of(length)),
        delta_offsets=delta_offsets, contextual_seq_len=context,
        page_table=PageTable(page_ids, page_offsets, (length - 1) % page_size + 1),
    )  # fmt: skip
