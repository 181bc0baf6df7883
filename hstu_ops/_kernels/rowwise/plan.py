"""Plans and launches the row kernels. Importing this loads Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._kernels import registry
from hstu_ops._kernels.runtime.launcher import CompileOptions
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.signature import planner

from . import kernels
from .operands import Form, Weights, gated_parts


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
        self,
        name: str,
        device: torch.device,
        columns: int,
        eps: float,
        groups: int = 1,
        ratio: float = 0.0,
        silu_on: str = "u",
        gating: str = "concat",
        du_stride: int = 0,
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
        bound = {"threshold": threshold, "scale": draws / (draws - threshold), "du_stride": du_stride, "EPS": eps}
        bound |= {"SILU": silu_on != "none", "PARTS": gated_parts(gating), "NORMED_MIDDLE": gating == "concat_normed"}
        bound |= {"COLUMNS": columns, "WIDTH": width, "BLOCK_M": self._block_m, "BLOCK_D": block_d}
        warps = min(self._block_m * block_d // (32 * tiling.elements_per_thread), 16)
        self._launch = getattr(kernels, name).bind(device, CompileOptions(warps, 3), bound, grid_y=groups)

    def __call__(self, rows: int, given: dict[str, Any]) -> Any:
        """A backward kernel returns the fp32 gradients of the norm's weight and bias, stacked, if it has them."""
        programs, sums = -(-rows // self._block_m), None
        if self._most_programs:
            programs = min(programs, self._most_programs)
            if (weight := given["weight"]) is not None:
                sums = weight.new_empty((programs, 2, self._columns), dtype=torch.float32)
            given["sums"] = sums
        given["rows"] = rows
        self._launch(programs, given)
        return sums if sums is None else sums.sum(0)


@planner
def _plan_step(kinds: tuple[Any, ...], *settings: Any) -> _Step:
    return _Step(*settings)


def _run(name: str, like: Tensor, given: dict[str, Any], *settings: Any) -> Any:
    rows, columns = like.shape
    kinds = tuple([x if x is None else (x.dtype, x.device) for x in given.values()])
    return _plan_step(kinds, name, like.device, columns, *settings)(rows, given)


def normalize(x: Tensor, weights: Weights, form: Form) -> Tensor:
    """The input of the projection."""
    x, weight, bias = x.contiguous(), weights.input_norm_weight, weights.input_norm_bias
    if weight is not None and bias is not None:
        weight, bias = weight.contiguous(), bias.contiguous()
    normed = x.new_empty(x.shape, dtype=weights.uvqk_weight.dtype)
    _run("hstu_norm_forward", x, {"x": x, "weight": weight, "bias": bias, "normed": normed}, form.norm_eps)
    return normed


def normalize_backward(
    dnormed: Tensor, dresidual: Tensor | None, x: Tensor, weights: Weights, form: Form
) -> tuple[Tensor, Tensor | None]:
    """Return dx with `dresidual` added, and the gradients of the norm's parameters. Gradients come contiguous."""
    x, weight = x.contiguous(), weights.input_norm_weight
    dx = x.new_empty(x.shape)
    given = {"dnormed": dnormed, "dresidual": dresidual, "x": x, "dx": dx}
    given["weight"] = weight if weight is None else weight.contiguous()
    return dx, _run("hstu_norm_backward", x, given, form.norm_eps)


def _run_gate(
    name: str, u: Tensor, attended: Tensor, weights: Weights, form: Form, given: dict[str, Any], du_stride: int = 0
) -> Any:
    weight, bias = weights.output_norm_weight, weights.output_norm_bias
    if weight is not None and bias is not None:
        weight, bias = weight.contiguous(), bias.contiguous()
    given.update(u=u.contiguous(), attended=attended.contiguous(), weight=weight, bias=bias)
    given["seed"] = form.output_dropout_seed
    settings = form.norm_eps, form.norm_groups, form.dropout_ratio, form.silu_on, form.gating, du_stride
    return _run(name, u, given, *settings)


def apply_gate(u: Tensor, attended: Tensor, weights: Weights, form: Form) -> Tensor:
    """The input of the output projection, from u before its SiLU. `attended` may have a dimension for the heads."""
    gated = u.new_empty((u.shape[0], weights.output_weight.shape[0]))
    _run_gate("hstu_gate_forward", u, attended, weights, form, {"gated": gated})
    return gated


def gate_backward(
    dgated: Tensor, du: Tensor, u: Tensor, attended: Tensor, weights: Weights, form: Form
) -> tuple[Tensor, Tensor | None]:
    """Fill the first columns of `du`, whose last stride is 1, and overwrite `dgated` with `apply_gate`'s result.

    Return the gradient of `attended`, as `[rows, heads, dim]`, and those of the norm's parameters.
    """
    rows, columns = u.shape
    dattended = u.new_empty((rows, form.heads, columns // form.heads))
    given = {"dgated": dgated, "du": du, "dattended": dattended}
    return dattended, _run_gate("hstu_gate_backward", u, attended, weights, form, given, du.stride(0))
