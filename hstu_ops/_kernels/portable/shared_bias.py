"""A repeatable gradient for an `attn_bias` that sequences or heads share.

In the backward kernel their additions would race. Here one program owns a tile of the gradient and visits them in turn.
"""

import triton
import triton.language as tl

from hstu_ops._kernels.masks.blocks import key_blocks, steps_before
from hstu_ops._kernels.masks.hstu import MaskParams, hide_unseen, mask_of
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.schedule.table import TILE, count_items, is_blank, read_item
from hstu_ops._kernels.score.activation import silu_and_slope
from hstu_ops._kernels.score.axes import plain_axes
from hstu_ops._kernels.score.hook import add_gradients, fetch, hold, rescore
from hstu_ops._kernels.score.scale import Scale, query_factors

from .tile_io import Span, load_tile, operand


@kernel(triton.jit, any_alignment=("scales",))
def hstu_shared_bias_gradient(
    table: tl.tensor,
    scales: tl.tensor,
    terms: tl.tuple,  # `Terms`, with a bias_grad
    q_data: tl.tensor,
    k_data: tl.tensor,
    v_data: tl.tensor,
    dout_data: tl.tensor,
    q_row: tl.int32,
    q_head: tl.int64,
    k_row: tl.int32,
    k_head: tl.int64,
    v_row: tl.int32,
    v_head: tl.int64,
    dout_row: tl.int32,
    dout_head: tl.int64,
    causal: tl.int32,
    window: tl.int32,
    full_rows: tl.int32,
    prefix: tl.int32,
    group: tl.int32,
    heads: tl.int32,
    half_alpha: tl.float32,
    constant_scale: tl.float32,
    QK_DIM: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    UNIT: tl.constexpr,
    MASK: tl.constexpr,
    SCALE: tl.constexpr,
    FAST_TANH: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    grad = terms.bias_grad
    heads_per_bias = tl.where(grad.head_stride == 0, heads, 1)
    columns, biases = tl.cdiv(grad.size, BLOCK_N), heads // heads_per_bias
    at, rest = tl.program_id(0) % columns, tl.program_id(0) // columns
    first_head, rest = rest % biases, rest // biases
    # `owned` is a tile of the bias's rows if all sequences share it, and else an entry of the table.
    offset, owned = rest % (TILE // BLOCK_M) * BLOCK_M, rest // (TILE // BLOCK_M)
    shared = grad.sequence_stride == 0
    entries = count_items(table, 1)
    for entry in range(tl.where(shared, 0, owned), tl.where(shared, entries, tl.minimum(owned + 1, entries))):
        tile = read_item(table, tl.cast(entry, tl.int32), 1)
        row = tile.row + offset
        if ~is_blank(tile) & (row < tile.length) & (tile.row == tl.where(shared, owned * TILE, tile.row)):
            mask = mask_of(tile, MaskParams(causal, window, full_rows, prefix, group), MASK)
            blocks = key_blocks(mask, row, BLOCK_M, BLOCK_N)
            own = row + tl.arange(0, BLOCK_M)[:, None]
            factors = 0.5 * query_factors(Scale(scales, constant_scale), tile, own, SCALE)
            for member in range(heads_per_bias * (steps_before(blocks, at + 1) - steps_before(blocks, at))):
                span = Span(tile.start, tile.length, first_head + member)
                key_span = Span(tile.start, tile.length, span.head // HEADS_PER_KEY)
                q = load_tile(operand(q_data, q_row, q_head, UNIT), span, row, BLOCK_M, QK_DIM, QK_WIDTH, TMA)
                k = load_tile(
                    operand(k_data, k_row, k_head, UNIT), key_span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, TMA
                )
                v = load_tile(
                    operand(v_data, v_row, v_head, UNIT), key_span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, TMA
                )
                dout = load_tile(operand(dout_data, dout_row, dout_head, UNIT), span, row, BLOCK_M, V_DIM, V_WIDTH, TMA)
                held, kinds = hold(terms, tile, span.head, row, plain_axes(BLOCK_M, BLOCK_N), False)
                fetched, kinds = fetch(terms, held, kinds, at, False, PTX)
                half = rescore(tl.dot(q, k.T, input_precision=PRECISION) * half_alpha, terms, held, fetched, False, PTX)
                half = hide_unseen(half, mask, own, at * BLOCK_N + tl.arange(0, BLOCK_N)[None, :])
                _, slope = silu_and_slope(half, 1.0, FAST_TANH)
                dweights = tl.dot(dout, v.T, input_precision=PRECISION)
                add_gradients(dweights * slope * factors, terms, held, fetched, PTX)
