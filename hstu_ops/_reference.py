"""The specification of `hstu_mha`: dense, slow and obvious. It shares no code with any backend."""

from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

TIME_BUCKET_WIDTH = 0.301  # in the natural logarithm of the time between two rows


class RelativeBiasLike(Protocol):
    """The attributes that the reference reads from a `RelativeBias`."""

    @property
    def position(self) -> Tensor | None: ...
    @property
    def time(self) -> Tensor | None: ...
    @property
    def key_times(self) -> Tensor | None: ...
    @property
    def query_times(self) -> Tensor | None: ...


def reference_mask(
    length: int,
    *,
    causal: bool = True,
    num_targets: int = 0,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    global_prefix_len: int = 0,
    target_group_size: int = 1,
    device: torch.device | str | None = None,
) -> Tensor:
    """One sequence's boolean `[length, length]` mask: entry `[i, j]` is true when row `i` sees row `j`."""
    position = torch.arange(length, device=device)
    i, j = position[:, None], position[None, :]
    if length < contextual_seq_len + num_targets:
        return i == j

    # The context rows share rank 0, and the targets share rank `top`.
    has_context = contextual_seq_len > 0
    rank = (position - contextual_seq_len + 1).clamp(min=0) if has_context else position
    top = (length - contextual_seq_len + 1 if has_context else length) - num_targets
    rank = rank.clamp(max=top)
    rank_i, rank_j = rank[:, None], rank[None, :]
    distance = rank_i - rank_j if causal else (rank_i - rank_j).abs()

    visible = (i == j) | (distance > 0)
    if max_attn_len > 0:
        in_reach = (distance <= max_attn_len) | (j < global_prefix_len)
        if min_full_attn_seq_len > 0:
            in_reach = in_reach | (rank_i >= top - min_full_attn_seq_len)
        visible = visible & in_reach
    if has_context:
        visible = visible | ((rank_i == 0) & (rank_j < top))

    first_target = length - num_targets
    same_group = (i - first_target) // target_group_size == (j - first_target) // target_group_size
    return visible | ((j >= first_target) & (j < i) & same_group)


def reference_relative_bias(relative_bias: RelativeBiasLike, start: int, end: int) -> list[Tensor]:
    """The `[heads or 1, length, length]` terms that the tables add to the scores of rows `start:end`."""
    terms = []
    if relative_bias.position is not None:
        reach = (relative_bias.position.shape[1] - 1) // 2
        position = torch.arange(end - start, device=relative_bias.position.device)
        terms.append(relative_bias.position[:, (position[None, :] - position[:, None]).clamp(-reach, reach) + reach])
    if relative_bias.time is not None:
        key_times = relative_bias.key_times
        if key_times is None:
            raise ValueError("relative_bias.time needs relative_bias.key_times, got None")
        query_times = key_times if relative_bias.query_times is None else relative_bias.query_times
        gap = (query_times[start:end, None] - key_times[None, start:end]).abs().clamp(min=1)
        bucket = (gap.double().log() / TIME_BUCKET_WIDTH).floor().long()
        terms.append(relative_bias.time[:, bucket.clamp(max=relative_bias.time.shape[1] - 1)])
    return terms


def reference_hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int | Tensor = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = "auto",
    enable_tma: bool | None = None,
    *,
    deterministic: bool | None = None,
    validate: bool = False,
    relative_bias: RelativeBiasLike | None = None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    global_prefix_len: int = 0,
    target_group_size: int = 1,
    schedule: object = None,
) -> Tensor:
    """What `hstu_mha` computes, one sequence at a time, in the inputs' dtype and differentiably.

    It takes `hstu_mha`'s arguments, checks none of them, and ignores those that only choose how to compute. Its
    dropout has `hstu_mha`'s distribution but not its draw. Memory is quadratic in the length.
    """
    rows, heads, _ = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    v = v.repeat_interleave(heads // v.shape[1], dim=1)
    offsets = seq_offsets.tolist()

    outputs = [v.new_zeros(offsets[0], heads, v.shape[2])]
    for sequence, (start, end) in enumerate(pairwise(offsets)):
        length = end - start
        context = contextual_seq_len[sequence] if isinstance(contextual_seq_len, Tensor) else contextual_seq_len
        visible = reference_mask(
            length,
            causal=causal,
            num_targets=0 if num_targets is None else int(num_targets[sequence]),
            max_attn_len=max_attn_len,
            contextual_seq_len=int(context),
            min_full_attn_seq_len=min_full_attn_seq_len,
            global_prefix_len=global_prefix_len,
            target_group_size=target_group_size,
            device=q.device,
        )
        if attn_mask is not None:
            visible = visible & _block_of(attn_mask, sequence, length)

        scores = alpha * torch.einsum("ihd,jhd->hij", q[start:end], k[start:end])
        biases = [] if relative_bias is None else reference_relative_bias(relative_bias, start, end)
        if attn_bias is not None:
            biases.append(_block_of(attn_bias, sequence, length))
        for bias in biases:
            visible = visible & ~(bias <= torch.finfo(bias.dtype).min)
            scores = scores + bias.to(scores.dtype)

        # Hidden before the SiLU, which keeps 0 at 0 but turns -inf into NaN.
        weights = functional.silu(torch.where(visible, scores, 0))
        weights = functional.dropout(weights, dropout_pr, training)
        if attn_scale is None:
            weights = weights / max_seq_len
        else:
            scale = attn_scale if attn_scale.ndim == 0 else attn_scale[start:end, None]
            weights = (weights * scale).to(v.dtype)
        outputs.append(torch.einsum("hij,jhd->ihd", weights, v[start:end]))
    outputs.append(v.new_zeros(rows - offsets[-1], heads, v.shape[2]))
    return torch.cat(outputs)


def _block_of(dense: Tensor, sequence: int, length: int) -> Tensor:
    """One sequence's `[heads or 1, length, length]` corner of a `[batch or 1, heads or 1, N, N]` tensor."""
    return dense[sequence if dense.shape[0] > 1 else 0, :, :length, :length]
