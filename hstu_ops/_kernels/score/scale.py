"""The factor on each query row's weights: 1 / max_seq_len, or attn_scale. Applied once, to the sum, where it can be."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hstu_ops._call import Call
from hstu_ops._kernels.masks.blocks import visit
from hstu_ops._kernels.schedule.table import Tile, or_blank

CONSTANT = tl.constexpr(0)
SHARED = tl.constexpr(1)
PER_ROW = tl.constexpr(2)


def scale_arguments(call: Call) -> dict[str, Any]:
    """What a plan binds: a kernel's SCALE, and whichever of `scales` and `constant_scale` is not given."""
    if call.attn_scale is None:
        return {"SCALE": CONSTANT.value, "scales": None}
    return {"SCALE": PER_ROW.value if call.attn_scale.shape else SHARED.value, "constant_scale": 1.0}


def give_scale(call: Call, given: dict[str, Any]) -> None:
    """The scale also makes up for the weights that dropout takes."""
    gain = 1 / (1 - call.dropout_pr)
    if call.attn_scale is None:
        given["constant_scale"] = gain / call.max_seq_len
    else:
        scales = call.attn_scale.float().contiguous()
        given["scales"] = scales if gain == 1 else scales * gain


class Scale(NamedTuple):
    given: tl.tensor  # not named `values`, which Triton's tuples use
    constant: tl.tensor


@triton.jit
def query_factors(scale: Scale, tile: Tile, rows: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Factors for sums over keys. `rows` count from the sequence's first query."""
    if KIND == PER_ROW:
        factors = tl.load(scale.given + tile.query_start + rows, rows < tile.queries, 0.0)
    elif KIND == SHARED:
        factors = tl.load(scale.given)
    else:
        factors = scale.constant
    return or_blank(tile, factors)


@triton.jit
def key_factor(
    scale: Scale,
    tile: Tile,
    blocks: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    KIND: tl.constexpr,
    RANGES: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """The factor for sums over the queries of these blocks, whose rows `columns` counts.

    Per-row scales must also go into each tile, divided by this. For fp16 it is the largest of them, so that the
    tile neither overflows nor underflows.
    """
    if KIND != PER_ROW:
        factor = query_factors(scale, tile, columns, KIND)
    elif dtype == tl.float16:
        largest = columns.to(tl.float32) * 0.0
        for step in range(first, end):
            rows = visit(blocks, step, RANGES)[0] * columns.shape[0] + columns
            largest = tl.maximum(largest, tl.abs(query_factors(scale, tile, rows, KIND)))
        factor = or_blank(tile, tl.maximum(tl.max(largest, 0), 1.0e-30))
    else:
        factor = or_blank(tile, 1.0)
    return factor


@triton.jit
def gradient_gain(factor: tl.tensor, half_alpha: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The part of `factor` that the scores' gradients take before they are rounded to `dtype`.

    Without it, a scaled loss overflows fp16 there long before it does in a result. With all of a small factor, they
    would underflow. Down to alpha / 16, what they lose stays below the results' own rounding.
    """
    if dtype == tl.float16:
        least = tl.maximum(tl.minimum(tl.abs(half_alpha), 0.5) * 0.125, 2.0**-20)
        gain = tl.minimum(tl.maximum(tl.abs(factor), least), 1.0)
    else:
        gain = 1.0
    return gain
