"""The row steps in differentiable PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from .operands import NORM_EPS, Gate, Weights, u_width


def normalize(x: Tensor, weights: Weights) -> Tensor:
    """The input of the projection."""
    weight, bias, dtype = weights.input_norm_weight, weights.input_norm_bias, weights.uvqk_weight.dtype
    return functional.layer_norm(_widen(x), weight.shape, weight.to(_wide(x)), bias.to(_wide(x)), NORM_EPS).to(dtype)


def apply_gate(u: Tensor, attended: Tensor, weights: Weights, gate: Gate) -> Tensor:
    """`dropout(concat(silu(u), attended, silu(u) * norm(attended)))`."""
    opened, values, groups = functional.silu(_widen(u)), _widen(attended), gate.norm_groups
    standard = functional.layer_norm(values.unflatten(1, (groups, -1)), [u_width(weights) // groups], eps=NORM_EPS)
    normed = standard.flatten(1) * weights.output_norm_weight + weights.output_norm_bias
    return functional.dropout(torch.cat([opened, values, opened * normed], 1), gate.dropout_ratio).to(u.dtype)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide(tensor))
