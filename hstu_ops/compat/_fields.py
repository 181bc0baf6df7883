"""An FBGEMM call as one call of the attention's op, and that op's errors in FBGEMM's words."""

import re
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn.functional import pad

from hstu_ops import _functional
from hstu_ops.compat._inputs import Cache, Inputs


class Settings(NamedTuple):
    """The Python numbers of a call. A side of the window is None where it has no limit."""

    divisor: int
    alpha: float
    left: int | None
    right: int | None
    target_group_size: int


_FBGEMM_WORDS = {
    "delta_q, split evenly or by delta_offsets,": "with rab or a window that looks ahead, cu_seqlens_q",
    "attn_bias must have N at least the length": "rab must have a row and a column for each of the keys",
    "delta_q": "q",
    "target_k": "k",
    "target_v": "v",
    "delta_offsets": "cu_seqlens_q",
    "q_offsets": "cu_seqlens_q",
    "seq_offsets": "cu_seqlens_k",
    "k_offsets": "cu_seqlens_k",
    "contextual_seq_len": "num_contexts",
    "attn_bias": "rab",
    "page_table.page_ids": "page_ids",
    "page_table.page_offsets": "page_offsets",
    "max_seq_len": "scaling_seqlen",
}
_OUR_WORDS = re.compile("|".join(map(re.escape, _FBGEMM_WORDS)))


def attend(inputs: Inputs, cache: Cache | None, settings: Settings) -> Tensor:
    fields = _fields(inputs, cache, settings)
    try:
        return _functional.attend(fields)
    except (TypeError, ValueError) as error:
        error.args = (_OUR_WORDS.sub(lambda found: _FBGEMM_WORDS[found[0]], str(error)),)
        raise


def _fields(inputs: Inputs, cache: Cache | None, settings: Settings) -> dict[str, Any]:
    q, k, v, query_offsets, key_offsets, used_queries, used_keys, contexts, targets, rab, func = inputs
    divisor, alpha, left, right, target_group_size = settings
    fields: dict[str, Any] = {"max_seq_len": divisor, "alpha": alpha, "q": q, "k": k, "v": v}
    if func is not None:
        # Of the other masks, FBGEMM's kernels then apply only the window's right side.
        fields["key_ranges"] = _key_ranges(func, q.shape[0])
        left = contexts = targets = None
    fields.update(_window(left, right), seq_offsets=key_offsets)
    if targets is not None:
        fields.update(num_targets=targets, target_group_size=target_group_size)
    if rab is not None:
        # FBGEMM adds its bias before it multiplies by alpha.
        fields["attn_bias"] = rab if alpha == 1 else rab * alpha

    is_whole = cache is None and used_queries is None and used_keys is None
    if is_whole and query_offsets is key_offsets and guard_or_false(q.shape[0] == k.shape[0]):
        if contexts is not None:
            # Where a context reaches into the targets, FBGEMM cuts it short and `hstu_mha` isolates every row.
            fields.update(context_lens=contexts, trims_to_fit=True)
        return fields

    fields.update(delta_offsets=query_offsets, used_queries=used_queries, used_keys=used_keys, context_lens=contexts)
    # Queries that outnumber their keys come before the first one. They see nothing, or with no window, everything.
    # What else they could mean has no field, so the op refuses them.
    if right == 0:
        fields["trims_to_fit"] = True
    elif left is None and right is None and rab is None:
        fields["is_cross"] = True
    if cache is not None:
        kv_cache, page_offsets, page_ids, last_page_lens = cache
        fields["k"], fields["v"] = kv_cache.unbind(1)
        fields.update(page_offsets=page_offsets, page_ids=page_ids, last_page_lens=last_page_lens)
        if targets is not None:
            fields.update(target_k=k, target_v=v)
    return fields


def _window(left: int | None, right: int | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"causal": True} if right == 0 else {"causal": False}  # never a symbolic bool
    # `max_attn_len` needs no lists of blocks, but it is the same on both sides, and 0 means no limit.
    if left is not None and left > 0 and (right == 0 or right == left):
        fields["max_attn_len"] = left
        return fields
    if left is not None:
        fields["keys_before"] = left
    if right is not None and right > 0:
        fields["keys_after"] = right
    return fields


def _key_ranges(func: Tensor, rows: int) -> Tensor:
    """Head 0's bounds, after the 0 at which the first range starts. Contiguous, so that one plan serves any rows."""
    return pad(func[0, :, :rows].T, (1, 0)).unflatten(1, (-1, 2))
