"""Calls whose keys are all in k and v. docs/compat.md lists what each route costs."""

import torch
from torch import Tensor

from hstu_ops._functional import delta_hstu_mha, hstu_mha
from hstu_ops.compat._inputs import Inputs, is_well_formed, key_rows, may_read_values, query_rows, spoil_unless
from hstu_ops.compat._mask import Settings, mask_keywords
from hstu_ops.compat._rows import Rows, interleave, move, pack, split_sequences


def attend(inputs: Inputs, settings: Settings, same_longest: bool) -> Tensor:
    """`same_longest` says whether max_seqlen_q equals max_seqlen_k."""
    q, k, v, query_offsets, key_offsets, *_ = inputs
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, inputs.rab))
    if key_offsets.shape[0] == 1:  # no sequences, so nothing to move and no backend to choose
        return _last_rows(inputs, settings)
    if inputs.seqused_q is None and inputs.seqused_k is None:
        same_rows = q.shape[0] == k.shape[0]
        if query_offsets is key_offsets and same_rows:
            return _all_rows(inputs, settings)
        if not trains:
            return _last_rows(inputs, settings)
        if same_rows and same_longest:
            return _all_rows(inputs.changed(cu_seqlens_k=_shared_offsets(query_offsets, key_offsets)), settings)
    return _with_moved_rows(inputs, settings, trains)


def _all_rows(inputs: Inputs, settings: Settings) -> Tensor:
    q, k, v, _, offsets, *_ = inputs
    mask = mask_keywords(settings, offsets, inputs.num_contexts, inputs.num_targets)
    return hstu_mha(settings.divisor, settings.alpha, q, k, v, offsets, attn_bias=_bias(inputs, settings), **mask)


def _last_rows(inputs: Inputs, settings: Settings) -> Tensor:
    q, k, v, query_offsets, offsets, *_ = inputs
    keywords = mask_keywords(settings, offsets, inputs.num_contexts, inputs.num_targets)
    keywords.update(delta_offsets=query_offsets, attn_bias=_bias(inputs, settings))
    return delta_hstu_mha(settings.divisor, settings.alpha, q, k, v, offsets, **keywords)


def _bias(inputs: Inputs, settings: Settings) -> Tensor | None:
    # FBGEMM adds its bias before it multiplies by alpha.
    return inputs.rab if inputs.rab is None or settings.alpha == 1 else inputs.rab * settings.alpha


def _shared_offsets(query_offsets: Tensor, key_offsets: Tensor) -> Tensor:
    """Equal shapes imply equal offsets, unless q has padding rows. Only the device can tell."""
    are_equal = (query_offsets == key_offsets).all()
    if may_read_values(key_offsets) and not are_equal:
        raise ValueError(
            "cu_seqlens_q must equal cu_seqlens_k for a gradient when q has k's rows and max_seqlen_q equals "
            "max_seqlen_k: for shorter queries, drop q's padding rows or pass a larger max_seqlen_k"
        )
    return spoil_unless(are_equal, key_offsets)


def _with_moved_rows(inputs: Inputs, settings: Settings, trains: bool) -> Tensor:
    well_formed = is_well_formed(inputs, None)
    queries = query_rows(inputs)
    # A bias is read by the sequence's number, and a backward pass would compute on whatever unused keys hold.
    if trains or inputs.rab is not None:
        inputs = _pack_keys(inputs)

    if trains:
        # The kernels have no backward for shorter queries, so each query goes to its key's row, among zeros.
        moved = Rows(inputs.cu_seqlens_k[1:] - queries.counts, queries.counts, inputs.k.shape[0])
        offsets = spoil_unless(well_formed, inputs.cu_seqlens_k)
        out = _all_rows(inputs.changed(q=move(inputs.q, queries, moved), cu_seqlens_k=offsets), settings)
        return move(out, moved, queries)

    packed = None
    if inputs.seqused_q is not None:
        packed, offsets = pack(queries)
        inputs = inputs.changed(q=move(inputs.q, queries, packed), cu_seqlens_q=offsets, seqused_q=None)
    inputs = _split_off_unused_keys(inputs)
    out = _last_rows(inputs.changed(cu_seqlens_k=spoil_unless(well_formed, inputs.cu_seqlens_k)), settings)
    return out if packed is None else move(out, packed, queries)


def _pack_keys(inputs: Inputs) -> Inputs:
    if inputs.seqused_k is None:
        return inputs
    keys = key_rows(inputs)
    packed, offsets = pack(keys)
    k, v = move(inputs.k, keys, packed), move(inputs.v, keys, packed)
    return inputs.changed(k=k, v=v, cu_seqlens_k=offsets, seqused_k=None)


def _split_off_unused_keys(inputs: Inputs) -> Inputs:
    """Each sequence's unused keys become a sequence without queries, which nothing reads."""
    if inputs.seqused_k is None:
        return inputs
    contexts, targets = inputs.num_contexts, inputs.num_targets
    return inputs.changed(
        cu_seqlens_q=split_sequences(inputs.cu_seqlens_q, inputs.cu_seqlens_q[1:]),
        cu_seqlens_k=split_sequences(inputs.cu_seqlens_k, inputs.cu_seqlens_k[:-1] + inputs.seqused_k),
        seqused_k=None,
        num_contexts=None if contexts is None else interleave(contexts, torch.zeros_like(contexts)),
        num_targets=None if targets is None else interleave(targets, torch.zeros_like(targets)),
    )
