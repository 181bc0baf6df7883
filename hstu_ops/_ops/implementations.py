"""The ops' schemas, implementations and fakes."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from hstu_ops import _checks, _dispatch, _replay
from hstu_ops._call import MAX_ROWS, Call, Grads, schedule_shape

from .arguments import BIASES, INDEX, SCHEMA, Arguments, checked_call, contiguous_batch, unchecked_call

library = torch.library.Library("hstu_ops", "DEF")
for _schema in (
    f"mha({SCHEMA}) -> Tensor",
    f"mha_backward(Tensor dout, bool[3] bias_grads, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    f"mha_backward_into(Tensor(a!) buffer, SymInt[3] columns, Tensor dout, bool[3] bias_grads, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    "build_schedule(Tensor seq_offsets, SymInt rows, Tensor? num_targets=None, SymInt contextual_seq_len=0,"
    " Tensor? context_lens=None) -> Tensor",
):
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))

# Before `validate`, the only tensors are those that `_replay` knows.
_Q, _REPLAYABLE = INDEX["q"], INDEX["validate"]
_VALIDATE_KEY = os.environ.encodekey("HSTU_OPS_VALIDATE")
_VALIDATE_OFF = (None, os.environ.encodevalue(""), os.environ.encodevalue("0"))
# The dict behind os.environ, whose own `get` takes a microsecond to miss.
_environment = os.environ._data  # type: ignore[attr-defined]


def run_forward(*args: Any) -> Tensor:
    validate = _environment.get(_VALIDATE_KEY) not in _VALIDATE_OFF
    key = None
    if len(args) <= _REPLAYABLE and args[_Q].is_cuda and not validate and not _dispatch.is_observed():
        key = _replay.signature(*args)
        if (out := _replay.forward(key, *args)) is not None:
            return out
    a, call = checked_call(args)
    if a.validate or a.q.is_cpu or validate:
        _checks.check_values(call)
    if key is not None and _replay.can_record(key, *args):
        return _dispatch.forward_and_remember(call, a.backend, key)
    return _dispatch.forward(call, a.backend)


def _checked_backward_call(args: tuple[Any, ...]) -> tuple[Arguments, Call]:
    a, call = checked_call(args)
    if call.batch.pages is not None:
        raise RuntimeError("a call with a page_table has no backward: train on contiguous k and v")
    return a, call


def _wanted_biases(a: Arguments, bias_grads: Sequence[bool]) -> list[Tensor | None]:
    return [getattr(a, name) if wanted else None for name, wanted in zip(BIASES, bias_grads, strict=True)]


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
    batch = contiguous_batch(seq_offsets, num_targets, min(contextual_seq_len, MAX_ROWS), context_lens, None)
    _checks.check_batch_kinds(batch, seq_offsets.device)
    _checks.check_batch_sizes(batch)
    _checks.check_at_least(0, rows=rows)
    _checks.check_row_count("the schedule", rows)
    return _dispatch.build_schedule(batch, rows)


# Fakes, which also serve meta tensors


def _fake_forward(*args: Any) -> Tensor:
    a, call = unchecked_call(args)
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
    ("mha", run_forward, _fake_forward),
    ("mha_backward", _backward, _fake_backward),
    ("mha_backward_into", _backward_into, _fake_backward_into),
    ("build_schedule", _build_schedule, _fake_build_schedule),
):
    library.impl(_name, _implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hstu_ops::{_name}", _fake, lib=library)
