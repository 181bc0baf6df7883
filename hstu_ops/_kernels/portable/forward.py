"""The forward kernel: a program holds BLOCK_M queries and streams the keys that they see."""

import triton
import triton.language as tl

from hstu_ops._kernels.masks.blocks import block_at, count_steps, key_blocks, needs_mask
from hstu_ops._kernels.masks.hstu import MaskParams, hide_unseen, mask_of
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.schedule.paging import Paging, pages_of
from hstu_ops._kernels.schedule.table import TILE, count_items, is_blank, read_item
from hstu_ops._kernels.score.activation import silu_and_slope
from hstu_ops._kernels.score.axes import plain_axes
from hstu_ops._kernels.score.hook import fetch, hold, rescore
from hstu_ops._kernels.score.scale import Scale, query_factors
from hstu_ops._kernels.score.terms import Terms

from .tile_io import Span, load_paged_tile, load_tile, operand, store_tile


@kernel(triton.jit, any_alignment=("scales", "page_ids", "page_offsets"))
def hstu_forward_portable(
    table: tl.tensor,
    scales: tl.tensor,
    terms: Terms,
    q_data: tl.tensor,
    k_data: tl.tensor,
    v_data: tl.tensor,
    out_data: tl.tensor,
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
    position = tile.length - tile.queries + row
    blocks = key_blocks(mask, position, BLOCK_M, BLOCK_N)
    held, kinds = hold(terms, tile, tile.head, position, plain_axes(BLOCK_M, BLOCK_N), False)
    total = tl.zeros([BLOCK_M, V_WIDTH], tl.float32)
    first, end = 0, tl.where(is_blank(tile), 0, count_steps(blocks))
    if SPLIT:
        share = tl.cdiv(end, splits)
        first, end = split * share, tl.minimum(split * share + share, end)
    if PAGE:
        pages = pages_of(Paging(page_ids, page_offsets), tile.sequence)
    for step in range(first, end):
        at = block_at(blocks, step)
        fetched, kinds = fetch(terms, held, kinds, at, False, PTX)
        if PAGE:
            k = load_paged_tile(keys, k_page * UNIT, pages, key_span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, PAGE)
            v = load_paged_tile(values, v_page * UNIT, pages, key_span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, PAGE)
        else:
            k = load_tile(keys, key_span, at * BLOCK_N, BLOCK_N, QK_DIM, QK_WIDTH, TMA)
            v = load_tile(values, key_span, at * BLOCK_N, BLOCK_N, V_DIM, V_WIDTH, TMA)
        half = tl.dot(q, k.T, input_precision=PRECISION) * half_alpha
        half = rescore(half, terms, held, fetched, False, PTX)
        if needs_mask(blocks, at):
            i = position + tl.arange(0, BLOCK_M)
            j = at * BLOCK_N + tl.arange(0, BLOCK_N)
            half = hide_unseen(half, mask, i[:, None], j[None, :])
        weights, _ = silu_and_slope(half, 1.0, FAST_TANH)
        total = tl.dot(weights.to(v.dtype), v, total, input_precision=PRECISION)

    total *= query_factors(Scale(scales, constant_scale), tile, row + tl.arange(0, BLOCK_M)[:, None], SCALE)
    store_tile(operand(out_data, out_row, out_head, UNIT), query_span, row, total, V_DIM)
