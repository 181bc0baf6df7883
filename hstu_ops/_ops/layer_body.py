"""What a layer computes. Training and serving, on the kernels or in PyTorch, all run `layer_body`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hstu_ops._kernels.rowwise.operands import Form, Weights, u_width

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of q, k and v
Linear = tuple[Tensor, Tensor | None]  # a matrix, `[inputs, outputs]`, and a bias


class Activations(NamedTuple):
    y: Tensor
    attended: Tensor  # [rows, heads, dim]
    u: Tensor | None  # this and the next before any SiLU
    vqk: Tensor | None


def layer_body(
    rowwise: Any, x: Tensor, weights: Weights, form: Form, attend: Attend, keep: bool = False
) -> Activations:
    """`rowwise` is a module of row steps. Unless u and vqk are to be kept, each is freed as early as it can be."""
    width = u_width(weights, form)
    to_u, to_vqk = split_projection(weights, width)
    normed = rowwise.normalize(x, weights, form)
    u, vqk = project(normed, to_u), project(normed, to_vqk)
    del normed
    kept_vqk = vqk if keep else None
    if form.silu_on == "uvqk":
        vqk = functional.silu(vqk, inplace=not (keep or vqk.requires_grad))
    attended = attend(*split_qkv(vqk, width, form.heads))
    del vqk
    gated = rowwise.apply_gate(u, attended, weights, form)
    kept_u = u if keep else None
    del u
    return Activations(_add_output(x, gated, weights, form), attended, kept_u, kept_vqk)


def split_projection(weights: Weights, width: int) -> tuple[Linear, Linear]:
    """What gives u, and what gives v, q and k. The backward never needs both, so two buffers lower peak memory."""
    matrix, bias = weights.uvqk_weight, weights.uvqk_bias
    sizes = width, matrix.shape[1] - width
    to_u, to_vqk = matrix.split_with_sizes(sizes, 1)
    u_bias, vqk_bias = (None, None) if bias is None else bias.split_with_sizes(sizes)
    return (to_u, u_bias), (to_vqk, vqk_bias)


def project(rows: Tensor, linear: Linear) -> Tensor:
    matrix, bias = linear
    return torch.mm(rows, matrix) if bias is None else torch.addmm(bias, rows, matrix)


def split_qkv(vqk: Tensor, width: int, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v, as `[rows, heads, dim]`. `width` is v's."""
    rows, columns = vqk.shape
    if columns == 3 * width:  # in fewer steps
        v, q, k = vqk.view(rows, 3, heads, width // heads).unbind(1)
        return q, k, v
    qk_width = (columns - width) // 2
    v, q, k = vqk.split_with_sizes((width, qk_width, qk_width), 1)
    return torch.unflatten(q, 1, (heads, -1)), torch.unflatten(k, 1, (heads, -1)), torch.unflatten(v, 1, (heads, -1))


def _add_output(x: Tensor, gated: Tensor, weights: Weights, form: Form) -> Tensor:
    """It keeps x's dtype, so that autocast does not round the residual stream."""
    if form.residual and weights.output_bias is None and x.dtype == gated.dtype:
        return torch.addmm(x, gated, weights.output_weight)
    y = project(gated, (weights.output_weight, weights.output_bias))
    if form.residual:
        y = x + y
    return y if y.dtype == x.dtype else y.to(x.dtype)
