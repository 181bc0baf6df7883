"""Launch the row kernels, on contiguous weights. Importing this loads Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._kernels.runtime.target import target_of

from . import kernels
from .operands import Gate, Weights


class Tiling(NamedTuple):
    """How a kernel covers its rows."""

    elements: int  # in a tile, unless one row has more
    elements_per_thread: int
    programs_per_processor: int = 0  # a kernel that sums over rows loops over tiles; 0 is a program for each


# 24 programs make whole waves whether a processor holds 1, 2, 3, 4 or 6 at once.
TILINGS = {
    "norm_forward": Tiling(2048, 16),
    "norm_backward": Tiling(1024, 16, 24),
    "gate_forward": Tiling(1024, 16),
    "gate_backward": Tiling(512, 16, 24),
}


def _dropout_arguments(gate: Gate) -> tuple[Tensor | None, int, float]:
    """The seed, the draw below which an element is dropped, and the scale that keeps the mean."""
    draws = 1 << kernels.DRAW_BITS
    threshold = min(round(gate.dropout_ratio * draws), draws - 1)
    return gate.seed, threshold, draws / (draws - threshold)


class _Plan(NamedTuple):
    name: str
    grid: tuple[int, int]
    options: dict[str, int]

    def partial_sums(self, like: Tensor) -> Tensor:
        return like.new_empty((self.grid[0], 2, like.shape[1]), dtype=torch.float32)

    def launch(self, first: Tensor, *arguments: Any, **constants: int) -> None:
        if first.shape[0]:
            with torch.cuda.device_of(first):
                getattr(kernels, self.name)[self.grid](first, *arguments, first.shape[0], **constants, **self.options)


def _plan(name: str, values: Tensor, groups: int = 1) -> _Plan:
    if (target := target_of(values.device)) is None:
        raise ValueError(f"the layer's kernels need a GPU (or TRITON_INTERPRET=1), but x is on {values.device}")
    tiling, width = TILINGS[name], values.shape[1] // groups
    block = max(1 << (width - 1).bit_length(), kernels.DRAWS_PER_CALL)
    tile_rows = max(tiling.elements // block, 1)
    warps = min(tile_rows * block // (32 * tiling.elements_per_thread), 16)
    tiles = -(-values.shape[0] // tile_rows)
    options = {"WIDTH": width, "ROWS": tile_rows, "BLOCK": block, "num_warps": warps, "enable_fp_fusion": True}
    return _Plan(name, (min(tiles, tiling.programs_per_processor * target.processors or tiles), groups), options)


def normalize(x: Tensor, weights: Weights) -> Tensor:
    """The input of the projection."""
    normed = x.new_empty(x.shape, dtype=weights.uvqk_weight.dtype)
    _plan("norm_forward", x).launch(x.contiguous(), weights.input_norm_weight, weights.input_norm_bias, normed)
    return normed


def normalize_backward(dnormed: Tensor, dresidual: Tensor, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """Return dx with `dresidual` added, and the fp32 gradients of the norm's weight and bias, stacked."""
    plan = _plan("norm_backward", x)
    dx, sums = x.new_empty(x.shape), plan.partial_sums(x)
    plan.launch(dnormed.contiguous(), dresidual.contiguous(), x.contiguous(), weights.input_norm_weight, dx, sums)
    return dx, sums.sum(0)


def apply_gate(u: Tensor, attended: Tensor, weights: Weights, gate: Gate) -> Tensor:
    """The input of the output projection."""
    rows, columns = u.shape
    gated = u.new_empty(rows, 3 * columns)
    inputs = u.contiguous(), attended.contiguous(), weights.output_norm_weight, weights.output_norm_bias
    _plan("gate_forward", u, gate.norm_groups).launch(*inputs, gated, *_dropout_arguments(gate), COLUMNS=columns)
    return gated


def gate_backward(
    dgated: Tensor, du: Tensor, u: Tensor, attended: Tensor, weights: Weights, gate: Gate
) -> tuple[Tensor, Tensor]:
    """Fill `du`, whose last stride is 1, and overwrite the contiguous `dgated` with `gate`'s result.

    Return the gradient of `attended`, and the fp32 gradients of the norm's weight and bias, stacked.
    """
    plan = _plan("gate_backward", u, gate.norm_groups)
    dattended, sums = u.new_empty(u.shape), plan.partial_sums(u)
    inputs = u.contiguous(), attended.contiguous(), weights.output_norm_weight, weights.output_norm_bias
    plan.launch(dgated, *inputs, du, dattended, sums, du.stride(0), *_dropout_arguments(gate), COLUMNS=u.shape[1])
    return dattended, sums.sum(0)
