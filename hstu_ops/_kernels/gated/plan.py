"""Plans and launches the gated matmul. Importing this loads Gluon."""

from typing import Any

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS
from hstu_ops._kernels.rowwise import dropout, fp8
from hstu_ops._kernels.rowwise.operands import Form, Weights, gated_parts, rounds_output, u_width
from hstu_ops._kernels.rowwise.plan import apply_gate, round_matrix
from hstu_ops._kernels.runtime.arguments import Described, Given
from hstu_ops._kernels.runtime.descriptor import describe
from hstu_ops._kernels.runtime.launcher import CompileOptions, Launch
from hstu_ops._kernels.runtime.target import target_of
from hstu_ops._kernels.signature import Spec, planner
from hstu_ops._private_apis.gluon import TensorDescriptor, gl

from .job import STEP, Traits
from .kernel import hstu_gated_output
from .scaled import hstu_scaled_output

_STEP = STEP.value
_WIDEST_TILE = 256
_OPTIONAL = {"affine": ("weight", "bias"), "output_bias": ("output_bias",), "seed": ("seed",)}


def _describe_rows(name: str, dtype: torch.dtype, device: torch.device, columns: int) -> Described:
    """For tiles of 128 bytes a row. The matrix is one sequence of one head."""
    spec = Spec(dtype, device, (None, 1, columns)).packed()
    layout = gl.NVMMASharedLayout(128, 8 * dtype.itemsize, rank=5)
    return describe(TensorDescriptor, name, spec, _STEP, 128 // dtype.itemsize, layout=layout)


def _describe_matrix(rows: int, columns: int, block_n: int) -> Described:
    """Of each 64 rows, row `16 t + 2 j + e` arrives as row `8 j + 2 t + e`."""
    fields = {
        "shape": [rows // _STEP, 8, 4, 2, columns],
        "strides": [_STEP * columns, 2 * columns, 16 * columns, columns, 1],
        "block_shape": [1, 8, 4, 2, block_n],
        "layout": gl.NVMMASharedLayout(128, 16, rank=5),
    }
    return Described("matrix", TensorDescriptor, fields)


def _describe_columns(rows: int, columns: int, block_n: int) -> Described:
    """Of a rounded matrix, in pairs of values."""
    shape = [fp8.aligned(columns), fp8.aligned(rows) // 2]
    fields = {"shape": shape, "strides": [shape[1], 1], "block_shape": [block_n, _STEP]}
    return Described("matrix", TensorDescriptor, fields | {"layout": gl.NVMMASharedLayout(128, 16, rank=2)})


def _tiles_across(embedding: int) -> int:
    return -(-embedding // _WIDEST_TILE)


def _count_items(rows: int, embedding: int) -> int:
    return -(-rows // (2 * _STEP)) * _tiles_across(embedding)


@planner
def _plan(kinds: tuple[Any, ...], device: torch.device, width: int, embedding: int, form: Form) -> tuple[Launch, int]:
    """The launch, and the most programs for it."""
    dtypes, group_width = {name: dtype for name, dtype, _ in kinds}, width // form.norm_groups
    traits = Traits(
        width=width,
        group_width=group_width,
        counted=form.unpadded_dim * form.heads // form.norm_groups or group_width,
        parts=gated_parts(form.gating),
        raw_middle=form.gating == "concat",
        silu=form.silu_on != "none",
        residual=form.residual,
        block_n=min(max(1 << (embedding - 1).bit_length(), _STEP), _WIDEST_TILE),
        tiles_across=_tiles_across(embedding),
    )
    bound = dropout.arguments_for(form.dropout_ratio) | {"eps": form.norm_eps, "TRAITS": traits.as_argument()}
    inputs = traits.parts * width
    widths = {"u": width, "attended": width, "gated": fp8.aligned(inputs) // 2, "x": embedding, "y": embedding}
    for name in widths.keys() & dtypes.keys():
        bound[name] = _describe_rows(name, dtypes[name], device, widths[name])
    entry, describe_matrix = (
        (hstu_scaled_output, _describe_columns) if rounds_output(form) else (hstu_gated_output, _describe_matrix)
    )
    bound["matrix"] = describe_matrix(inputs, embedding, traits.block_n)
    for name, members in _OPTIONAL.items():
        bound[name] = tuple(Given(each) for each in members if each in dtypes)
    return entry.bind(device, CompileOptions(maxnreg=168), bound), target_of(device).sms


def is_preferred(rows: int, weights: Weights, form: Form) -> bool:
    """Whether a kernel can run this layer, and has work for half the GPU. With less, cuBLAS's smaller tiles win."""
    matrix = weights.output_weight
    if matrix.dtype.itemsize != 2 or (not rounds_output(form) and u_width(weights, form) % (_STEP * form.norm_groups)):
        return False
    return rows <= MAX_ROWS and 2 * _count_items(rows, matrix.shape[1]) >= target_of(matrix.device).sms


def _addressable(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x if x.data_ptr() % 16 == 0 else x.clone()


def gated_output(x: Tensor | None, u: Tensor, attended: Tensor, weights: Weights, form: Form) -> Tensor:
    """The layer's result, from u before its SiLU. Without an x, it has u's dtype and no residual."""
    (rows, width), embedding = u.shape, weights.output_weight.shape[1]
    tensors: dict[str, Tensor | None]
    if rounds_output(form):
        gated, matrix = apply_gate(u, attended, weights, form), round_matrix(weights.output_weight)
        tensors = {"gated": gated.values.view(torch.float16), "matrix": matrix.values.view(torch.float16)}
        tensors |= {"row_scales": gated.scales, "matrix_scale": matrix.scale}
    else:
        tensors = {"u": u, "attended": attended, "matrix": weights.output_weight, "seed": form.output_dropout_seed}
        tensors |= {"weight": weights.output_norm_weight, "bias": weights.output_norm_bias}
    y = (u if x is None else x).new_empty((rows, embedding))
    form = form._replace(residual=form.residual and x is not None)
    tensors |= {"x": x if form.residual else y, "y": y, "output_bias": weights.output_bias}
    given: dict[str, Any] = {name: _addressable(each) for name, each in tensors.items() if each is not None}
    kinds = tuple([(name, each.dtype, each.device) for name, each in given.items()])
    launch, sms = _plan(kinds, u.device, width, embedding, form._replace(output_dropout_seed=None))
    given["rows"] = rows
    launch(min(sms, _count_items(rows, embedding)), given)
    return y
