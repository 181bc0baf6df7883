"""Turn a call into a launch of the Hopper kernel."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, SCHEDULE_FIELDS, Call, Grads
from hstu_ops._kernels.masks.hstu import mask_kind, mask_scalars
from hstu_ops._kernels.runtime.descriptor import describe, is_describable
from hstu_ops._kernels.runtime.launcher import Options
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.schedule.split import key_splits
from hstu_ops._kernels.score.scale import scale_arguments
from hstu_ops._kernels.score.terms import collect_gradients, needs_ordered_bias_gradient, prepare_terms, schedule_for

from . import tuning
from .compat import TensorDescriptor, gl
from .kernel import attention_kernel
from .plan import WORKER_ROWS, Settings

_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=5)
_SWIZZLE_COLUMNS = 64
_settings = cache(Settings)


def refusal(call: Call, backward: bool) -> str | None:
    q = call.q
    target = target_of(q.device)
    if target is None or target.capability != 90:
        return f"they need an sm_90 GPU (H100, H200) outside Triton's interpreter, and the tensors are on {q.device}"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"they take bf16 and fp16, not {q.dtype}"
    qk_dim, v_dim = q.shape[2], call.v.shape[-1]
    if (qk_dim | v_dim) % 8 or qk_dim > 256 or v_dim > 256:
        return f"the head dims are {qk_dim} and {v_dim}, and they take multiples of 8 up to 256"
    if backward and call.batch.delta_offsets is not None:
        return "they have no backward for delta queries"
    if backward and needs_ordered_bias_gradient(call):
        return "they have no deterministic gradient for an attn_bias that sequences or heads share"
    if call.batch.pages is not None and not _has_describable_pages(call.k, call.v):
        return "they need a page size that is a multiple of 16, and pages of k and v that TMA can address alike"
    return None


def is_faster(call: Call, backward: bool) -> bool:
    """Whether to prefer this kernel.

    It pads the head dims to one width, copies what TMA cannot address, and never splits keys.
    """
    q, k, v = call.q, call.k, call.v
    width = _width(call)
    if 2 * q.shape[2] <= width or 2 * v.shape[-1] <= width:
        return False
    if key_splits(call) > 2 or (call.score is not None and not tuning.scores_faster(call.score, backward, width)):
        return False
    return is_describable(q) and (call.batch.pages is not None or (is_describable(k) and is_describable(v)))


def forward(call: Call) -> Tensor:
    q = call.q
    out = q.new_empty((q.shape[0], q.shape[1], call.v.shape[-1]))
    _launch(call, out, None)
    return out


def backward(call: Call, dout: Tensor, grads: Grads) -> None:
    wanted = grads[:3]
    dq, dk, dv = written = [x if is_describable(x) else x.new_empty(x.shape) for x in wanted]
    _launch(call, _describable(dout), grads._replace(dq=dq, dk=dk, dv=dv))
    for destination, source in zip(wanted, written, strict=True):
        if destination is not source:
            destination.copy_(source)


def _launch(call: Call, out_or_dout: Tensor, grads: Grads | None) -> None:
    backward, score = grads is not None, call.score
    q, k, v, pages = _describable(call.q), call.k, call.v, call.batch.pages
    if pages is None:
        k, v, page, page_stride = _describable(k), _describable(v), 0, 0
    else:
        k, v, page, page_stride = k[0], v[0], k.shape[1], k.stride(0) // k.stride(1)
    target = target_of(q.device)
    assert target is not None
    table = schedule_for(call)
    # A table that other launches share cannot hold this one's work counter.
    counter = table.new_zeros(SCHEDULE_FIELDS) if table is call.schedule else table
    scales, constant_scale, scale_kind = scale_arguments(call)
    width = _width(call)
    if score is None:
        # Under a window, rows see few keys however long their sequence is.
        config, terms = tuning.config_for(backward, width, call.mask.max_attn_len or call.max_seq_len), None
    else:
        config = tuning.scoring_config_for(backward, width)
        terms = prepare_terms(call, score, table, config.step, grads)
    kinds = (mask_kind(call), scale_kind, terms is not None)
    settings = _settings(backward, q.shape[1] // k.shape[1], *kinds, width, page, *config)
    streamed = (math.gcd(page, config.step), _SWIZZLE_COLUMNS) if page else (config.step, width)
    rows = WORKER_ROWS.value
    descriptors = (
        _describe(q, rows, width),
        _describe(k, *streamed),
        _describe(v, *streamed),
        _describe(out_or_dout, rows, width),
        *([_describe(x, rows, width) for x in grads[:3]] if grads else (None, None, None)),
    )
    heads = k.shape[1] if backward else q.shape[1]
    attention_kernel(
        q.get_device(),
        target.processors * config.residents,
        (table, counter, scales, terms, *(pages or (None, None)), *descriptors),
        (*mask_scalars(call), heads, page_stride, call.alpha / 2, constant_scale),
        (settings,),
        Options(maxnreg=settings.launch_registers),
    )
    if terms is not None and grads is not None:
        collect_gradients(terms, table, grads)


def _width(call: Call) -> int:
    return max(64, 1 << (max(call.q.shape[2], call.v.shape[-1]) - 1).bit_length())


def _has_describable_pages(k: Tensor, v: Tensor) -> bool:
    """A descriptor of the first page reaches the others if they begin whole rows after it."""
    if k.shape[0] == 0 or k.shape[1] % 16 or not (is_describable(k[0]) and is_describable(v[0])):
        return False
    rows, rest = divmod(k.stride(0), k.stride(1))
    return rest == 0 and v.stride(0) == rows * v.stride(1) and k.shape[0] * rows + k.shape[1] <= MAX_ROWS


def _describable(x: Tensor) -> Tensor:
    return x if is_describable(x) else x.clone(memory_format=torch.contiguous_format)


def _describe(x: Tensor, rows: int, width: int) -> Any:
    descriptor = describe(TensorDescriptor, x, rows, width)
    descriptor.layout = _LAYOUT
    return descriptor
