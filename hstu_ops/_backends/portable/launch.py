"""Turn a call into a launch of the portable kernels."""

import math
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._call import SCHEDULE_TILE, Call, Grads
from ..common.activation import uses_fast_tanh
from ..common.descriptor import describe, is_describable
from ..common.launcher import Launcher, Options
from ..common.mask import mask_kind, mask_scalars
from ..common.scale import scale_arguments
from ..common.schedule import table_for
from ..common.target import TRITON_VERSION, Target, target_of
from . import tuning
from .backward import backward_kernel
from .forward import forward_kernel

_WIDEST_HEAD = 256
# Offsets inside a tile are 32-bit.
_LONGEST_ROW_STRIDE = 2**31 // (2 * SCHEDULE_TILE)


def refusal(call: Call, backward: bool) -> str | None:
    q = call.q
    target = target_of(q.device)
    if target is None:
        return f"the tensors are on {q.device}, and Triton needs a GPU (or TRITON_INTERPRET=1 for the CPU)"
    if target.vendor == "cuda" and target.capability < 80:
        return f"the GPU is sm_{target.capability}, and the kernels need sm_80 or newer"
    if q.dtype == torch.float64:
        return "the kernels take bf16, fp16 and fp32, not fp64"
    if q.dtype == torch.bfloat16 and target.vendor == "interpreter":
        return "Triton's interpreter computes bf16 wrongly"
    if max(q.shape[2], call.v.shape[2]) > _WIDEST_HEAD:
        return f"the head dims are {q.shape[2]} and {call.v.shape[2]}, and the kernels take at most {_WIDEST_HEAD}"
    if backward and call.batch.delta_offsets is not None:
        return "the kernels have no backward for delta queries"
    if call.score is not None:
        return "the kernels take no bias, dense mask or dropout"
    return None


def forward(call: Call) -> Tensor:
    q = call.q
    out = q.new_empty((q.shape[0], q.shape[1], call.v.shape[2]))
    _launch(forward_kernel, call, (q, call.k, call.v), (out,))
    return out


def backward(call: Call, dout: Tensor, grads: Grads) -> None:
    _launch(backward_kernel, call, (call.q, call.k, call.v, dout), (grads.dq, grads.dk, grads.dv))


def _launch(kernel: Launcher, call: Call, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    is_backward = kernel is backward_kernel
    q = call.q
    target = target_of(q.device)
    assert target is not None
    inputs = tuple(_with_short_strides(x) for x in inputs)
    qk_dim, v_dim = q.shape[2], call.v.shape[2]
    qk_width, v_width = _width(qk_dim), _width(v_dim)
    tma = _uses_tma(call.enable_tma, target, inputs)
    config = tuning.config_for(target, is_backward, q.element_size(), max(qk_width, v_width), tma)

    # The backward holds a block of each input, and streams each.
    heights = (config.block,) * 4 + (config.step,) * 4 if is_backward else (config.block, config.step, config.step)
    sources: tuple[Any, ...] = inputs * 2 if is_backward else inputs
    if tma:
        sources = tuple(
            describe(TensorDescriptor, x, rows, _width(x.shape[2])) for x, rows in zip(sources, heights, strict=True)
        )
    strides = [stride for x in inputs + outputs for stride in (x.stride(0), x.stride(1) if x.shape[1] > 1 else 0)]
    unit = math.gcd(16 // q.element_size(), *strides)

    table = table_for(call)
    scales, constant_scale, scale_kind = scale_arguments(call)
    heads_per_key = q.shape[1] // call.k.shape[1]
    heads = call.k.shape[1] if is_backward else q.shape[1]
    problem = (qk_dim, qk_width, v_dim, v_width, heads_per_key, unit, mask_kind(call), scale_kind)
    method = (uses_fast_tanh(target, q.dtype), _precision(target, q.dtype), tma, config.block, config.step)
    kernel(
        q.get_device(),
        (table.shape[0] - 1) * heads * (SCHEDULE_TILE // config.block),
        (table, scales, *sources, *outputs),
        (*[stride // unit for stride in strides], *mask_scalars(call), heads, call.alpha / 2, constant_scale),
        problem + method,
        Options(config.warps, config.stages),
    )


def _with_short_strides(x: Tensor) -> Tensor:
    row, _, column = x.stride()
    if (column == 1 or x.shape[2] == 1) and row < _LONGEST_ROW_STRIDE:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def _precision(target: Target, dtype: torch.dtype) -> str:
    if dtype != torch.float32 or target.vendor != "cuda":
        return "ieee"
    # From torch 2.9 on, reading allow_tf32 raises once a program has set fp32_precision.
    matmul = torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
    return "tf32" if allowed else "ieee"


def _uses_tma(wanted: bool | None, target: Target, inputs: tuple[Tensor, ...]) -> bool:
    if wanted is False or (wanted is None and (target.capability != 90 or inputs[0].dtype == torch.float32)):
        return False
    if target.capability < 90 and target.vendor != "interpreter":
        obstacle = "this GPU has no TMA"
    elif TRITON_VERSION < (3, 5):
        obstacle = "TMA needs Triton 3.5 or newer"
    elif not all(map(is_describable, inputs)):
        obstacle = "TMA needs addresses and strides that are positive multiples of 16 bytes"
    else:
        return True
    if wanted:
        _warn_once(f"enable_tma=True, but {obstacle}; using pointer loads")
    return False


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
