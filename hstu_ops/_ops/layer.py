"""A whole layer on the kernels, as one op with its own backward.

Both passes are opaque to torch.compile, which would otherwise merge the recomputed projection with the first and
keep it. So a compiled layer runs the same kernels, and holds the same memory, as an eager one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _ops
from hstu_ops._kernels.rowwise.operands import Gate, Weights, u_width

from .layer_body import layer_body, project_u, project_vqk, split_qkv


class Options(NamedTuple):
    heads: int
    norm_groups: int
    dropout_ratio: float
    output_dropout_seed: Tensor | None
    recompute: bool


# The attention's arguments follow the layer's own, less q, k and v, which the op makes.
_QKV = slice(_ops.Arguments._fields.index("q"), _ops.Arguments._fields.index("v") + 1)
_ATTENTION_NAMES = _ops.Arguments._fields[: _QKV.start] + _ops.Arguments._fields[_QKV.stop :]
_NAMES = ("x", *Weights._fields, *Options._fields, *_ATTENTION_NAMES)
_TABLES = ("position_bias", "time_bias")
_SCHEMA = (
    f"Tensor x, {', '.join(f'Tensor {name}' for name in Weights._fields)}, "
    "SymInt heads, SymInt norm_groups, float dropout_ratio, Tensor? output_dropout_seed, bool recompute, "
    + _ops.SCHEMA.replace("Tensor q, Tensor k, Tensor v, ", "")
)


def run_layer(x: Tensor, weights: Weights, options: Options, attention: Sequence[Any]) -> Tensor:
    """Run the op. `attention` comes from `op_arguments`, and its q, k and v are ignored."""
    rest = *attention[: _QKV.start], *attention[_QKV.stop :]
    _ops.refuse_tangents((x, *weights, *rest))
    return torch.ops.hstu_ops.layer.default(x, *weights, *options, *rest)[0]


def _parse(args: Sequence[Any]) -> tuple[Tensor, Weights, Options, Sequence[Any]]:
    options_start = 1 + len(Weights._fields)
    attention_start = options_start + len(Options._fields)
    weights = Weights(*(weight.contiguous() for weight in args[1:options_start]))
    return args[0], weights, Options(*args[options_start:attention_start]), args[attention_start:]


def _with_qkv(attention: Sequence[Any], vqk: Tensor, weights: Weights, heads: int) -> tuple[Any, ...]:
    return *attention[: _QKV.start], *split_qkv(vqk, weights, heads), *attention[_QKV.start :]


def _forward(*args: Any) -> tuple[Tensor, ...]:
    """The result, then what the backward needs: the attention's output, and u and vqk unless they are recomputed."""
    from hstu_ops._kernels.rowwise import launch as rowwise

    x, weights, options, attention = _parse(args)
    gate = Gate(options.norm_groups, options.dropout_ratio, options.output_dropout_seed)

    def attend(*qkv: Tensor) -> Tensor:
        return torch.ops.hstu_ops.mha.default(*attention[: _QKV.start], *qkv, *attention[_QKV.start :])

    with torch._C._DisableAutocast():
        y, attended, u, vqk = layer_body(rowwise, x, weights, options.heads, gate, attend, not options.recompute)
    return y.contiguous(), attended, *(attended.new_empty(0) if each is None else each for each in (u, vqk))


def _backward(
    dy: Tensor, attended: Tensor, u: Tensor, vqk: Tensor, table_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    """The gradients of x, the input norm, uvqk's weight and bias, the output norm and weight, and the two tables.

    Each buffer is made as late and freed as early as it can be: this is where a training step's memory peaks.
    """
    from hstu_ops._kernels.rowwise import launch as rowwise

    x, weights, options, attention = _parse(args)
    gate = Gate(options.norm_groups, options.dropout_ratio, options.output_dropout_seed)
    width, uvqk_width = u_width(weights), weights.uvqk_weight.shape[1]
    with torch._C._DisableAutocast():
        normed = rowwise.normalize(x, weights)
        u = project_u(normed, weights) if options.recompute else u
        dy = dy.contiguous()
        doutput = dy.to(u.dtype)
        duvqk, gated = u.new_empty(u.shape[0], uvqk_width), doutput @ weights.output_weight.T
        dattended, doutput_norm = rowwise.gate_backward(gated, duvqk[:, :width], u, attended, weights, gate)
        doutput_weight = gated.T @ doutput
        del u, gated, doutput

        vqk = project_vqk(normed, weights) if options.recompute else vqk
        dposition, dtime, _ = torch.ops.hstu_ops.mha_backward_into.default(
            duvqk,
            [2 * width, width + uvqk_width // 2, width],  # the first columns of dq, dk and dv
            dattended.unflatten(1, (options.heads, -1)),
            [*table_grads, False],
            *_with_qkv(attention, vqk, weights, options.heads),
        )
        del vqk, dattended

        dx, dinput_norm = rowwise.normalize_backward(duvqk @ weights.uvqk_weight.T, dy, x, weights)
        return dx, dinput_norm, normed.T @ duvqk, duvqk.sum(0), doutput_norm, doutput_weight, dposition, dtime


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, weights, options, _ = _parse(args)
    rows, width, new = x.shape[0], u_width(weights), weights.uvqk_weight.new_empty
    if options.recompute:
        return x.new_empty(x.shape), new(rows, width), new(0), new(0)
    return x.new_empty(x.shape), new(rows, width), new(rows, width), new(rows, weights.uvqk_weight.shape[1] - width)


def _fake_backward(
    dy: Tensor, attended: Tensor, u: Tensor, vqk: Tensor, table_grads: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    x, weights, _, _ = _parse(args)
    tables = [
        args[_NAMES.index(name)] if wanted else attended.new_empty(0)
        for name, wanted in zip(_TABLES, table_grads, strict=True)
    ]
    input_norm, output_norm = (x.new_empty(2, width, dtype=torch.float32) for width in (x.shape[1], u_width(weights)))
    likes = x, input_norm, weights.uvqk_weight, weights.uvqk_bias, output_norm, weights.output_weight, *tables
    return tuple(like.new_empty(like.shape) for like in likes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    values = *output[1:], *inputs
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
    ctx.others = [None if isinstance(value, Tensor) else value for value in values]


def _differentiate(ctx: Any, dy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("an HSTU layer does not support create_graph=True: its gradients cannot be differentiated")
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    attended, u, vqk, *args = (other if tensor is None else tensor for tensor, other in pairs)
    # The dispatcher drops trailing defaults, so there may be fewer inputs than names.
    wanted = [name if needed else None for name, needed in zip(_NAMES, ctx.needs_input_grad, strict=False)]
    dx, dinput_norm, duvqk_weight, duvqk_bias, doutput_norm, *rest = torch.ops.hstu_ops.layer_backward.default(
        dy, attended, u, vqk, [name in wanted for name in _TABLES], *args
    )
    grads = dx, *dinput_norm.unbind(), duvqk_weight, duvqk_bias, *doutput_norm.unbind(), *rest
    by_name = dict(zip(("x", *Weights._fields, *_TABLES), grads, strict=True))
    return tuple(None if name is None else by_name[name] for name in wanted)


_library = torch.library.Library("hstu_ops", "FRAGMENT")
for _name, _inputs, _results, _implementation, _fake in (
    ("layer", "", 4, _forward, _fake_forward),
    (
        "layer_backward",
        "Tensor dy, Tensor attended, Tensor u, Tensor vqk, bool[2] table_grads, ",
        8,
        _backward,
        _fake_backward,
    ),
):
    _library.define(
        f"{_name}({_inputs}{_SCHEMA}) -> ({', '.join(['Tensor'] * _results)})", tags=(torch.Tag.pt2_compliant_tag,)
    )
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hstu_ops::{_name}", _fake, lib=_library)
torch.library.register_autograd("hstu_ops::layer", _differentiate, setup_context=_save, lib=_library)
_library.impl("layer_backward", torch.library.fallthrough_kernel, "Autograd")
