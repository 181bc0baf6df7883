"""The steps of a layer on either side of its attention. Each treats every row alone, so they serve any set of rows.

`normalize` and `gate` are the PyTorch forms of their namesakes in `_row_launch.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hstu_ops.modules._config import NORM_EPS


class Weights(NamedTuple):
    """A layer's parameters as the steps use them: contiguous, and the projections' in the dtype to compute in."""

    input_norm_weight: Tensor
    input_norm_bias: Tensor
    uvqk_weight: Tensor
    uvqk_bias: Tensor
    output_norm_weight: Tensor  # this and the next have one value a column, with group norm too
    output_norm_bias: Tensor
    output_weight: Tensor


def u_width(weights: Weights) -> int:
    """The columns of u, and of v. As a property of `Weights`, torch 2.8 could not compile it."""
    return weights.output_norm_weight.shape[0]


def normalize(x: Tensor, weights: Weights) -> Tensor:
    """The input of the projection."""
    weight, bias, dtype = weights.input_norm_weight, weights.input_norm_bias, weights.uvqk_weight.dtype
    return functional.layer_norm(_widen(x), weight.shape, weight.to(_wide(x)), bias.to(_wide(x)), NORM_EPS).to(dtype)


def project_u(normed: Tensor, weights: Weights) -> Tensor:
    """u before its SiLU. It is never needed at the same time as v, q and k, so its own buffer lowers peak memory."""
    return torch.addmm(weights.uvqk_bias[: u_width(weights)], normed, weights.uvqk_weight[:, : u_width(weights)])


def project_vqk(normed: Tensor, weights: Weights) -> Tensor:
    """v, q and k side by side."""
    return torch.addmm(weights.uvqk_bias[u_width(weights) :], normed, weights.uvqk_weight[:, u_width(weights) :])


def split_qkv(vqk: Tensor, weights: Weights, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v, as `[rows, heads, dim]`."""
    qk_width = (vqk.shape[1] - u_width(weights)) // 2
    v, q, k = (part.unflatten(1, (heads, -1)) for part in vqk.split([u_width(weights), qk_width, qk_width], 1))
    return q, k, v


def gate(u: Tensor, attended: Tensor, weights: Weights, groups: int, dropout_ratio: float) -> Tensor:
    """`dropout(concat(silu(u), attended, silu(u) * norm(attended)))`."""
    opened, values = functional.silu(_widen(u)), _widen(attended)
    standard = functional.layer_norm(values.unflatten(1, (groups, -1)), [u_width(weights) // groups], eps=NORM_EPS)
    normed = standard.flatten(1) * weights.output_norm_weight + weights.output_norm_bias
    return functional.dropout(torch.cat([opened, values, opened * normed], 1), dropout_ratio).to(u.dtype)


def add_output(x: Tensor, gated: Tensor, weights: Weights) -> Tensor:
    """The layer's result. It keeps x's dtype, so that autocast does not round the residual stream."""
    if x.dtype == gated.dtype:
        return torch.addmm(x, gated, weights.output_weight)
    return (x + gated @ weights.output_weight).to(x.dtype)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide(tensor))
