"""The arguments that the attention ops share, and the checked `Call` that they become."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._call import MAX_ROWS, Batch, Call, Mask, Pages, Score


class Arguments(NamedTuple):
    """The arguments that the attention ops share, in the order of `SCHEMA`: the rarer, the later."""

    max_seq_len: int
    alpha: float
    q: Tensor
    k: Tensor
    v: Tensor
    seq_offsets: Tensor
    num_targets: Tensor | None = None
    schedule: Tensor | None = None
    max_attn_len: int = 0
    contextual_seq_len: int = 0
    backend: str = "auto"  # what callers name `kernel`: Inductor fails on an op with an argument of that name
    causal: bool = True
    enable_tma: bool | None = None
    deterministic: bool | None = None
    validate: bool = False
    is_delta: bool = False  # q holds each sequence's last rows: as delta_offsets says, or the same number for each
    delta_offsets: Tensor | None = None
    attn_scale: Tensor | None = None
    min_full_attn_seq_len: int = 0
    global_prefix_len: int = 0
    target_group_size: int = 1
    context_lens: Tensor | None = None
    position_bias: Tensor | None = None
    time_bias: Tensor | None = None
    key_times: Tensor | None = None
    query_times: Tensor | None = None
    attn_bias: Tensor | None = None
    attn_mask: Tensor | None = None
    dropout_pr: float = 0.0
    dropout_seed: Tensor | None = None
    page_ids: Tensor | None = None  # with these two, k and v are [pages, page_size, heads, dim]
    page_offsets: Tensor | None = None


SCHEMA = (
    "SymInt max_seq_len, float alpha, Tensor q, Tensor k, Tensor v, Tensor seq_offsets, Tensor? num_targets=None, "
    'Tensor? schedule=None, SymInt max_attn_len=0, SymInt contextual_seq_len=0, str backend="auto", bool causal=True, '
    "bool? enable_tma=None, bool? deterministic=None, bool validate=False, bool is_delta=False, "
    "Tensor? delta_offsets=None, Tensor? attn_scale=None, SymInt min_full_attn_seq_len=0, SymInt global_prefix_len=0, "
    "SymInt target_group_size=1, Tensor? context_lens=None, Tensor? position_bias=None, Tensor? time_bias=None, "
    "Tensor? key_times=None, Tensor? query_times=None, Tensor? attn_bias=None, Tensor? attn_mask=None, "
    "float dropout_pr=0.0, Tensor? dropout_seed=None, Tensor? page_ids=None, Tensor? page_offsets=None"
)
INDEX = {name: index for index, name in enumerate(Arguments._fields)}
_SCORE_START, PAGES_START = INDEX["position_bias"], INDEX["page_ids"]
BIASES = ("position_bias", "time_bias", "attn_bias")


def contiguous_batch(
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    contextual_seq_len: int,
    context_lens: Tensor | None,
    delta_offsets: Tensor | None,
) -> Batch:
    return Batch(
        seq_offsets.contiguous(),
        None if num_targets is None else num_targets.contiguous(),
        contextual_seq_len,
        None if context_lens is None else context_lens.contiguous(),
        None if delta_offsets is None else delta_offsets.contiguous(),
    )


def unchecked_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    a = Arguments(*args)
    batch = contiguous_batch(a.seq_offsets, a.num_targets, a.contextual_seq_len, a.context_lens, a.delta_offsets)
    score = None
    # The dispatcher drops trailing defaults, so a short tuple has no term on the score and no pages.
    if len(args) > _SCORE_START:
        score = Score(*args[_SCORE_START:PAGES_START])
        if a.page_ids is not None and a.page_offsets is not None:
            batch = batch._replace(pages=Pages(a.page_ids.contiguous(), a.page_offsets.contiguous()))
        elif a.page_ids is not a.page_offsets:
            raise ValueError("page_ids and page_offsets must be given together, got only one")
    mask = Mask(a.causal, a.max_attn_len, a.min_full_attn_seq_len, a.global_prefix_len, a.target_group_size)
    deterministic = torch._C._get_deterministic_algorithms() if a.deterministic is None else a.deterministic
    return a, Call(
        a.q, a.k, a.v, a.alpha, a.max_seq_len, a.attn_scale, batch, mask, score, a.schedule, a.enable_tma, deterministic
    )


def _even_delta_offsets(call: Call) -> Tensor:
    sequences = call.batch.seq_offsets.numel() - 1
    step = call.q.shape[0] // sequences if sequences else 0
    if step == 0:
        return torch.zeros_like(call.batch.seq_offsets)
    return torch.arange(0, sequences * step + 1, step, dtype=call.batch.seq_offsets.dtype, device=call.q.device)


def _times_of_queries(key_times: Tensor, batch: Batch, rows: int) -> Tensor:
    """The time of the key row that each query row is. Padding and malformed rows get any time in bounds."""
    if batch.delta_offsets is None:
        return key_times
    if key_times.numel() == 0 or batch.seq_offsets.numel() == 1:
        return key_times.new_zeros(rows)
    row = torch.arange(rows, device=key_times.device)
    sequence = torch.searchsorted(batch.delta_offsets[1:-1].long(), row, right=True)
    shift = batch.seq_offsets[1:] - batch.delta_offsets[1:]
    return key_times[(row + shift[sequence]).clamp_(0, key_times.numel() - 1)]


def _complete_score(score: Score, batch: Batch, rows: int) -> Score | None:
    position, time, key_times, query_times, attn_bias, attn_mask, dropout_pr, seed = score
    if position is None and time is None and attn_bias is None and attn_mask is None and dropout_pr == 0:
        return None
    if time is None or key_times is None:
        key_times = query_times = None
    else:
        key_times = key_times.contiguous()
        query_times = _times_of_queries(key_times, batch, rows) if query_times is None else query_times.contiguous()
    return Score(position, time, key_times, query_times, attn_bias, attn_mask, dropout_pr, seed)


def checked_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    """The call as the backends expect it. Only the values inside index tensors are left to check."""
    a, call = unchecked_call(args)
    is_delta = a.is_delta or a.delta_offsets is not None
    _checks.check_kinds(call, is_delta)
    _checks.check_sizes(call, is_delta)
    if max(call.mask) > MAX_ROWS or a.contextual_seq_len > MAX_ROWS:
        call = call._replace(
            mask=Mask(a.causal, *(min(length, MAX_ROWS) for length in call.mask[1:])),
            batch=call.batch._replace(contextual_seq_len=min(a.contextual_seq_len, MAX_ROWS)),
        )
    if is_delta and a.delta_offsets is None:
        call = call._replace(batch=call.batch._replace(delta_offsets=_even_delta_offsets(call)))
    if call.score is not None:
        call = call._replace(score=_complete_score(call.score, call.batch, a.q.shape[0]))
    return a, call
