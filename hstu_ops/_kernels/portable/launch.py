"""Turn a call into a launch of the portable kernels."""

import math
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hstu_ops._call import SCHEDULE_TILE, Call, Grads
from hstu_ops._kernels.masks.hstu import mask_kind, mask_scalars
from hstu_ops._kernels.runtime.descriptor import describe, is_describable
from hstu_ops._kernels.runtime.launcher import Launcher, Options
from hstu_ops._kernels.runtime.target import TRITON_VERSION, Target, target_of
from hstu_ops._kernels.schedule.split import key_splits
from hstu_ops._kernels.score.activation import uses_fast_tanh
from hstu_ops._kernels.score.scale import scale_arguments
from hstu_ops._kernels.score.terms import (
    Terms,
    collect_gradients,
    dense_terms,
    needs_ordered_bias_gradient,
    prepare_terms,
    schedule_for,
)

from . import tuning
from .add_splits import add_splits
from .backward import backward_kernel
from .forward import forward_kernel
from .shared_bias import shared_bias_kernel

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
    if max(q.shape[2], call.v.shape[-1]) > _WIDEST_HEAD:
        return f"the head dims are {q.shape[2]} and {call.v.shape[-1]}, and the kernels take at most {_WIDEST_HEAD}"
    if backward and call.batch.delta_offsets is not None:
        return "the kernels have no backward for delta queries"
    return None


class _Plan(NamedTuple):
    """What the launches of one pass share."""

    call: Call
    target: Target
    inputs: tuple[Tensor, ...]
    tma: bool
    config: tuning.Config
    table: Tensor
    terms: Terms | None


class _Extras(NamedTuple):
    """The arguments of each sort that one kernel takes after those common to all."""

    operands: tuple[Tensor | None, ...] = ()
    strides: tuple[int, ...] = ()
    scalars: tuple[int, ...] = ()
    constants: tuple[Any, ...] = ()


_NO_EXTRAS = _Extras()
# The backward's FOR_KEYS and FOR_QUERIES, for each launch.
_HALVES_TOGETHER = ((True, True),)
_HALVES_APART = ((True, False), (False, True))


def forward(call: Call) -> Tensor:
    q = call.q
    out = q.new_empty((q.shape[0], q.shape[1], call.v.shape[-1]))
    plan = _plan(call, (q, call.k, call.v), None)
    block, step = plan.config[:2]
    splits = key_splits(call)
    partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    page, page_strides = 0, (0, 0)
    if call.batch.pages is not None:
        q, k, v = plan.inputs
        page, page_strides = k.shape[1], (k.stride(0), v.stride(0))
        # Page ids take a stage of the pipeline before each stage of keys.
        plan = plan._replace(inputs=(q, k[0], v[0]), config=plan.config._replace(stages=2 * plan.config.stages - 1))
    extras = _Extras(call.batch.pages or (None, None), (*page_strides, out.numel()), (splits,), (page, splits > 1))
    items = (plan.table.shape[0] - 1) * q.shape[1] * splits
    _launch(
        forward_kernel, plan, (block, step, step), (out if splits == 1 else partials[0],), q.shape[1], items, extras
    )
    if splits > 1:
        add_splits(partials, out)
    return out


def backward(call: Call, dout: Tensor, grads: Grads) -> None:
    plan = _plan(call, (call.q, call.k, call.v, dout), grads)
    terms, dense = plan.terms, grads.attn_bias
    if terms is not None and dense is not None and needs_ordered_bias_gradient(call):
        _add_shared_bias_gradient(plan._replace(terms=terms._replace(position_grad=(), time_grad=())), dense)
        plan = plan._replace(terms=terms._replace(bias_grad=()))
    # The kernel holds a block of each input, and streams each.
    heights = (plan.config.block,) * 4 + (plan.config.step,) * 4
    heads = call.k.shape[1]
    items = (plan.table.shape[0] - 1) * heads
    for halves in _HALVES_APART if terms is not None and (terms.time or terms.dropout) else _HALVES_TOGETHER:
        _launch(backward_kernel, plan, heights, grads[:3], heads, items, _Extras(constants=halves))
    if terms is not None:
        collect_gradients(terms, plan.table, grads)


def _add_shared_bias_gradient(plan: _Plan, grad: Tensor) -> None:
    sequences, heads, size, _ = grad.shape
    block, step = plan.config[:2]
    row_tiles = triton.cdiv(size, SCHEDULE_TILE) if sequences == 1 else plan.table.shape[0] - 1
    plan = plan._replace(tma=False, config=plan.config._replace(stages=1))
    items = row_tiles * heads * triton.cdiv(size, step)
    _launch(shared_bias_kernel, plan, (block, step, step, block), (), plan.call.q.shape[1], items)


def _plan(call: Call, inputs: tuple[Tensor, ...], grads: Grads | None) -> _Plan:
    q, score = call.q, call.score
    target = target_of(q.device)
    assert target is not None
    inputs = tuple(_with_short_strides(x) for x in inputs)
    tma = _uses_tma(call.enable_tma, target, inputs)
    key = (target, grads is not None, q.element_size(), _width(max(q.shape[2], call.v.shape[-1])))
    config = tuning.scoring_config_for(*key, bool(dense_terms(score))) if score else tuning.config_for(*key, tma)
    if TRITON_VERSION < (3, 5) and target.capability >= 100 and grads is not None and call.k.shape[1] < q.shape[1]:
        # Triton 3.4 crashes on accumulators in tensor memory under the loop over heads. Short blocks use registers.
        config = config._replace(block=min(config.block, 32))
    table = schedule_for(call)
    terms = None if score is None else prepare_terms(call, score, table, config.step, grads)
    return _Plan(call, target, inputs, tma, config, table, terms)


def _launch(
    kernel: Launcher,
    plan: _Plan,
    heights: tuple[int, ...],
    outputs: tuple[Tensor, ...],
    heads: int,
    items: int,
    extras: _Extras = _NO_EXTRAS,
) -> None:
    """`heights` has the rows of a tile of each input, as often as the kernel takes it. An item is TILE rows."""
    call, target, inputs, tma, config, table, terms = plan
    q = call.q
    sources: tuple[Any, ...] = inputs * (len(heights) // len(inputs))
    if tma:
        sources = tuple(
            describe(TensorDescriptor, x, rows, _width(x.shape[2])) for x, rows in zip(sources, heights, strict=True)
        )
    strides = [stride for x in inputs + outputs for stride in (x.stride(0), x.stride(1) if x.shape[1] > 1 else 0)]
    strides += extras.strides
    unit = math.gcd(16 // q.element_size(), *strides)

    scales, constant_scale, scale_kind = scale_arguments(call)
    qk_dim, v_dim = q.shape[2], call.v.shape[-1]
    heads_per_key = q.shape[1] // inputs[1].shape[1]
    problem = (qk_dim, _width(qk_dim), v_dim, _width(v_dim), heads_per_key, unit, mask_kind(call), scale_kind)
    arithmetic = (uses_fast_tanh(target, q.dtype), _precision(target, q.dtype), target.vendor == "cuda")
    kernel(
        q.get_device(),
        items * (SCHEDULE_TILE // config.block),
        (table, scales, terms, *sources, *outputs, *extras.operands),
        (
            *[stride // unit for stride in strides],
            *mask_scalars(call),
            heads,
            call.alpha / 2,
            constant_scale,
            *extras.scalars,
        ),
        (*problem, *arithmetic, tma, config.block, config.step, *extras.constants),
        Options(config.warps, config.stages, config.registers),
    )


def _with_short_strides(x: Tensor) -> Tensor:
    row, _, column = x.stride()[-3:]
    if (column == 1 or x.shape[-1] == 1) and row < _LONGEST_ROW_STRIDE:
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
    elif inputs[1].dim() == 4:
        obstacle = "the portable kernels gather paged keys row by row"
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
