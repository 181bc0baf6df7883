"""Plans and launches the row kernels. Importing this loads Triton."""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import E4M3
from hstu_ops._kernels import registry
from hstu_ops._kernels.runtime.launcher import CompileOptions
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.signature import planner

from . import dropout, fp8, kernels
from .operands import Form, Weights, gated_parts, rounds_output
from .padding import Padding, padded_size
from .repack import repack
from .repack import resize as resize
from .rounding import round_matrix as round_matrix
from .rounding import round_rows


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


class _Settings(NamedTuple):
    """What a step is planned for, besides its tensors' dtypes and devices."""

    columns: int
    form: Form  # without its seed
    normed_width: int = 0
    grad_stride: int = 0


class _Step:
    """One kernel, for rows of one width and tensors of these dtypes."""

    def __init__(self, name: str, device: torch.device, settings: _Settings) -> None:
        if (reason := registry.device_refusal(device)) is not None:
            raise ValueError(f"the layer's kernels cannot run: {reason}")
        columns, form = settings.columns, settings.form
        tiling, width, head = TILINGS[name], columns // form.norm_groups, columns // form.heads
        block_d = max(1 << (width - 1).bit_length(), dropout.DRAWS_PER_CALL.value)
        self._block_m = max(tiling.elements // block_d, 1)
        self._columns, self._most_programs = columns, tiling.programs_per_sm * target_of(device).sms
        bound = dropout.arguments_for(form.dropout_ratio) | {"grad_stride": settings.grad_stride, "EPS": form.norm_eps}
        bound |= {"SILU": form.silu_on != "none", "PARTS": gated_parts(form.gating)}
        bound |= {"NORMED_MIDDLE": form.gating == "concat_normed", "NORMED_WIDTH": settings.normed_width}
        bound |= {"FAST_TANH": rounds_output(form) and target_of(device).vendor == "cuda"}
        bound |= {"HEAD": form.unpadded_dim or head, "PADDED_HEAD": head}
        bound |= {"COLUMNS": columns, "WIDTH": width, "BLOCK_M": self._block_m, "BLOCK_D": block_d}
        warps = min(self._block_m * block_d // (32 * tiling.elements_per_thread), 16)
        self._launch = getattr(kernels, name).bind(device, CompileOptions(warps, 3), bound, grid_y=form.norm_groups)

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
def _plan_step(kinds: tuple[Any, ...], name: str, device: torch.device, settings: _Settings) -> _Step:
    return _Step(name, device, settings)


def _run(name: str, like: Tensor, given: dict[str, Any], affine: tuple[Any, Any], form: Form, *widths: int) -> Any:
    rows, columns = like.shape
    given["weight"], given["bias"] = (each if each is None else each.contiguous() for each in affine)
    kinds = tuple([x if x is None else (x.dtype, x.device) for x in given.values()])
    return _plan_step(kinds, name, like.device, _Settings(columns, form, *widths))(rows, given)


def _run_norm(name: str, x: Tensor, weights: Weights, form: Form, given: dict[str, Any], grad_stride: int = 0) -> Any:
    given["x"], normed = x.contiguous(), given["normed"]
    affine = weights.input_norm_weight, weights.input_norm_bias
    whole_rows = Form(1, 1, 0.0, None, norm_eps=form.norm_eps)
    normed_width = weights.uvqk_weight.shape[0] if normed is None else normed.shape[1]
    return _run(name, x, given, affine, whole_rows, normed_width, grad_stride)


def _new_normed(x: Tensor, weights: Weights, with_ones: bool) -> Tensor:
    columns = weights.uvqk_weight.shape[0]
    if with_ones and columns == x.shape[1]:
        columns += kernels.ONES.value
    return x.new_empty((x.shape[0], columns), dtype=weights.uvqk_weight.dtype)


def normalize(x: Tensor, weights: Weights, form: Form, with_ones: bool = False) -> Any:
    """The input of the projection. Unless it is rounded, `with_ones` gives it a column of ones after x's."""
    normed, rounded, given = None, None, dict[str, Any](rounded=None, shared_scale=None)
    if form.fp8_projections:
        rounded = fp8.new_rounded(x, x.shape[0], weights.uvqk_weight.shape[0], has_row_scales=False)
        given["rounded"], given["shared_scale"] = rounded
    else:
        normed = _new_normed(x, weights, with_ones)
    _run_norm("hstu_norm_forward", x, weights, form, given | {"normed": normed})
    return rounded or normed


def normalize_backward(
    dnormed: Tensor, dresidual: Tensor | None, x: Tensor, weights: Weights, form: Form, normed: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return dx with `dresidual` added, the gradients of the norm's parameters, and `normed`.

    Without one, it makes that too, with ones if the projection has a bias. Gradients come contiguous.
    """
    given: dict[str, Any] = {"dnormed": dnormed, "dresidual": dresidual, "dx": x.new_empty(x.shape), "normed": None}
    if normed is None:
        normed = given["normed"] = _new_normed(x, weights, weights.uvqk_bias is not None)
    return given["dx"], _run_norm("hstu_norm_backward", x, weights, form, given, dnormed.shape[1]), normed


def _run_gate(
    name: str, u: Tensor, attended: Tensor, weights: Weights, form: Form, given: dict[str, Any], grad_stride: int = 0
) -> Any:
    given.update(u=u.contiguous(), attended=attended.contiguous(), seed=form.output_dropout_seed)
    affine = weights.output_norm_weight, weights.output_norm_bias
    return _run(name, u, given, affine, form._replace(output_dropout_seed=None), 0, grad_stride)


def apply_gate(u: Tensor, attended: Tensor, weights: Weights, form: Form) -> Any:
    """The input of the output projection, from u before its SiLU. `attended` may have a dimension for the heads."""
    shape = u.shape[0], weights.output_weight.shape[0]
    rounded = fp8.new_rounded(u, *shape, has_row_scales=True) if rounds_output(form) else None
    gated, row_scales = rounded or (u.new_empty(shape), None)
    _run_gate("hstu_gate_forward", u, attended, weights, form, {"gated": gated, "row_scales": row_scales})
    return rounded or gated


def _through_output(doutput: Tensor, matrix: Tensor, form: Form) -> dict[str, Any]:
    """The gradient of the gated rows, as the kernel takes it."""
    if not rounds_output(form):
        return {"dgated": torch.mm(doutput, matrix.t()), "rounded": None, "row_scales": None, "shared_scale": None}
    rows, columns = round_rows(doutput, by_length=True), round_matrix(matrix.t(), by_length=True)
    dgated = doutput.new_empty((doutput.shape[0], matrix.shape[0]))
    rounded = dgated.view(E4M3)[:, : fp8.aligned(matrix.shape[0])]
    fp8.project_gradient(rows, columns, rounded)
    return {"dgated": dgated, "rounded": rounded, "row_scales": rows.scales, "shared_scale": columns.scale}


def gate_backward(
    doutput: Tensor, du: Tensor, dattended: Tensor, u: Tensor, attended: Tensor, weights: Weights, form: Form
) -> tuple[Tensor, Tensor | None]:
    """Fill the first columns of `du`, whose last stride is 1, and `dattended`, which may be u itself.

    `doutput` is the gradient of the output projection's result. Return that projection's input, which is not rounded,
    and the gradients of the norm's parameters.
    """
    given = _through_output(doutput, weights.output_weight, form) | {"du": du, "dattended": dattended}
    return given["dgated"], _run_gate("hstu_gate_backward", u, attended, weights, form, given, du.stride(0))


def pad(padding: Padding, weights: Weights, form: Form) -> tuple[Weights, Form]:
    """The same layer, with zeros in its weights."""
    plain = {name: each for name, each in weights._asdict().items() if not name.startswith("input_norm")}
    if padded_size(padding.hidden_dim) != padding.hidden_dim:
        form = form._replace(unpadded_dim=padding.hidden_dim)
    return weights._replace(**repack(padding, plain, pads=True)), form


def unpad(padding: Padding, grads: dict[str, Any]) -> dict[str, Any]:
    """Gradients by their names in `Padding.axes_of`, in the same order."""
    return grads | repack(padding, grads, pads=False)


@planner
def gated_matmul_on(device: torch.device) -> Any:
    """The module that gates inside the output projection, or None where its kernel cannot run."""
    is_hopper = registry.device_refusal(device) is None and target_of(device).capability == 90
    if not is_hopper or isinstance(registry.load("hopper"), str):  # the attention has warned of the latter
        return None
    return importlib.import_module("hstu_ops._kernels.gated.plan")
