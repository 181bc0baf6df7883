"""FLOP formulas of the ops, for `torch.utils.flop_counter` and the compiler's choice of what to recompute.

As for PyTorch's own attention, every pair inside a sequence counts, whatever the mask hides. A fused layer counts what
the same layer does on the PyTorch path.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hstu_ops._call import Call
from hstu_ops._index_values import extents_of
from hstu_ops._kernels.rowwise.operands import u_width

from .layer import LayerCall

_ops = torch.ops.hstu_ops


def _pairs(seq_offsets: Tensor, rows: int, key_rows: int, call: Call | None = None) -> int:
    """Query-key pairs of one head. Offsets that hold no values are taken to split the rows evenly."""
    if type(seq_offsets) is not Tensor or seq_offsets.is_meta:
        return rows * key_rows // max(seq_offsets.shape[0] - 1, 1)
    if call is None:
        return int(seq_offsets.long().diff().square().sum())
    extents = extents_of(call)
    return int((extents.queries * extents.keys).sum())


def _products(call: Call) -> tuple[int, int]:
    """The FLOPs of a matmul over the dims of q and k, and of one over those of v."""
    rows, heads, qk_dim = call.q.shape
    key_rows = call.k.shape[0] if call.page_ids is None else call.page_ids.shape[0] * call.k.shape[1]
    flops = 2 * heads * _pairs(call.seq_offsets, rows, key_rows, call)
    return flops * qk_dim, flops * call.v.shape[-1]


def _backward_products(over_qk: int, over_v: int) -> int:
    """The scores again, dq and dk; the weights' gradient and dv."""
    return 3 * over_qk + 2 * over_v


@register_flop_formula(_ops.mha, get_raw=True)
def _forward(*args: Any, out_val: object = None, **keywords: Any) -> int:
    return sum(_products(Call(*args, **keywords)))


@register_flop_formula(_ops.mha_backward, get_raw=True)
def _backward(dout: Tensor, bias_grads: object, *args: Any, out_val: object = None, **keywords: Any) -> int:
    return _backward_products(*_products(Call(*args, **keywords)))


@register_flop_formula(_ops.mha_backward_into, get_raw=True)
def _backward_into(buffer: Tensor, columns: object, *args: Any, **keywords: Any) -> int:
    return _backward(*args, **keywords)


def _layer_products(call: LayerCall) -> tuple[int, int, int, int]:
    """The FLOPs of the input's and the output's projection, and the attention's two kinds of matmul."""
    rows, weights = call.x.shape[0], call.weights
    v_width, flops = u_width(weights, call.form), 2 * _pairs(call["seq_offsets"], rows, rows)
    qk_width = weights.uvqk_weight.shape[1] // 2 - v_width
    projection, output = (2 * rows * weight.numel() for weight in (weights.uvqk_weight, weights.output_weight))
    return projection, output, flops * qk_width, flops * v_width


@register_flop_formula(_ops.layer, get_raw=True)
def _layer(*args: Any, out_val: object = None) -> int:
    return sum(_layer_products(LayerCall(args)))


@register_flop_formula(_ops.layer_backward, get_raw=True)
def _layer_backward(
    dy: Tensor, attended: Tensor, u: Tensor, vqk: Tensor, table_grads: object, *args: Any, out_val: object = None
) -> int:
    call = LayerCall(args)
    projection, output, over_qk, over_v = _layer_products(call)
    repeated = projection + over_qk + over_v if call.recompute else 0
    return repeated + 2 * (projection + output) + _backward_products(over_qk, over_v)
