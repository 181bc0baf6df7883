"""The forward kernel: a program holds BLOCK_M queries and streams the keys that they see."""

import triton
import triton.language as tl

from hstu_ops._kernels.masks.blocks import blocks_of, hide, visit
from hstu_ops._kernels.masks.hstu import MaskParams, mask_of
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.schedule.paging import Paging, pages_of
from hstu_ops._kernels.schedule.table import (
    TILE,
    count_items,
    query_shift,
    read_item,
)
from hstu_ops._kernels.score.activation import silu_and_slope
from hstu_ops._kernels.score.axes import plain_axes
from hstu_ops._kernels.score.hook import fetch, hold, rescore
from hstu_ops._kernels.score.scale import Scale, query_factors
from hstu_ops._kernels.score.terms import Terms

from .add_splits import share_of
from .tile_io import Pages, Span, load_paged_tile, load_tile, operand, store_tile


@kernel(triton.jit, any_alignment=("scales", "page_ids", "page_offsets"))
def hstu_forward_portable(
    table: tl.tensor,
    scales: tl.tensor,
    terms: Terms,
    lists: tl.tuple,
    q_data: tl.tensor,
    k_data: tl.tensor,
    v_data: tl.tensor,
    out_data: tl.tensor,
    target_k_data: tl.tensor,
    target_v_data: tl.tensor,
    page_ids: tl.tensor,
    page_offsets: tl.tensor,
    q_row: tl.int32,
    q_head: tl.int64,
    k_row: tl.int32,
    k_head: tl.int64,
    v_row: tl.int32,
    v_head: tl.int64,
    out_row: tl.int32,
    out_head: tl.int64,
    target_k_row: tl.int32,
    target_k_head: tl.int64,
    target_v_row: tl.int32,
    target_v_head: tl.int64,
    k_page: tl.int64,
    v_page: tl.int64,
    out_split: tl.int64,
    causal: tl.int32,
    window: tl.int32,
    full_rows: tl.int32,
    prefix: tl.int32,
    group: tl.int32,
    heads: tl.int32,
    half_alpha: tl.float32,
    constant_scale: tl.float32,
    splits: tl.int32,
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
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """With SPLIT, `splits` programs share a block's keys, and each writes its sum to its own copy of the output."""
    program = tl.program_id(0)
    if SPLIT:
        split = program % splits
        program //= splits
        out_data += split * (out_split * UNIT)
    item = program // (TILE // BLOCK_M)
    if item >= count_items(table, heads):
        return
    tile = read_item(table, item, heads)
    row = tile.row + TILE - BLOCK_M - program % (TILE // BLOCK_M) * BLOCK_M
    if row >= tile.queries:
        return
    keys, values = operand(k_data, k_row, k_head, UNIT), operand(v_data, v_row, v_head, UNIT)
    query_span = Span(tile.query_start, tile.queries, tile.head)
    key_span = Span(tile.start, tile.length, tile.head // HEADS_PER_KEY)
    q = load_tile(operand(q_data, q_row, q_head, UNIT), query_span, row, BLOCK_M, QK_DIM, QK_WIDTH, TMA)

    mask = mask_of(tile, MaskParams(causal, window, full_rows, prefix, group), MASK)
    axes = plain_axes(BLOCK_M, BLOCK_N)
    blocks, first, end = blocks_of(lists, tile, mask, row, BLOCK_M, BLOCK_N, False, MASK, RANGES)
    held, kinds = hold(terms, tile, tile.head, query_shift(tile) + row, axes, False)
    total = tl.zeros([BLOCK_M, V_WIDTH], tl.float32)
    if SPLIT:
        first, end = share_of(first, end, split, splits)
    if PAGE:
        pages = pages_of(Paging(page_ids, page_offsets), tile.sequence)
        key_pages, value_pages = Pages(keys, k_page * UNIT, pages), Pages(values, v_page * UNIT, pages)
        target_keys, target_values, cached = keys, values, tile.length
        if target_k_data is not None:
            target_keys = operand(target_k_data, target_k_row, target_k_head, UNIT)
            target_values = operand(target_v_data, target_v_row, target_v_head, UNIT)
            cached = tile.history
        # Key j of a target lies in the row of its query.
        apart = Span(tile.query_start - query_shift(tile), tile.length, key_span.head)
        APART: tl.constexpr = target_k_data is not None
    for step in range(first, end):
        at, masked = visit(blocks, step, RANGES)
        fetched, kinds = fetch(terms, held, kinds, at, False, PTX)
        if PAGE:
            k = load_paged_tile(
                key_pages, cached, target_keys, apart, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, PAGE, APART
            )
            v = load_paged_tile(
                value_pages, cached, target_values, apart, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, PAGE, APART
            )
        else:
            k = load_tile(keys, key_span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, TMA)
            v = load_tile(values, key_span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, TMA)
        half = tl.dot(q, k.T, input_precision=PRECISION) * half_alpha
        half = rescore(half, terms, held, fetched, False, PTX)
        if masked:
            half = hide(half, lists, tile, mask, row, at * BLOCK_N, axes, False, MASK, RANGES, PTX)
        weights, _ = silu_and_slope(half, 1.0, FAST_TANH)
        total = tl.dot(weights.to(v.dtype), v, total, input_precision=PRECISION)

    total *= query_factors(Scale(scales, constant_scale), tile, row + tl.arange(0, BLOCK_M)[:, None], SCALE)
    store_tile(operand(out_data, out_row, out_head, UNIT), query_span, row, total, V_DIM)
