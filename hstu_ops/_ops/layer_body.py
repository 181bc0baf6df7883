"""What a layer computes. Training and serving, on the kernels or in PyTorch, all run `layer_body`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._kernels.rowwise.operands import Gate, Weights, u_width

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of q, k and v


class Activations(NamedTuple):
    y: Tensor
    attended: Tensor
    u: Tensor | None
    vqk: Tensor | None


def layer_body(
    rowwise: Any, x: Tensor, weights: Weights, heads: int, gate: Gate, attend: Attend, keep: bool = False
) -> Activations:
    """`rowwise` is a module of row steps. Unless u and vqk are to be kept, each is freed as early as it can be."""
    normed = rowwise.normalize(x, weights)
    u, vqk = project_u(normed, weights), project_vqk(normed, weights)
    del normed
    attended = attend(*split_qkv(vqk, weights, heads)).flatten(1)
    kept_vqk = vqk if keep else None
    del vqk
    gated = rowwise.apply_gate(u, attended, weights, gate)
    kept_u = u if keep else None
    del u
    return Activations(_add_output(x, gated, weights), attended, kept_u, kept_vqk)


def project_u(normed: Tensor, weights: Weights) -> Tensor:
    """u before its SiLU. The backward never needs it beside v, q and k, so its own buffer lowers peak memory."""
    width = u_width(weights)
    return torch.addmm(weights.uvqk_bias[:width], normed, weights.uvqk_weight[:, :width])


def project_vqk(normed: Tensor, weights: Weights) -> Tensor:
    """v, q and k side by side."""
    width = u_width(weights)
    return torch.addmm(weights.uvqk_bias[width:], normed, weights.uvqk_weight[:, width:])


def split_qkv(vqk: Tensor, weights: Weights, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v, as `[rows, heads, dim]`."""
    qk_width = (vqk.shape[1] - u_width(weights)) // 2
    v, q, k = vqk.split_with_sizes([u_width(weights), qk_width, qk_width], 1)
    return torch.unflatten(q, 1, (heads, -1)), torch.unflatten(k, 1, (heads, -1)), torch.unflatten(v, 1, (heads, -1))


def _add_output(x: Tensor, gated: Tensor, weights: Weights) -> Tensor:
    """It keeps x's dtype, so that autocast does not round the residual stream."""
    if x.dtype == gated.dtype:
        return torch.addmm(x, gated, weights.output_weight)
    return (x + gated @ weights.output_weight).to(x.dtype)
