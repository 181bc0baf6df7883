"""Plans the launch of a Hopper kernel."""

import math
from typing import Any

import torch

from hstu_ops._call import E4M3, MAX_ROWS, Call, has_own_queries, has_ranges, has_terms
from hstu_ops._kernels.prologue import Prologue
from hstu_ops._kernels.registry import Plan
from hstu_ops._kernels.runtime.arguments import Region
from hstu_ops._kernels.runtime.descriptor import describe, is_describable
from hstu_ops._kernels.runtime.launcher import CompileOptions
from hstu_ops._kernels.runtime.operands import Operands
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.score.gradients import TableGradients
from hstu_ops._kernels.score.terms import needs_ordered_bias_gradient
from hstu_ops._kernels.signature import Signature, Spec
from hstu_ops._private_apis.gluon import TensorDescriptor, gl

from . import tuning
from .kernel import hstu_backward_hopper, hstu_forward_hopper
from .passes import CONSUMER_ROWS, Traits
from .queue import COUNTER_WORDS
from .ring_plan import NO_RING, RingPlan, can_hand_off

_SWIZZLE_BYTES = 128
_STREAMED = ("k", "v", "target_k", "target_v")
_SCALE_STRIDES = ("scale_page_stride", "scale_row_stride", "scale_head_stride")


def refusal(signature: Signature) -> str | None:
    call, backward = signature.call, signature.grads is not None
    q = call.q
    if call.enable_tma is False:
        return "it always uses TMA, and enable_tma is False"
    if target_of(q.device).capability != 90:
        return f"they need an sm_90 GPU (H100, H200) outside Triton's interpreter, and the tensors are on {q.device}"
    if q.dtype not in (torch.bfloat16, torch.float16, E4M3):
        return f"they take bf16, fp16 and e4m3, not {q.dtype}"
    if call.wide_output:
        return "their output has q's dtype"
    qk_dim, v_dim = q.shape[2], call.v.shape[-1]
    multiple = 16 // call.k.dtype.itemsize
    if (qk_dim | v_dim) % multiple or qk_dim > 256 or v_dim > 256:
        return f"the head dims are {qk_dim} and {v_dim}, and they take multiples of {multiple} up to 256"
    if q.dtype is E4M3 and has_terms(call):
        return "they take no bias, dense mask or dropout in e4m3"
    if call.k_scale is not None and call.k_scale.strides != call.v_scale.strides:
        return "they need k_scale and v_scale with the same strides"
    if call.target_k is not None and has_terms(call):
        return "they take no bias, dense mask or dropout where the targets' keys lie apart from the pages"
    if backward and needs_ordered_bias_gradient(signature):
        return "they have no deterministic gradient for an attn_bias that sequences or heads share"
    if call.page_ids is not None and not _has_describable_pages(call.k, call.v):
        return "they need a page size that is a multiple of 16, and pages of k and v that TMA can address alike"
    return None


def is_preferred(signature: Signature) -> bool:
    """This kernel pads the head dims to one width, copies what TMA cannot address, and has only large, whole tiles."""
    call, regime, width = signature.call, signature.regime, _width(signature.call)
    if 2 * call.q.shape[2] <= width or 2 * call.v.shape[-1] <= width or max(regime.key_splits, regime.query_splits) > 2:
        return False
    if regime.packs_heads or regime.has_thin_tiles or regime.part == "short":
        return False
    if has_terms(call) and not tuning.scores_faster(call, signature.grads, width):
        return False
    return all(map(is_describable, (call.q, call.k, call.v)))


def plan(signature: Signature) -> Plan:
    return _Pass(signature)


class _Pass:
    def __init__(self, signature: Signature) -> None:
        call, backward = signature.call, signature.grads is not None
        width, device = _width(call), call.q.device
        config = _config_for(signature)
        self._operands = Operands(signature, is_describable)
        self._prologue = Prologue(signature, config.block_n, {"counters": 4 * COUNTER_WORDS.value})
        self._tables = TableGradients(signature, self._prologue.arguments) if backward else None
        self._programs = target_of(device).sms * config.ctas_per_sm

        bound: dict[str, Any] = self._prologue.arguments | {"target_k": None, "target_v": None}
        page = 0 if call.page_ids is None else call.k.shape[1]
        for name, x in self._operands.specs.items():
            swizzle = min(_SWIZZLE_BYTES, width * x.dtype.itemsize)
            block = config.block_n if name in _STREAMED else CONSUMER_ROWS.value, width
            if page and name in ("k", "v"):
                block = math.gcd(page, config.block_n), swizzle // x.dtype.itemsize
            layout = gl.NVMMASharedLayout(swizzle, 8 * x.dtype.itemsize, rank=5)
            bound[name] = describe(TensorDescriptor, name, x, *block, layout=layout)
        if call.k_scale is None:
            bound |= {"k_scale": None, "v_scale": None} | dict.fromkeys(_SCALE_STRIDES, 0)
        else:
            bound |= dict(zip(_SCALE_STRIDES, call.k_scale.strides, strict=True))
        # Each warpgroup starts with this many. That of the producer and the storers gives most away.
        warpgroups = 4 if config.converter_registers else 3
        registers = 512 // (warpgroups * config.ctas_per_sm) // 8 * 8
        transfer_registers = (
            48 - 8 * config.ctas_per_sm if page or has_ranges(call) or (backward and has_own_queries(call)) else 24
        )
        hands_off = signature.regime.has_long_sequences and can_hand_off(call) and tuning.hands_off_faster(width)
        self._ring = RingPlan(call, bound["table"], self._programs) if hands_off else None
        bound |= self._ring.arguments if self._ring else NO_RING
        traits = Traits(
            backward=backward,
            heads_per_key=call.q.shape[1] // call.k.shape[-2],
            own_queries=backward and has_own_queries(call),
            mask=bound["MASK"],
            ranges=bound["RANGES"],
            scale=bound["SCALE"],
            has_terms=has_terms(call),
            width=width,
            page=page,
            targets_apart=call.target_k is not None,
            int8_pages=call.k_scale is not None,
            e4m3=call.q.dtype is E4M3,
            consumer_registers=(warpgroups * registers - transfer_registers - config.converter_registers) // 16 * 8,
            transfer_registers=transfer_registers,
            hands_off=hands_off,
            **config._asdict(),
        )
        bound |= {"counters": Region("counters", torch.int32), "TRAITS": traits.as_argument()}
        bound["heads"] = call.k.shape[1] if backward else call.q.shape[1]
        bound["page_stride"] = call.k.strides[0] // call.k.strides[1] if page else 0
        kernel = hstu_backward_hopper if backward else hstu_forward_hopper
        self._launch = kernel.bind(device, CompileOptions(maxnreg=registers), bound)

    def __call__(self, call: Call, results: Any) -> None:
        given = self._prologue(call, {})
        if self._ring is not None:
            self._ring(call, given)
        self._operands.give(call, results, given)
        given["k_scale"], given["v_scale"] = call.k_scale, call.v_scale
        if self._tables is None:
            self._launch(self._programs, given)
        else:
            self._tables.begin(results, given)
            self._launch(self._programs, given)
            self._tables.finish(given)
            self._operands.copy_back(results, given)


def _config_for(signature: Signature) -> tuning.Config:
    call, backward, width = signature.call, signature.grads is not None, _width(signature.call)
    is_long = signature.regime.is_long and not has_ranges(call)
    if call.k.dtype.itemsize == 1:
        return tuning.eight_bit_config_for(call, width, is_long)
    if has_terms(call):
        return tuning.scoring_config_for(backward, width)
    return tuning.config_for(backward, width, is_long)


def _width(call: Call) -> int:
    return max(64, 1 << (max(call.q.shape[2], call.v.shape[-1]) - 1).bit_length())


def _has_describable_pages(k: Spec, v: Spec) -> bool:
    """A descriptor of the first page reaches the others if they begin whole rows after it."""
    if k.shape[1] % 16 or not (is_describable(k) and is_describable(v)):
        return False
    rows, rest = divmod(k.strides[0], k.strides[1])
    return rest == 0 and v.strides[0] == rows * v.strides[1] and k.shape[0] * rows + k.shape[1] <= MAX_ROWS
