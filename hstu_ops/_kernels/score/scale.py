"""The factor on each query row's weights: 1 / max_seq_len, or attn_scale. Applied once, to the sum, where it can be."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._call import Call
from hstu_ops._kernels.masks.blocks import Walk, steps_of, tile_at
from hstu_ops._kernels.schedule.table import Tile, is_blank, or_blank

CONSTANT = tl.constexpr(0)
SHARED = tl.constexpr(1)
PER_ROW = tl.constexpr(2)


def scale_arguments(call: Call) -> tuple[Tensor | None, float, int]:
    """Return the fields of `Scale`, and its kind. They also make up for the weights that dropout takes."""
    gain = 1.0 if call.score is None else 1 / (1 - call.score.dropout_pr)
    if call.attn_scale is None:
        return None, gain / call.max_seq_len, CONSTANT.value
    scales = call.attn_scale.float().contiguous()
    return scales if gain == 1 else scales * gain, 1.0, PER_ROW.value if scales.dim() else SHARED.value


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
    scale: Scale, tile: Tile, walk: Walk, lanes: tl.tensor, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The factor for sums over the queries of a walk, whose tiles have the rows `lanes`.

    Per-row scales must also go into each tile, divided by this. For fp16 it is the largest of them, so that the
    tile neither overflows nor underflows.
    """
    if KIND != PER_ROW:
        factor = query_factors(scale, tile, lanes, KIND)
    elif dtype == tl.float16:
        largest = lanes.to(tl.float32) * 0.0
        for step in range(tl.where(is_blank(tile), 0, steps_of(walk))):
            rows = tile_at(walk, step) * lanes.shape[0] + lanes
            largest = tl.maximum(largest, tl.abs(query_factors(scale, tile, rows, KIND)))
        factor = or_blank(tile, tl.maximum(tl.max(largest, 0), 1.0e-30))
    else:
        factor = or_blank(tile, 1.0)
    return factor
