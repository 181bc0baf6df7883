"""Plans and launches the row kernels. Importing this loads Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._kernels import registry
from hstu_ops._kernels.runtime.launcher import CompileOptions
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.signature import planner

from . import kernels
from .operands import Gate, Weights


class Tiling(NamedTuple):
    """How a kernel covers its rows."""

    elements: int  # in a tile, unless one row has more
    elements_per_thread: int
    programs_per_sm: int = 0  # a kernel that sums over rows loops over tiles; 0 is a program for each


# 24 programs make whole waves whether an SM holds 1, 2, 3, 4 or 6 at once.
TILINGS = {
    "hstu_norm_forward": Tiling(2048, 16),
    "hstu_norm_backward": Tiling(1024, 16, 24),
    "hstu_gate_forward": Tiling(1024, 16),
    "hstu_gate_backward": Tiling(512, 16, 24),
}


class _Step:
    """One kernel, for rows of one width and tensors of these dtypes."""

    def __init__(
        self, name: str, device: torch.device, columns: int, groups: int, ratio: float, du_stride: int
    ) -> None:
        if (reason := registry.device_refusal(device)) is not None:
            raise ValueError(f"the layer's kernels cannot run: {reason}")
        tiling, width = TILINGS[name], columns // groups
        block_d = max(1 << (width - 1).bit_length(), kernels.DRAWS_PER_CALL)
        self._block_m = max(tiling.elements // block_d, 1)
        self._columns, self._most_programs = columns, tiling.programs_per_sm * target_of(device).sms
        # An element is dropped if its draw is below the threshold, and the scale keeps the mean.
        draws = 1 << kernels.DRAW_BITS
        threshold = min(round(ratio * draws), draws - 1)
        bound = {"threshold": threshold, "scale": draws / (draws - threshold), "du_stride": du_stride}
        bound |= {"COLUMNS": columns, "WIDTH": width, "BLOCK_M": self._block_m, "BLOCK_D": block_d}
        warps = min(self._block_m * block_d // (32 * tiling.elements_per_thread), 16)
        self._launch = getattr(kernels, name).bind(device, CompileOptions(warps, 3), bound, grid_y=groups)

    def __call__(self, rows: int, given: dict[str, Any]) -> Any:
        """A backward kernel returns the fp32 gradients of the norm's weight and bias, stacked."""
        programs, sums = -(-rows // self._block_m), None
        if self._most_programs:
            programs = min(programs, self._most_programs)
            sums = given["sums"] = given["weight"].new_empty((programs, 2, self._columns), dtype=torch.float32)
        if rows:
            given["rows"] = rows
            self._launch(programs, given)
        return sums if sums is None else sums.sum(0)


@planner
def _plan_step(dtypes: tuple[Any, ...], *settings: Any) -> _Step:
    return _Step(*settings)


def _run(
    name: str, like: Tensor, given: dict[str, Any], groups: int = 1, ratio: float = 0.0, du_stride: int = 0
) -> Any:
    rows, columns = like.shape
    dtypes = tuple([x if x is None else (x.dtype, x.device) for x in given.values()])
    return _plan_step(dtypes, name, like.device, columns, groups, ratio, du_stride)(rows, given)


def normalize(x: Tensor, weights: Weights) -> Tensor:
    """The input of the projection."""
    normed = x.new_empty(x.shape, dtype=weights.uvqk_weight.dtype)
    weight, bias = weights.input_norm_weight.contiguous(), weights.input_norm_bias.contiguous()
    _run("hstu_norm_forward", x, {"x": x.contiguous(), "weight": weight, "bias": bias, "normed": normed})
    return normed


def normalize_backward(dnormed: Tensor, dresidual: Tensor, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """Return dx with `dresidual` added, and the fp32 gradients of the norm's weight and bias, stacked."""
    dx = x.new_empty(x.shape)
    given = {"dnormed": dnormed.contiguous(), "dresidual": dresidual.contiguous(), "x": x.contiguous(), "dx": dx}
    given["weight"] = weights.input_norm_weight.contiguous()
    return dx, _run("hstu_norm_backward", x, given)


def _gate_inputs(u: Tensor, attended: Tensor, weights: Weights, gate: Gate) -> dict[str, Any]:
    weight, bias = weights.output_norm_weight.contiguous(), weights.output_norm_bias.contiguous()
    return {"u": u.contiguous(), "attended": attended.contiguous(), "weight": weight, "bias": bias, "seed": gate.seed}


def apply_gate(u: Tensor, attended: Tensor, weights: Weights, gate: Gate) -> Tensor:
    """The input of the output projection."""
    given = _gate_inputs(u, attended, weights, gate)
    gated = given["gated"] = u.new_empty(u.shape[0], 3 * u.shape[1])
    _run("hstu_gate_forward", u, given, gate.norm_groups, gate.dropout_ratio)
    return gated


def gate_backward(
    dgated: Tensor, du: Tensor, u: Tensor, attended: Tensor, weights: Weights, gate: Gate
) -> tuple[Tensor, Tensor]:
    """Fill the first columns of `du`, whose last stride is 1, and overwrite `dgated` with `apply_gate`'s result.

    Return the gradient of `attended`, and the fp32 gradients of the norm's weight and bias, stacked.
    """
    dattended = u.new_empty(u.shape)
    given = _gate_inputs(u, attended, weights, gate) | {"dgated": dgated, "du": du, "dattended": dattended}
    return dattended, _run("hstu_gate_backward", u, given, gate.norm_groups, gate.dropout_ratio, du.stride(0))
