"""The backward kernel: a program finds dk and dv of BLOCK_M rows, then dq of the same rows.

Computing the scores twice costs two more matmuls than adding into a shared dq, but needs no atomics and no scratch,
and is repeatable. Doing both in one program evens out the work, and the second half finds its inputs in L2.
Where their code is too long for the instruction cache, or q's rows are not k's, each half has a
launch of its own.
"""

import triton
import triton.language as tl

from hstu_ops._kernels.masks.blocks import blocks_of, hide, visit
from hstu_ops._kernels.masks.hstu import MaskParams, mask_of
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.schedule.table import (
    TILE,
    as_self_attention,
    count_items,
    query_shift,
    read_item,
    rows_of,
)
from hstu_ops._kernels.score.activation import silu_and_slope
from hstu_ops._kernels.score.axes import plain_axes
from hstu_ops._kernels.score.hook import add_gradients, fetch, hold, rescore
from hstu_ops._kernels.score.scale import PER_ROW, Scale, gradient_gain, key_factor, query_factors
from hstu_ops._kernels.score.terms import Terms

from .add_splits import share_of
from .tile_io import Span, load_tile, operand, store_tile


@kernel(triton.jit, any_alignment=("scales",))
def hstu_backward_portable(
    table: tl.tensor,
    scales: tl.tensor,
    terms: Terms,
    lists: tl.tuple,
    q_held: tl.tensor,
    k_held: tl.tensor,
    v_held: tl.tensor,
    dout_held: tl.tensor,
    q_streamed: tl.tensor,
    k_streamed: tl.tensor,
    v_streamed: tl.tensor,
    dout_streamed: tl.tensor,
    dq_data: tl.tensor,
    dk_data: tl.tensor,
    dv_data: tl.tensor,
    q_row: tl.int32,
    q_head: tl.int64,
    k_row: tl.int32,
    k_head: tl.int64,
    v_row: tl.int32,
    v_head: tl.int64,
    dout_row: tl.int32,
    dout_head: tl.int64,
    dq_row: tl.int32,
    dq_head: tl.int64,
    dk_row: tl.int32,
    dk_head: tl.int64,
    dv_row: tl.int32,
    dv_head: tl.int64,
    causal: tl.int32,
    window: tl.int32,
    full_rows: tl.int32,
    prefix: tl.int32,
    group: tl.int32,
    heads: tl.int32,
    half_alpha: tl.float32,
    constant_scale: tl.float32,
    splits: tl.int32,
    split_rows: tl.int32,
    QK_DIM: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    UNIT: tl.constexpr,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
    SCALE: tl.constexpr,
    FAST_TANH: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FOR_KEYS: tl.constexpr,
    FOR_QUERIES: tl.constexpr,
    OWN_QUERIES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """With SPLIT, `splits` programs share a block's steps, and each writes its sums to its own copy of the results."""
    program = tl.program_id(0)
    if SPLIT:
        split = program % splits
        program //= splits
    item = program // (TILE // BLOCK_M)
    if item >= count_items(table, heads):
        return
    tile = read_item(table, item, heads, OWN_QUERIES and FOR_KEYS)
    if not OWN_QUERIES:
        tile = as_self_attention(tile)
    row = tile.row + program % (TILE // BLOCK_M) * BLOCK_M
    if row >= rows_of(tile, FOR_KEYS)[1]:
        return
    mask = mask_of(tile, MaskParams(causal, window, full_rows, prefix, group), MASK)
    scale = Scale(scales, constant_scale)
    key_span = Span(tile.start, tile.length, tile.head)
    dtype: tl.constexpr = q_held.dtype if TMA else q_held.dtype.element_ty
    axes = plain_axes(BLOCK_M, BLOCK_N)

    if FOR_KEYS:
        # Tiles are keys by queries here, so that the weights feed the next matmul without a transpose.
        k = load_tile(operand(k_held, k_row, k_head, UNIT), key_span, row, BLOCK_M, QK_DIM, QK_WIDTH, TMA)
        v = load_tile(operand(v_held, v_row, v_head, UNIT), key_span, row, BLOCK_M, V_DIM, V_WIDTH, TMA)
        queries, douts = operand(q_streamed, q_row, q_head, UNIT), operand(dout_streamed, dout_row, dout_head, UNIT)
        blocks, first, end = blocks_of(lists, tile, mask, row, BLOCK_M, BLOCK_N, True, MASK, RANGES)
        if SPLIT:
            first, end = share_of(first, end, split, splits)
        factor = key_factor(scale, tile, blocks, first, end, axes.columns, SCALE, RANGES, dtype)
        gain = gradient_gain(factor, half_alpha, dtype)
        dk = tl.zeros([BLOCK_M, QK_WIDTH], tl.float32)
        dv = tl.zeros([BLOCK_M, V_WIDTH], tl.float32)
        for member in range(HEADS_PER_KEY):
            span = Span(tile.query_start, tile.queries, tile.head * HEADS_PER_KEY + member)
            held, kinds = hold(terms, tile, span.head, row, axes, True)
            for step in range(first, end):
                at, masked = visit(blocks, step, RANGES)
                fetched, kinds = fetch(terms, held, kinds, at, True, PTX)
                q = load_tile(queries, span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, TMA)
                dout = load_tile(douts, span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, TMA)
                half = tl.dot(k, q.T, input_precision=PRECISION) * half_alpha
                dweights = tl.dot(v, dout.T, input_precision=PRECISION)
                half = rescore(half, terms, held, fetched, True, PTX)
                if masked:
                    half = hide(half, lists, tile, mask, row, at * BLOCK_N, axes, True, MASK, RANGES, PTX)
                weights, slope = silu_and_slope(half, gain, FAST_TANH)
                if SCALE == PER_ROW:
                    relative = query_factors(scale, tile, at * BLOCK_N + axes.columns[None, :], SCALE) * (1.0 / factor)
                    weights *= relative
                    slope *= relative
                dv = tl.dot(weights.to(dtype), dout, dv, input_precision=PRECISION)
                dk = tl.dot((dweights * slope).to(dtype), q, dk, input_precision=PRECISION)
        if SPLIT:
            key_span = Span(tile.start + split * split_rows, tile.length, tile.head)
        store_tile(operand(dk_data, dk_row, dk_head, UNIT), key_span, row, dk * (factor / gain * half_alpha), QK_DIM)
        store_tile(operand(dv_data, dv_row, dv_head, UNIT), key_span, row, dv * factor, V_DIM)

    if FOR_QUERIES:
        keys, values = operand(k_streamed, k_row, k_head, UNIT), operand(v_streamed, v_row, v_head, UNIT)
        blocks, first, end = blocks_of(lists, tile, mask, row, BLOCK_M, BLOCK_N, False, MASK, RANGES)
        if SPLIT:
            first, end = share_of(first, end, split, splits)
        factors = query_factors(scale, tile, row + axes.rows[:, None], SCALE)
        gain = gradient_gain(factors, half_alpha, dtype)
        factors /= gain
        for member in range(HEADS_PER_KEY):
            span = Span(tile.query_start, tile.queries, tile.head * HEADS_PER_KEY + member)
            own_q = load_tile(operand(q_held, q_row, q_head, UNIT), span, row, BLOCK_M, QK_DIM, QK_WIDTH, TMA)
            own_dout = load_tile(operand(dout_held, dout_row, dout_head, UNIT), span, row, BLOCK_M, V_DIM, V_WIDTH, TMA)
            held, kinds = hold(terms, tile, span.head, query_shift(tile) + row, axes, False)
            dq = tl.zeros([BLOCK_M, QK_WIDTH], tl.float32)
            for step in range(first, end):
                at, masked = visit(blocks, step, RANGES)
                fetched, kinds = fetch(terms, held, kinds, at, False, PTX)
                seen_k = load_tile(keys, key_span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, TMA)
                seen_v = load_tile(values, key_span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, TMA)
                half = tl.dot(own_q, seen_k.T, input_precision=PRECISION) * half_alpha
                dweights = tl.dot(own_dout, seen_v.T, input_precision=PRECISION)
                half = rescore(half, terms, held, fetched, False, PTX)
                if masked:
                    half = hide(half, lists, tile, mask, row, at * BLOCK_N, axes, False, MASK, RANGES, PTX)
                _, slope = silu_and_slope(half, gain, FAST_TANH)
                dhalf = dweights * slope
                dq = tl.dot(dhalf.to(dtype), seen_k, dq, input_precision=PRECISION)
                if terms is not None:
                    add_gradients(dhalf * (0.5 * factors), terms, held, fetched, PTX)
            dq *= factors * half_alpha
            if SPLIT:
                span = Span(span.start + split * split_rows, span.length, span.head)
            store_tile(operand(dq_data, dq_row, dq_head, UNIT), span, row, dq, QK_DIM)
