"""y = x + gated @ W, with `gated` made in registers as the matmul's left operand, and never stored.

A program's items are tiles of y, of 128 rows. Each of its two consumers has 64 of the rows, and a producer for them; a
third producer loads the matrix for both. Each of the norm's groups passes a consumer twice, in steps of 64 columns: for
its mean and variance beside the products of the group before, and then for its own products.
"""

from hstu_ops._kernels.hopper.mainloop import zero_accumulator
from hstu_ops._kernels.hopper.pipeline import Pipeline, release, wait_full
from hstu_ops._kernels.runtime.launcher import kernel
from hstu_ops._kernels.score.activation import silu_and_excess
from hstu_ops._private_apis.gluon import fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait

from .job import MATRIX_STAGES, STEP, TILE_STAGES, Job, count_items, place_of, traits_of
from .transfer import make_tiles, matrix_producer, row_producer, store_result
from .values import add_moments, as_left, draw_step, no_moments, run_layout, standardizer


@gluon.jit
def _read(tiles: Pipeline, count: gl.tensor) -> gl.tensor:
    return wait_full(tiles, count).load(run_layout())


@gluon.jit
def _release_read(tiles: Pipeline, count: gl.tensor, STAGES: gl.constexpr) -> None:
    fence_async_shared()  # a barrier does not wait for loads from shared memory, and TMA would overtake them
    for index in gl.static_range(STAGES):
        release(tiles, count + index)


@gluon.jit
def _here(values: gl.tensor) -> gl.tensor:
    """Keeps the compiler from moving the work on these values to the other side of a wait."""
    return gl.inline_asm_elementwise("", "=r,0", [values], values.dtype, False, 32 // values.dtype.primitive_bitwidth)


@gluon.jit
def _unhoisted(row: gl.tensor, counter: gl.tensor) -> gl.tensor:
    """The row, seeming to depend on a loop's counter. What follows from it would be spilled if it left the loop."""
    return row + gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [counter], gl.int32, True, 1)


@gluon.jit
def _start(total: gl.tensor, left: gl.tensor, matrices: Pipeline, count: gl.tensor) -> tuple:
    """Returns the pending sum, and the operand, which must stay in its registers until that is done."""
    left = _here(left)
    return warpgroup_mma(left, wait_full(matrices, count), total, is_async=True), left


@gluon.jit
def _start_next(product: gl.tuple, left: gl.tensor, matrices: Pipeline, count: gl.tensor) -> tuple:
    """Finish a product, and start the next."""
    left = _here(left)
    right = wait_full(matrices, count)
    total = warpgroup_mma_wait(0, product)[0]
    release(matrices, count - 1)
    return warpgroup_mma(left, right, total, is_async=True), left


@gluon.jit
def _add_group(
    total: gl.tensor, moments: gl.tuple, pipes: gl.tuple, counts: gl.tuple, place: gl.tuple, job: Job, T: gl.constexpr
) -> tuple:
    """Takes this group's moments, and returns the next one's. Each part is made while the one before is multiplied."""
    tiles, matrices = pipes
    tile_count, count = counts
    seed, row, group = place
    inverse_std, offset = standardizer(moments, job.eps, T)
    moments = no_moments()
    for step in range(T.group_width // STEP):
        values = _read(tiles, tile_count)
        draws = draw_step(seed, _unhoisted(row, count), group, step, T) if len(job.seed) else ()
        if T.raw_middle:
            product = _start(total, as_left(values, draws, job, 1, T), matrices, count)
        if len(job.affine):
            columns = group * T.group_width + step * STEP + gl.arange(0, STEP, gl.SliceLayout(0, run_layout()))
            gain, shift = gl.load(job.affine[0] + columns), gl.load(job.affine[1] + columns)
        gate = _read(tiles, tile_count + 1).to(gl.float32)
        normed = _here(values).to(gl.float32) * inverse_std + offset
        if len(job.affine):
            normed = normed * gain.to(gl.float32)[None, :] + shift.to(gl.float32)[None, :]
        if T.parts == 3 and not T.raw_middle:
            product = _start(total, as_left(normed, draws, job, 1, T), matrices, count)
        if T.silu:
            gate = silu_and_excess(gate * 0.5)[0]
        left = as_left(gate * normed, draws, job, T.parts - 1, T)
        if T.parts == 3:
            gate = _here(gate.to(job.u.dtype))
            product = _start_next(product, left, matrices, count + 1)
            _release_read(tiles, tile_count, 2)
            product = _start_next(product, as_left(gate, draws, job, 0, T), matrices, count + 2)
        else:
            product = _start(total, left, matrices, count)
            _release_read(tiles, tile_count, 2)
        mean, squares = add_moments(moments, _read(tiles, tile_count + 2), step)
        moments = _here(mean), _here(squares)
        _release_read(tiles, tile_count + 2, 1)
        tile_count, count = tile_count + 3, count + T.parts
        wait_full(tiles, tile_count)  # ptxas moves the wait below ahead of arithmetic, but not of another wait
        total = warpgroup_mma_wait(0, product)[0]
        release(matrices, count - 1)
    return total, moments, (tile_count, count)


@gluon.jit
def _consumer(tiles: Pipeline, matrices: Pipeline, job: Job, SIDE: gl.constexpr, T: gl.constexpr) -> None:
    seed = gl.load(job.seed[0]) if len(job.seed) else 0
    moments = no_moments()
    for step in range(T.group_width // STEP):
        moments = add_moments(moments, _read(tiles, step), step)
        _release_read(tiles, step, 1)
    counts = (T.group_width // STEP, 0)
    for item in range(gl.program_id(0), count_items(job, T), gl.num_programs(0)):
        row, column = place_of(item, SIDE, T)
        total = zero_accumulator(T.block_n)
        for group in range(T.width // T.group_width):
            total, moments, counts = _add_group(total, moments, (tiles, matrices), counts, (seed, row, group), job, T)
        factors = (job.scale,) if len(job.seed) else ()
        counts = (store_result(total, factors, tiles, counts[0], (row, column), job, T), counts[1])


@kernel(gluon.jit)
def hstu_gated_output(
    u: gl.base_value,
    attended: gl.base_value,
    matrix: gl.base_value,
    x: gl.base_value,
    y: gl.base_value,
    affine: gl.tuple,
    output_bias: gl.tuple,
    seed: gl.tuple,
    limit: gl.int32,
    keeps_below: gl.int32,
    scale: gl.float32,
    eps: gl.float32,
    rows: gl.int32,
    TRAITS: gl.constexpr,
) -> None:
    T: gl.constexpr = traits_of(TRAITS)
    job = Job(u, attended, matrix, x, y, affine, output_bias, seed, limit, keeps_below, scale, eps, rows)
    matrices = make_tiles(u.dtype, MATRIX_STAGES, STEP, T.block_n, 2)
    tiles0 = make_tiles(u.dtype, TILE_STAGES, STEP, STEP, 1)
    tiles1 = make_tiles(u.dtype, TILE_STAGES, STEP, STEP, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (tiles0, matrices, job, gl.constexpr(0), T)),
            (_consumer, (tiles1, matrices, job, gl.constexpr(1), T)),
            (matrix_producer, (matrices, job, T)),
            (row_producer, (tiles0, job, gl.constexpr(0), T)),
            (row_producer, (tiles1, job, gl.constexpr(1), T)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
