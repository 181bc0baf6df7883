"""y = x + gated @ W in e4m3, from rounded rows. PyTorch's scaled matmul cannot add x, and a pass for it costs as much.

The items and the warps are those of `kernel.py`. There, each tile of y works the gate and its dropout out again, which
takes longer than an FP8 product. Tiles arrive as 16-bit values, and so fit that kernel's stages.
"""

from typing import NamedTuple

from hstu_ops._kernels.hopper.mainloop import accumulator_layout, zero_accumulator
from hstu_ops._kernels.hopper.pipeline import Pipeline, release, wait_full
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._private_apis.gluon import fence_async_shared, gl, gluon, reinterpret, warpgroup_mma, warpgroup_mma_wait

from .job import MATRIX_STAGES, STEP, TILE_STAGES, count_items, place_of, traits_of
from .transfer import load_next, load_residual, make_tiles, store_result, tile_at


class ScaledJob(NamedTuple):
    """The kernel's arguments."""

    gated: gl.base_value
    matrix: gl.base_value  # [columns of y, columns of gated]
    x: gl.base_value
    y: gl.base_value
    row_scales: gl.tensor
    matrix_scale: gl.tensor
    output_bias: tuple
    rows: gl.tensor


@gluon.jit
def _matrix_producer(matrices: Pipeline, job: ScaledJob, T: gl.constexpr) -> None:
    count = 0
    for item in range(gl.program_id(0), count_items(job, T), gl.num_programs(0)):
        for within in range(0, T.parts * T.width // 2, STEP):
            count = load_next(matrices, count, job.matrix, (place_of(item, 0, T)[1], within))


@gluon.jit
def _row_producer(tiles: Pipeline, job: ScaledJob, SIDE: gl.constexpr, T: gl.constexpr) -> None:
    count = 0
    for item in range(gl.program_id(0), count_items(job, T), gl.num_programs(0)):
        row, column = place_of(item, SIDE, T)
        for within in range(0, T.parts * T.width // 2, STEP):
            count = load_next(tiles, count, job.gated, tile_at(job, row, within))
        count = load_residual(tiles, count, row, column, job, T)


@gluon.jit
def _next_operand(pipeline: Pipeline, count: gl.tensor) -> gl.shared_memory_descriptor:
    stage = wait_full(pipeline, count)
    return reinterpret(stage, gl.float8e4nv, [stage.shape[0], 2 * STEP], gl.NVMMASharedLayout(128, 8, rank=2))


@gluon.jit
def _consumer(tiles: Pipeline, matrices: Pipeline, job: ScaledJob, SIDE: gl.constexpr, T: gl.constexpr) -> None:
    """While it waits for a product, the other consumer keeps the tensor cores busy."""
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(job.y.block_type.shape[4]))
    matrix_scale, tile_count, count = gl.load(job.matrix_scale), 0, 0
    for item in range(gl.program_id(0), count_items(job, T), gl.num_programs(0)):
        row, column = place_of(item, SIDE, T)
        rows = row + gl.arange(0, STEP, ROWS)
        row_scales = gl.load(job.row_scales + rows, rows < job.rows, 0.0)
        total = zero_accumulator(T.block_n, BITS=8)
        for _ in range(0, T.parts * T.width // 2, STEP):
            left, right = _next_operand(tiles, tile_count), _next_operand(matrices, count).permute([1, 0])
            total = warpgroup_mma_wait(0, [warpgroup_mma(left, right, total, is_async=True)])
            release(tiles, tile_count)
            release(matrices, count)
            tile_count, count = tile_count + 1, count + 1
        factors = ((row_scales * matrix_scale)[:, None],)
        tile_count = store_result(total, factors, tiles, tile_count, (row, column), job, T)


@kernel(gluon.jit)
def hstu_scaled_output(
    gated: gl.base_value,
    matrix: gl.base_value,
    x: gl.base_value,
    y: gl.base_value,
    row_scales: gl.tensor,
    matrix_scale: gl.tensor,
    output_bias: gl.tuple,
    rows: gl.int32,
    TRAITS: gl.constexpr,
) -> None:
    T: gl.constexpr = traits_of(TRAITS)
    job = ScaledJob(gated, matrix, x, y, row_scales, matrix_scale, output_bias, rows)
    matrices = make_tiles(gated.dtype, MATRIX_STAGES, T.block_n, STEP, 2)
    tiles0 = make_tiles(gated.dtype, TILE_STAGES, STEP, STEP, 1)
    tiles1 = make_tiles(gated.dtype, TILE_STAGES, STEP, STEP, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (tiles0, matrices, job, gl.constexpr(0), T)),
            (_consumer, (tiles1, matrices, job, gl.constexpr(1), T)),
            (_matrix_producer, (matrices, job, T)),
            (_row_producer, (tiles0, job, gl.constexpr(0), T)),
            (_row_producer, (tiles1, job, gl.constexpr(1), T)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
