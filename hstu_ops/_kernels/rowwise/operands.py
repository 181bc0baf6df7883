"""What the row steps are handed, in PyTorch and in Triton alike."""

from typing import NamedTuple

from torch import Tensor

NORM_EPS = 1e-6


class Weights(NamedTuple):
    """A layer's parameters as the steps use them: the projections' in the dtype to compute in."""

    input_norm_weight: Tensor
    input_norm_bias: Tensor
    uvqk_weight: Tensor
    uvqk_bias: Tensor
    output_norm_weight: Tensor  # this and the next have one value a column, with group norm too
    output_norm_bias: Tensor
    output_weight: Tensor


class Gate(NamedTuple):
    """How the attention's output is normalised and dropped."""

    norm_groups: int
    dropout_ratio: float = 0.0
    seed: Tensor | None = None  # one int64 on the device, which fixes the kernels' draw


def u_width(weights: Weights) -> int:
    """The columns of u, and of v. As a property of `Weights`, torch 2.8 could not compile it."""
    return weights.output_norm_weight.shape[0]
