"""Triton kernels for all that a layer does row by row, each in one pass over memory.

A program takes tiles of BLOCK_M rows by one normalised group of WIDTH columns, padded to BLOCK_D. The backward kernels
work the mean, the variance and the dropout draw out again, so the forward saves none of them. A norm without
parameters has None for them and for their sums. What is `rounded` is e4m3, and None without FP8.
"""

import triton
import triton.language as tl

from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.score.activation import silu_and_excess

from .dropout import DRAWS_PER_CALL, as_draw, draw
from .fp8 import PRODUCT_SCALE
from .rounding import largest, scale_for, store_rounded

ONES = tl.constexpr(16)  # the most columns after x's. With 8, rows begin inside a sector, and cuBLAS is slower.
_PRODUCT_SCALE = tl.constexpr(PRODUCT_SCALE)


@triton.jit
def _tile(
    index: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, the columns of this program's group, and which of their pairs exist."""
    row = (index * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    within = tl.arange(0, BLOCK_D)[None, :]
    return row, tl.broadcast_to(tl.program_id(1) * WIDTH + within, (BLOCK_M, BLOCK_D)), (row < rows) & (within < WIDTH)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def _load_parameter(parameter: tl.tensor, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, BLOCK_D)[None, :]
    return _load(parameter + tl.program_id(1) * WIDTH + within, within < WIDTH)


@triton.jit
def _store_partial_sums(
    sums: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    """Fill this program's part of [programs, 2, columns]. Atomics would make the gradients vary between runs."""
    within = tl.arange(0, BLOCK_D)
    columns = tl.num_programs(1) * WIDTH
    place = sums + tl.program_id(0) * 2 * columns + tl.program_id(1) * WIDTH + within
    tl.store(place, tl.sum(dweight, 0), within < WIDTH)
    tl.store(place + columns, tl.sum(dbias, 0), within < WIDTH)


@triton.jit
def _counted(column: tl.tensor, inside: tl.tensor, HEAD: tl.constexpr, PADDED_HEAD: tl.constexpr) -> tl.tensor:
    """Which of a tile's elements are not padding."""
    if HEAD != PADDED_HEAD:
        inside &= column % PADDED_HEAD < HEAD
    return inside


@triton.jit
def _standardize(
    values: tl.tensor, counted: tl.tensor, COUNT: tl.constexpr, EPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values that are not counted are zeros, and stay so."""
    centered = tl.where(counted, values - tl.sum(values, 1)[:, None] * (1.0 / COUNT), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] * (1.0 / COUNT) + EPS)
    return centered * inverse_std, inverse_std


@triton.jit
def _affine(
    values: tl.tensor, weight: tl.tensor | None, bias: tl.tensor | None, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Loaded in the tile's shape, fp32 parameters take its layout, and nothing is converted through shared memory."""
    if weight is not None:
        values = values * _load(weight + column, inside) + _load(bias + column, inside)
    return values


@triton.jit
def _standardize_backward(
    grad: tl.tensor, standard: tl.tensor, inverse_std: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    along_mean = tl.sum(grad, 1)[:, None]
    along_values = tl.sum(grad * standard, 1)[:, None]
    return (grad - (along_mean + standard * along_values) * (1.0 / COUNT)) * inverse_std


@triton.jit
def _draw_tile(
    seed: tl.tensor | None, row: tl.tensor, PARTS: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    draws = ()
    if seed is not None:
        draws = draw(tl.load(seed), row, tl.arange(0, BLOCK_D // DRAWS_PER_CALL)[None, :], tl.program_id(1), PARTS)
    return draws


@triton.jit
def _dropout_factor(draws: tl.tuple, odds: tl.tuple, PART: tl.constexpr) -> tl.tensor:
    """0 or `scale` for each element of a tile."""
    factor = tl.full((1, 1), 1.0, tl.float32)
    if len(draws):
        limit, keeps_below, scale = odds
        factor = tl.where(draws[PART] < as_draw(limit), scale * keeps_below, scale * (1 - keeps_below))
    return factor


@triton.jit
def _store_normed(
    normed: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    NORMED_WIDTH: tl.constexpr,
) -> None:
    """Any columns after x's hold ones: they meet zeros in the projection, and give its bias a gradient."""
    within = tl.arange(0, values.shape[1])[None, :]
    STORED: tl.constexpr = values.shape[1] if values.shape[1] < NORMED_WIDTH else NORMED_WIDTH  # 3.4 cannot fold `min`
    if STORED > WIDTH:
        values = tl.where(within < WIDTH, values, 1.0)
    tl.store(normed + row * NORMED_WIDTH + within, values, (row < rows) & (within < STORED))
    if NORMED_WIDTH > STORED:
        beyond = STORED + tl.arange(0, ONES)[None, :]
        tl.store(normed + row * NORMED_WIDTH + beyond, 1.0, (row < rows) & (beyond < NORMED_WIDTH))


@kernel(triton.jit)
def hstu_norm_forward(
    x: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    normed: tl.tensor | None,
    rounded: tl.tensor | None,
    shared_scale: tl.tensor | None,
    rows: tl.int32,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """It fills `normed` or `rounded`. Either has NORMED_WIDTH columns, before the padding that e4m3 needs."""
    row, column, inside = _tile(tl.program_id(0), rows, WIDTH, BLOCK_M, BLOCK_D)
    place = row * WIDTH + column
    standard, _ = _standardize(_load(x + place, inside), inside, WIDTH, EPS)
    values = _affine(standard, weight, bias, column, inside)
    if normed is not None:
        _store_normed(normed, values, row, rows, WIDTH, NORMED_WIDTH)
    if rounded is not None:
        bounds = tl.full((1, 1), WIDTH**0.5, tl.float32)  # the length of a standardized row
        if weight is not None:
            gain, shift = _load_parameter(weight, WIDTH, BLOCK_D), _load_parameter(bias, WIDTH, BLOCK_D)
            bounds = bounds * tl.abs(gain) + tl.abs(shift)
        scale = scale_for(tl.max(bounds))
        tl.store(shared_scale, scale, tl.program_id(0) == 0)
        store_rounded(rounded, (values * (1.0 / scale),), row, rows, WIDTH, NORMED_WIDTH)


@kernel(triton.jit)
def hstu_norm_backward(
    dnormed: tl.tensor,
    dresidual: tl.tensor | None,
    x: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    dx: tl.tensor,
    normed: tl.tensor | None,
    sums: tl.tensor | None,
    grad_stride: tl.tensor,
    rows: tl.int32,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The gradient of x through the norm, plus the one that came along the residual connection.

    It also fills `normed`, if there is one, which spares the weight's gradient another pass over x.
    """
    if weight is not None:
        gain, shift = _load_parameter(weight, WIDTH, BLOCK_D), _load_parameter(bias, WIDTH, BLOCK_D)
    dweight = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    dbias = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0)):
        row, column, inside = _tile(index, rows, WIDTH, BLOCK_M, BLOCK_D)
        place = row * WIDTH + column
        grad = _load(dnormed + row * grad_stride + column, inside)
        if dresidual is not None:
            residual = _load(dresidual + place, inside)
        standard, inverse_std = _standardize(_load(x + place, inside), inside, WIDTH, EPS)
        if normed is not None:
            _store_normed(
                normed, standard if weight is None else standard * gain + shift, row, rows, WIDTH, NORMED_WIDTH
            )
        result = dx + place
        dvalues = _standardize_backward(grad if weight is None else grad * gain, standard, inverse_std, WIDTH)
        tl.store(result, dvalues if dresidual is None else residual + dvalues, inside)
        if weight is not None:
            dweight += grad * standard
            dbias += grad
    if weight is not None:
        _store_partial_sums(sums, dweight, dbias, WIDTH, BLOCK_D)


@kernel(triton.jit)
def hstu_gate_forward(
    u: tl.tensor,
    attended: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    gated: tl.tensor,
    row_scales: tl.tensor | None,
    seed: tl.tensor | None,
    limit: tl.int32,
    keeps_below: tl.int32,
    scale: tl.float32,
    rows: tl.int32,
    EPS: tl.constexpr,
    SILU: tl.constexpr,
    PARTS: tl.constexpr,
    NORMED_MIDDLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FAST_TANH: tl.constexpr,
) -> None:
    """gated = dropout(the last PARTS of: gate, attended or its norm, gate * norm(attended)), with gate = silu(u).

    With `row_scales` it is rounded, and they take the dropout's scale.
    """
    COUNT: tl.constexpr = WIDTH // PADDED_HEAD * HEAD
    row, column, inside = _tile(tl.program_id(0), rows, WIDTH, BLOCK_M, BLOCK_D)
    raw, values = _load(u + row * COLUMNS + column, inside), _load(attended + row * COLUMNS + column, inside)
    gate = raw
    if SILU:
        gate = silu_and_excess(raw * 0.5)[0] if FAST_TANH else raw * tl.sigmoid(raw)
    standard, _ = _standardize(values, _counted(column, inside, HEAD, PADDED_HEAD), COUNT, EPS)
    normed = _affine(standard, weight, bias, column, inside)
    parts = (gate, normed if NORMED_MIDDLE else values, gate * normed) if PARTS == 3 else (gate * normed,)
    draws = _draw_tile(seed, row, PARTS, BLOCK_D)
    if row_scales is None:
        first, odds = gated + row * (PARTS * COLUMNS) + column, (limit, keeps_below, scale)
        for part in tl.static_range(PARTS):
            tl.store(first + part * COLUMNS, parts[part] * _dropout_factor(draws, odds, part), inside)
    else:
        row_scale = scale_for(largest(parts, WIDTH))
        tl.store(row_scales + row, row_scale * scale, row < rows)
        inverse, kept = 1.0 / row_scale, ()
        for part in tl.static_range(PARTS):
            factor = inverse if seed is None else _dropout_factor(draws, (limit, keeps_below, inverse), part)
            kept += (parts[part] * factor,)  # type: ignore[assignment]
        store_rounded(gated, kept, row, rows, WIDTH, PARTS * COLUMNS)


@kernel(triton.jit)
def hstu_gate_backward(
    dgated: tl.tensor,
    rounded: tl.tensor | None,
    row_scales: tl.tensor | None,
    shared_scale: tl.tensor | None,
    u: tl.tensor,
    attended: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    du: tl.tensor,
    dattended: tl.tensor,
    sums: tl.tensor | None,
    grad_stride: tl.tensor,
    seed: tl.tensor | None,
    limit: tl.int32,
    keeps_below: tl.int32,
    scale: tl.float32,
    rows: tl.int32,
    EPS: tl.constexpr,
    SILU: tl.constexpr,
    PARTS: tl.constexpr,
    NORMED_MIDDLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FAST_TANH: tl.constexpr,
) -> None:
    """The gradients of the gate. Its result, which the output weight's gradient needs, overwrites `dgated`.

    In FP8, the gradient lies `rounded` at the start of each of those rows.
    """
    COUNT: tl.constexpr = WIDTH // PADDED_HEAD * HEAD
    odds = limit, keeps_below, scale
    if weight is not None:
        gain, shift = _load_parameter(weight, WIDTH, BLOCK_D), _load_parameter(bias, WIDTH, BLOCK_D)
    dweight = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    dbias = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0)):
        row, column, inside = _tile(index, rows, WIDTH, BLOCK_M, BLOCK_D)
        first = dgated + row * (PARTS * COLUMNS) + column
        raw, values = _load(u + row * COLUMNS + column, inside), _load(attended + row * COLUMNS + column, inside)
        source = first
        if rounded is not None:
            # Loads of 16 values would have another layout than the stores, and each value would change threads.
            source = rounded + row * (PARTS * COLUMNS * dgated.dtype.element_ty.primitive_bitwidth // 8)
            source = tl.max_contiguous(source + column, [1, 8])
            row_scale = _load(row_scales + row, row < rows) * (tl.load(shared_scale) * _PRODUCT_SCALE)
        if PARTS == 3:
            dfirst, dmiddle = _load(source, inside), _load(source + COLUMNS, inside)
        dproduct = _load(source + (PARTS - 1) * COLUMNS, inside)
        if rounded is not None:
            dproduct *= row_scale
            if PARTS == 3:
                dfirst, dmiddle = dfirst * row_scale, dmiddle * row_scale

        gate = raw
        if SILU and FAST_TANH:
            gate, excess = silu_and_excess(raw * 0.5)
        elif SILU:
            sigmoid = tl.sigmoid(raw)
            gate = raw * sigmoid
        standard, inverse_std = _standardize(values, _counted(column, inside, HEAD, PADDED_HEAD), COUNT, EPS)
        normed = standard if weight is None else standard * gain + shift
        # Where several threads hold one element, all must have read it before one overwrites it.
        tl.debug_barrier()

        draws = _draw_tile(seed, row, PARTS, BLOCK_D)
        factor = _dropout_factor(draws, odds, PARTS - 1)
        tl.store(first + (PARTS - 1) * COLUMNS, gate * normed * factor, inside)
        dproduct *= factor
        dnormed = dproduct * gate
        if NORMED_MIDDLE:
            factor = _dropout_factor(draws, odds, 1)
            tl.store(first + COLUMNS, normed * factor, inside)
            dnormed += dmiddle * factor
        if weight is not None:
            dweight += dnormed * standard
            dbias += dnormed

        if PARTS == 3:
            factor = _dropout_factor(draws, odds, 0)
            tl.store(first, gate * factor, inside)
        slope = (excess * 0.5 + 0.5 if FAST_TANH else sigmoid + gate * (1.0 - sigmoid)) if SILU else 1.0
        result = du + row * grad_stride + column
        tl.store(result, (dfirst * factor + dproduct * normed if PARTS == 3 else dproduct * normed) * slope, inside)

        if PARTS == 3 and not NORMED_MIDDLE:
            factor = _dropout_factor(draws, odds, 1)
            tl.store(first + COLUMNS, values * factor, inside)
            dmiddle *= factor
        dvalues = _standardize_backward(dnormed if weight is None else dnormed * gain, standard, inverse_std, COUNT)
        if PARTS == 3 and not NORMED_MIDDLE:
            dvalues = dmiddle + dvalues
        tl.store(dattended + row * COLUMNS + column, dvalues, inside)
    if weight is not None:
        _store_partial_sums(sums, dweight, dbias, WIDTH, BLOCK_D)
