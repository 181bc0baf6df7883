"""The torch.library ops: schemas, implementations, fakes, autograd, autocast and FLOP formulas.

All are opaque to the compiler, and called as `torch.ops.hstu_ops.<name>`. ARGUMENTS stands for the fields of
`Arguments`, by position or by keyword. Exported programs store these schemas, so they only grow at the end.

`mha(ARGUMENTS) -> out`
    Differentiable. It checks its tensors itself, so a compiled or exported program checks them too.

`mha_backward(dout, bias_grads, ARGUMENTS) -> (dq, dk, dv, dposition_bias, dtime_bias, dattn_bias)`
    `bias_grads` is three bools: which of the last three are wanted. The others come back with no elements.

`mha_backward_into(buffer, columns, dout, bias_grads, ARGUMENTS) -> (dposition_bias, dtime_bias, dattn_bias)`
    For q, k and v sliced from one projection. `buffer` is `[rows, width]`, of q's dtype, with a last stride of 1,
    and may be uninitialised. `columns` holds the first columns of dq, dk and dv in it. Every row of those three
    slices is written, and nothing else. torch.compile makes no copy if the buffer is allocated in the same graph
    and its other columns are written first: Inductor turns a later slice assignment into a copy of the whole.

        duvqk = torch.empty_like(uvqk)
        duvqk[:, :v_column] = du
        dposition, dtime, _ = torch.ops.hstu_ops.mha_backward_into(
            duvqk, [q_column, k_column, v_column], dout, [True, True, False],
            max_seq_len, alpha, q, k, v, seq_offsets, num_targets, table, position_bias=position, ...
        )

    `hstu_ops._functional.op_arguments` turns the arguments of `hstu_mha` into ARGUMENTS, as a tuple that
    `Arguments(*...)` names; `schedule_table` and `kernel_name` there convert just a `Schedule` or a kernel.

`build_schedule(seq_offsets, rows, num_targets, contextual_seq_len, context_lens) -> table`
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from hstu_ops import _checks, _dispatch, _replay
from hstu_ops._call import MAX_ROWS, Batch, Call, Grads, Mask, Pages, Score, schedule_shape


class Arguments(NamedTuple):
    """The arguments that the attention ops share, in the order of `_SCHEMA`: the rarer, the later."""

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


_SCHEMA = (
    "SymInt max_seq_len, float alpha, Tensor q, Tensor k, Tensor v, Tensor seq_offsets, Tensor? num_targets=None, "
    'Tensor? schedule=None, SymInt max_attn_len=0, SymInt contextual_seq_len=0, str backend="auto", bool causal=True, '
    "bool? enable_tma=None, bool? deterministic=None, bool validate=False, bool is_delta=False, "
    "Tensor? delta_offsets=None, Tensor? attn_scale=None, SymInt min_full_attn_seq_len=0, SymInt global_prefix_len=0, "
    "SymInt target_group_size=1, Tensor? context_lens=None, Tensor? position_bias=None, Tensor? time_bias=None, "
    "Tensor? key_times=None, Tensor? query_times=None, Tensor? attn_bias=None, Tensor? attn_mask=None, "
    "float dropout_pr=0.0, Tensor? dropout_seed=None, Tensor? page_ids=None, Tensor? page_offsets=None"
)
_INDEX = {name: index for index, name in enumerate(Arguments._fields)}
_SCORE_START, _PAGES_START = _INDEX["position_bias"], _INDEX["page_ids"]
# Before `validate`, the only tensors are those that `_replay` knows.
_Q, _REPLAYABLE = _INDEX["q"], _INDEX["validate"]
_BIASES = ("position_bias", "time_bias", "attn_bias")

_library = torch.library.Library("hstu_ops", "DEF")
for _schema in (
    f"mha({_SCHEMA}) -> Tensor",
    f"mha_backward(Tensor dout, bool[3] bias_grads, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    f"mha_backward_into(Tensor(a!) buffer, SymInt[3] columns, Tensor dout, bool[3] bias_grads, {_SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    "build_schedule(Tensor seq_offsets, SymInt rows, Tensor? num_targets=None, SymInt contextual_seq_len=0,"
    " Tensor? context_lens=None) -> Tensor",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
_mha = torch.ops.hstu_ops.mha.default


# Implementations


def _batch(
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


def _unchecked_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    a = Arguments(*args)
    batch = _batch(a.seq_offsets, a.num_targets, a.contextual_seq_len, a.context_lens, a.delta_offsets)
    score = None
    # The dispatcher drops trailing defaults, so a short tuple has no term on the score and no pages.
    if len(args) > _SCORE_START:
        score = Score(*args[_SCORE_START:_PAGES_START])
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


def _checked_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    """The call as the backends expect it. Only the values inside index tensors are left to check."""
    a, call = _unchecked_call(args)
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


_VALIDATE_KEY = os.environ.encodekey("HSTU_OPS_VALIDATE")
_VALIDATE_OFF = (None, os.environ.encodevalue(""), os.environ.encodevalue("0"))
# The dict behind os.environ, whose own `get` takes a microsecond to miss.
_environment = os.environ._data  # type: ignore[attr-defined]


def _forward(*args: Any) -> Tensor:
    validate = _environment.get(_VALIDATE_KEY) not in _VALIDATE_OFF
    key = None
    if len(args) <= _REPLAYABLE and args[_Q].is_cuda and not validate and not _dispatch.is_observed():
        key = _replay.signature(*args)
        if (out := _replay.forward(key, *args)) is not None:
            return out
    a, call = _checked_call(args)
    if a.validate or a.q.is_cpu or validate:
        _checks.check_values(call)
    if key is not None and _replay.can_record(key, *args):
        return _dispatch.forward_and_remember(call, a.backend, key)
    return _dispatch.forward(call, a.backend)


def _checked_backward_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    a, call = _checked_call(args)
    if call.batch.pages is not None:
        raise RuntimeError("a call with a page_table has no backward: train on contiguous k and v")
    return a, call


def _wanted_biases(a: Arguments, bias_grads: Sequence[bool]) -> list[Tensor | None]:
    return [getattr(a, name) if wanted else None for name, wanted in zip(_BIASES, bias_grads, strict=True)]


def _run_backward(
    a: Arguments, call: Call, dout: Tensor, bias_grads: Sequence[bool], qkv_grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Fills `qkv_grads`, and returns the gradients of the biases."""
    q = a.q
    _checks.check_output_grad(dout, call)
    biases = _wanted_biases(a, bias_grads)
    dtype = torch.promote_types(q.dtype, torch.float32)
    sums = [None if bias is None else q.new_zeros(bias.shape, dtype=dtype) for bias in biases]
    dq, dk, dv = qkv_grads
    _dispatch.backward(call, a.backend, dout, Grads(dq, dk, dv, *sums))
    return tuple(
        q.new_empty(0) if total is None or bias is None else total.to(bias.dtype)
        for total, bias in zip(sums, biases, strict=True)
    )


def _new_qkv_grads(a: Arguments) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (a.q, a.k, a.v)]


def _backward(dout: Tensor, bias_grads: Sequence[bool], *args: Any) -> tuple[Tensor, ...]:
    a, call = _checked_backward_call(args)
    qkv_grads = _new_qkv_grads(a)
    return *qkv_grads, *_run_backward(a, call, dout, bias_grads, qkv_grads)


def _backward_into(
    buffer: Tensor, columns: Sequence[int], dout: Tensor, bias_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    a, call = _checked_backward_call(args)
    _checks.check_grad_buffer(buffer, columns, call)
    row_stride, start = buffer.stride(0), buffer.storage_offset()
    slices = [
        buffer.as_strided(tensor.shape, (row_stride, tensor.shape[2], 1), start + column)
        for tensor, column in zip((a.q, a.k, a.v), columns, strict=True)
    ]
    return _run_backward(a, call, dout, bias_grads, slices)


def _build_schedule(
    seq_offsets: Tensor,
    rows: int,
    num_targets: Tensor | None = None,
    contextual_seq_len: int = 0,
    context_lens: Tensor | None = None,
) -> Tensor:
    batch = _batch(seq_offsets, num_targets, min(contextual_seq_len, MAX_ROWS), context_lens, None)
    _checks.check_batch_kinds(batch, seq_offsets.device)
    _checks.check_batch_sizes(batch)
    _checks.check_at_least(0, rows=rows)
    _checks.check_row_count("the schedule", rows)
    return _dispatch.build_schedule(batch, rows)


# Fakes, which also serve meta tensors


def _fake_forward(*args: Any) -> Tensor:
    a, call = _unchecked_call(args)
    is_delta = a.is_delta or a.delta_offsets is not None
    _checks.check_kinds(call, is_delta)
    # Comparing traced sizes would add guards, or fail on data-dependent ones. The real call compares them.
    if not isinstance(a.q, FakeTensor):
        _checks.check_sizes(call, is_delta)
    return a.q.new_empty(a.q.shape[0], a.q.shape[1], a.v.shape[-1])


def _fake_bias_grads(a: Arguments, bias_grads: Sequence[bool]) -> tuple[Tensor, ...]:
    biases = _wanted_biases(a, bias_grads)
    return tuple(a.q.new_empty(0) if bias is None else bias.new_empty(bias.shape) for bias in biases)


def _fake_backward(dout: Tensor, bias_grads: Sequence[bool], *args: Any) -> tuple[Tensor, ...]:
    a = Arguments(*args)
    return *_new_qkv_grads(a), *_fake_bias_grads(a, bias_grads)


def _fake_backward_into(
    buffer: Tensor, columns: Sequence[int], dout: Tensor, bias_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    return _fake_bias_grads(Arguments(*args), bias_grads)


def _fake_build_schedule(seq_offsets: Tensor, rows: int, *unused: Any) -> Tensor:
    return seq_offsets.new_empty(schedule_shape(rows, seq_offsets.shape[0] - 1), dtype=torch.int32)


for _name, _implementation, _fake in (
    ("mha", _forward, _fake_forward),
    ("mha_backward", _backward, _fake_backward),
    ("mha_backward_into", _backward_into, _fake_backward_into),
    ("build_schedule", _build_schedule, _fake_build_schedule),
):
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hstu_ops::{_name}", _fake, lib=_library)


# Autograd and autocast


def _plain_keysets(*keys: str) -> frozenset[int]:
    """The dispatch keys of ordinary CPU or CUDA tensors under no mode, as bits. `keys` are prefixes."""
    return frozenset(
        functools.reduce(
            DispatchKeySet.__or__, (DispatchKeySet(getattr(DispatchKey, key + device)) for key in keys)
        ).raw_repr()
        for device in ("CPU", "CUDA")
    )


# Each trip through the dispatcher costs microseconds. With these keys it could only lead to the next kernel here.
_PLAIN_AUTOGRAD = _plain_keysets("", "Autograd")
_PLAIN_AUTOCAST = _plain_keysets("", "Autograd", "Autocast")
_AUTOCAST_DEVICES = ("CPU", "CUDA", "XPU", "MPS")


def _below_autograd(keyset: DispatchKeySet | None, args: tuple[Any, ...]) -> Tensor:
    if keyset is None:
        return _forward(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return _mha.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def _attn_scale_grad(a: Arguments, dout: Tensor) -> Tensor:
    assert a.attn_scale is not None
    # Keeping the divisor keeps a 16-bit output in range.
    unscaled = torch.ops.hstu_ops.mha(*a._replace(attn_scale=None, validate=False))
    dtype = torch.promote_types(dout.dtype, torch.float32)
    grad = (unscaled.to(dtype) * dout).sum((1, 2)) * a.max_seq_len
    offsets = a.delta_offsets if a.is_delta or a.delta_offsets is not None else a.seq_offsets
    if offsets is not None:
        row = torch.arange(a.q.shape[0], device=dout.device)
        grad = torch.where((row >= offsets[0]) & (row < offsets[-1]), grad, 0)
    return (grad if a.attn_scale.ndim else grad.sum()).to(a.attn_scale.dtype)


class _NoDoubleBackward(torch.autograd.Function):
    """Ties a gradient to what it was computed from, so that differentiating it is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> None:
        raise RuntimeError("hstu_ops does not support double backward: its gradients cannot be differentiated")


_TENSOR_INDICES = [
    index for index, argument in enumerate(_mha._schema.arguments) if "Tensor" in argument.type.annotation_str
]
# By the number of arguments given: where the tensors are.
_TENSORS_AMONG = [[index for index in _TENSOR_INDICES if index < count] for count in range(len(_INDEX) + 1)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: DispatchKeySet | None, *args: Any) -> Tensor:
        tensors, others = [], list(args)
        for index in _TENSORS_AMONG[len(args)]:
            tensors.append(others[index])
            others[index] = None
        ctx.save_for_backward(*tensors)
        ctx.others = others
        return _below_autograd(keyset, args)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        args, tensors = list(ctx.others), ctx.saved_tensors
        for index, tensor in zip(_TENSORS_AMONG[len(args)], tensors, strict=True):
            args[index] = tensor
        wanted = [name for name, needed in zip(Arguments._fields, ctx.needs_input_grad[1:], strict=False) if needed]
        with torch.no_grad(), torch._C._DisableAutocast():
            results = torch.ops.hstu_ops.mha_backward.default(dout, [name in wanted for name in _BIASES], *args)
            by_name = dict(zip(("q", "k", "v", *_BIASES), results, strict=True))
            if "attn_scale" in wanted:
                by_name["attn_scale"] = _attn_scale_grad(Arguments(*args), dout)
        grads: list[Tensor | None] = [None] * len(args)
        for name in wanted:
            grad = by_name[name]
            grads[_INDEX[name]] = _NoDoubleBackward.apply(grad, dout, *tensors) if torch.is_grad_enabled() else grad
        return None, *grads


# Function.apply without its Python wrapper, which only serves functorch transforms.
_apply_plain = super(torch.autograd.Function, _Attention).apply  # type: ignore[misc]


def refuse_tangents(args: Sequence[Any]) -> None:
    """PyTorch would drop them without a word."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in args if isinstance(x, Tensor)
    ):
        raise NotImplementedError("hstu_ops does not support forward-mode differentiation")


def _plain_autograd(args: Sequence[Any]) -> Tensor:
    refuse_tangents(args)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
        return _apply_plain(None, *args)
    return _forward(*args)


def _autograd(keyset: DispatchKeySet, *args: Any) -> Tensor:
    if keyset.raw_repr() in _PLAIN_AUTOGRAD:
        return _plain_autograd(args)
    refuse_tangents(args)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
        return _Attention.apply(keyset, *args)
    return _below_autograd(keyset, args)


def _autocast(device_type: str, keyset: DispatchKeySet, *given: Any) -> Tensor:
    """Casts q, k and v. Scales and biases keep their precision, as every backend applies them in fp32."""
    # Casting a paged cache would copy all of it, so there the queries take its dtype.
    is_paged = len(given) > _PAGES_START
    dtype = given[_INDEX["k"]].dtype if is_paged else torch.get_autocast_dtype(device_type)
    args = list(given)
    for index in range(_INDEX["q"], _INDEX["q" if is_paged else "v"] + 1):
        tensor = args[index]
        if tensor.dtype is not dtype and tensor.dtype is not torch.float64 and tensor.is_floating_point():
            args[index] = tensor.to(dtype)
    if keyset.raw_repr() in _PLAIN_AUTOCAST:
        return _plain_autograd(args)
    with torch._C._DisableAutocast():
        return _mha(*args)


_library.impl("mha", _autograd, "Autograd", with_keyset=True)
for _device in _AUTOCAST_DEVICES:
    _library.impl("mha", functools.partial(_autocast, _device.lower()), f"Autocast{_device}", with_keyset=True)
for _name in ("mha_backward", "mha_backward_into", "build_schedule"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
