"""A whole layer on the kernels, as one op with its own backward.

Both passes are opaque to torch.compile, which would otherwise merge the recomputed projection with the first and
keep it. So a compiled layer runs the same kernels, and holds the same memory, as an eager one.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import FIELDS, Call, fields_of
from hstu_ops._kernels import dispatch
from hstu_ops._kernels.rowwise.operands import Gate, Weights, u_width
from hstu_ops._private_apis.pytorch import without_autocast

from .attention import backward_into
from .autograd import make_differentiable, pass_autograd_by
from .layer_body import layer_body, project_u, project_vqk, split_qkv
from .schema import Schema, define


class _Input(NamedTuple):
    x: Tensor


class _Settings(NamedTuple):
    heads: int
    norm_groups: int
    dropout_ratio: float
    output_dropout_seed: Tensor | None
    recompute: bool


SCHEMA = Schema(
    [*fields_of(_Input), *fields_of(Weights), *fields_of(_Settings), *(each for each in FIELDS if each.about.in_layer)]
)
_TABLES = ("position_bias", "time_bias")


class LayerCall:
    """The op's arguments, by the part of the layer that takes them."""

    def __init__(self, args: Sequence[Any]) -> None:
        values = SCHEMA.decode(args)
        self.x: Tensor = values.pop("x")
        self.weights = Weights(*map(values.pop, Weights._fields))
        self.heads, self.recompute = values.pop("heads"), values.pop("recompute")
        self.gate = Gate(values.pop("norm_groups"), values.pop("dropout_ratio"), values.pop("output_dropout_seed"))
        self.attention = values

    def attention_of(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        return Call(q=q, k=k, v=v, **self.attention)


@functools.cache
def triton_rowwise() -> Any:
    """The row steps on the kernels, which are imported only once a call needs them."""
    return importlib.import_module("hstu_ops._kernels.rowwise.plan")


def _forward(*args: Any) -> tuple[Tensor, ...]:
    """The result, then what the backward needs: the attention's output, and u and vqk unless they are recomputed."""
    call = LayerCall(args)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return dispatch.forward(call.attention_of(q, k, v))

    with without_autocast():
        y, attended, u, vqk = layer_body(
            triton_rowwise(), call.x, call.weights, call.heads, call.gate, attend, keep=not call.recompute
        )
    return y.contiguous(), attended, *(attended.new_empty(0) if each is None else each for each in (u, vqk))


def _backward(
    dy: Tensor, attended: Tensor, u: Tensor, vqk: Tensor, table_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    """The gradients of x, the input norm, uvqk's weight and bias, the output norm and weight, and the two tables.

    Each buffer is made as late and freed as early as it can be: this is where a training step's memory peaks.
    """
    call, rowwise = LayerCall(args), triton_rowwise()
    x, weights = call.x, call.weights
    width, uvqk_width = u_width(weights), weights.uvqk_weight.shape[1]
    with without_autocast():
        normed = rowwise.normalize(x, weights)
        u = project_u(normed, weights) if call.recompute else u
        dy = dy.contiguous()
        doutput = dy.to(u.dtype)
        duvqk, gated = u.new_empty(u.shape[0], uvqk_width), torch.mm(doutput, weights.output_weight.T)
        dattended, doutput_norm = rowwise.gate_backward(gated, duvqk, u, attended, weights, call.gate)
        doutput_weight = torch.mm(gated.T, doutput)
        del u, gated, doutput

        vqk = project_vqk(normed, weights) if call.recompute else vqk
        dposition, dtime, _ = backward_into(
            duvqk,
            [2 * width, width + uvqk_width // 2, width],  # the first columns of dq, dk and dv
            dattended.view(dattended.shape[0], call.heads, width // call.heads),
            [*table_grads, False],
            call.attention_of(*split_qkv(vqk, weights, call.heads)),
        )
        del vqk, dattended

        dx, dinput_norm = rowwise.normalize_backward(torch.mm(duvqk, weights.uvqk_weight.T), dy, x, weights)
        return dx, dinput_norm, torch.mm(normed.T, duvqk), duvqk.sum(0), doutput_norm, doutput_weight, dposition, dtime


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = LayerCall(args)
    x, weights = call.x, call.weights
    rows, width, new = x.shape[0], u_width(weights), weights.uvqk_weight.new_empty
    if call.recompute:
        return x.new_empty(x.shape), new(rows, width), new(0), new(0)
    return x.new_empty(x.shape), new(rows, width), new(rows, width), new(rows, weights.uvqk_weight.shape[1] - width)


def _fake_backward(
    dy: Tensor, attended: Tensor, u: Tensor, vqk: Tensor, table_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    call = LayerCall(args)
    x, weights = call.x, call.weights
    tables = [
        call.attention[name] if wanted else attended.new_empty(0)
        for name, wanted in zip(_TABLES, table_grads, strict=True)
    ]
    input_norm, output_norm = (x.new_empty(2, width, dtype=torch.float32) for width in (x.shape[1], u_width(weights)))
    likes = x, input_norm, weights.uvqk_weight, weights.uvqk_bias, output_norm, weights.output_weight, *tables
    return tuple(like.new_empty(like.shape) for like in likes)


layer = define(f"layer({SCHEMA.text}) -> (Tensor, Tensor, Tensor, Tensor)", _forward, _fake_forward)
layer_backward = define(
    f"layer_backward(Tensor dy, Tensor attended, Tensor u, Tensor vqk, bool[2] table_grads, {SCHEMA.text})"
    f" -> ({', '.join(['Tensor'] * 8)})",
    _backward,
    _fake_backward,
)


def _differentiate(
    args: Sequence[Any], saved: Sequence[Tensor], dy: Tensor, wanted: Sequence[str]
) -> dict[str, Tensor]:
    results = layer_backward(dy, *saved, [name in wanted for name in _TABLES], *args)
    names = "x", "input_norm", "uvqk_weight", "uvqk_bias", "output_norm", "output_weight", *_TABLES
    grads = dict(zip(names, results, strict=True))
    grads["input_norm_weight"], grads["input_norm_bias"] = grads.pop("input_norm").unbind()
    grads["output_norm_weight"], grads["output_norm_bias"] = grads.pop("output_norm").unbind()
    return grads


make_differentiable(layer, SCHEMA, _forward, _differentiate, "HSTULayer")
pass_autograd_by(layer_backward)


def run(x: Tensor, weights: Weights, heads: int, gate: Gate, recompute: bool, attention: dict[str, Any]) -> Tensor:
    """Call the op. `attention` has fields of `Call`, and is used up."""
    attention.update(zip(Weights._fields, weights, strict=True))
    attention.update(x=x, heads=heads, recompute=recompute, norm_groups=gate.norm_groups)
    attention.update(dropout_ratio=gate.dropout_ratio, output_dropout_seed=gate.seed)
    return layer(*SCHEMA.encode(attention))[0]
