"""Autograd and autocast for `mha`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from .arguments import BIASES, INDEX, PAGES_START, Arguments
from .implementations import library, run_forward

_mha = torch.ops.hstu_ops.mha.default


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
        return run_forward(*args)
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
_TENSORS_AMONG = [[index for index in _TENSOR_INDICES if index < count] for count in range(len(INDEX) + 1)]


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
            results = torch.ops.hstu_ops.mha_backward.default(dout, [name in wanted for name in BIASES], *args)
            by_name = dict(zip(("q", "k", "v", *BIASES), results, strict=True))
            if "attn_scale" in wanted:
                by_name["attn_scale"] = _attn_scale_grad(Arguments(*args), dout)
        grads: list[Tensor | None] = [None] * len(args)
        for name in wanted:
            grad = by_name[name]
            grads[INDEX[name]] = _NoDoubleBackward.apply(grad, dout, *tensors) if torch.is_grad_enabled() else grad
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
    return run_forward(*args)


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
    is_paged = len(given) > PAGES_START
    dtype = given[INDEX["k"]].dtype if is_paged else torch.get_autocast_dtype(device_type)
    args = list(given)
    for index in range(INDEX["q"], INDEX["q" if is_paged else "v"] + 1):
        tensor = args[index]
        if tensor.dtype is not dtype and tensor.dtype is not torch.float64 and tensor.is_floating_point():
            args[index] = tensor.to(dtype)
    if keyset.raw_repr() in _PLAIN_AUTOCAST:
        return _plain_autograd(args)
    with torch._C._DisableAutocast():
        return _mha(*args)


library.impl("mha", _autograd, "Autograd", with_keyset=True)
for _device in _AUTOCAST_DEVICES:
    library.impl("mha", functools.partial(_autocast, _device.lower()), f"Autocast{_device}", with_keyset=True)
for _name in ("mha_backward", "mha_backward_into", "build_schedule"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
