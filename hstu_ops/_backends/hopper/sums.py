"""The inner loops: a warpgroup's 64 held rows against a run of streamed tiles, on asynchronous wgmma."""

from typing import NamedTuple

from ..common.activation import silu_and_slope
from ..common.mask import hide_unseen
from ..common.scale import PER_ROW, query_factors
from ..common.walk import Walk, needs_mask, tile_at
from .compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .plan import WORKER_ROWS, Job, Pass
from .ring import Ring, release, take


class Run(NamedTuple):
    """Steps [first, end) of the streamed walk, as one worker meets them."""

    stream: Ring
    streamed: Walk
    own: Walk  # says which tiles this worker must mask
    first: gl.tensor
    end: gl.tensor
    position: gl.tensor  # of the worker's first row in the sequence
    factor: gl.tensor  # what per-row scales are divided by


@gluon.constexpr_function
def sum_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_layout(columns: int) -> gl.DotOperandLayout:
    """Layout of the left operand of a product that has this many columns."""
    return gl.DotOperandLayout(0, sum_layout(columns), 2)


@gluon.jit
def zero_sum(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WORKER_ROWS, COLUMNS], gl.float32, sum_layout(COLUMNS))


@gluon.jit
def sum_weights(
    total: gl.tensor,
    held: gl.base_value,
    turn: gl.tensor,
    job: Job,
    work: Pass,
    run: Run,
    HOLDS_KEYS: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    """Add up out or dv. Each step issues its own scores together with the sum of the step before."""
    stream = run.stream
    scores = warpgroup_mma_wait(0, [_start_products(held, take(stream, turn), S)])
    release(stream, turn)
    weights = _as_left(_activate(scores, run.first, job, work, run, HOLDS_KEYS, S)[0], held.dtype, S)
    for step in range(run.first + 1, run.end):
        pending = _start_products(held, take(stream, turn + 2), S)
        summing = warpgroup_mma(weights, take(stream, turn + 1), total, is_async=True)
        if S.overlap:
            scores = warpgroup_mma_wait(1, [pending])
            release(stream, turn + 2)
            next_weights = _activate(scores, step, job, work, run, HOLDS_KEYS, S)[0]
            total, weights = warpgroup_mma_wait(0, [summing, weights])
            release(stream, turn + 1)
        else:
            scores, total, weights = warpgroup_mma_wait(0, [pending, summing, weights])
            release(stream, turn + 2)
            release(stream, turn + 1)
            next_weights = _activate(scores, step, job, work, run, HOLDS_KEYS, S)[0]
        weights = _as_left(next_weights, held.dtype, S)
        turn += 2
    summing = warpgroup_mma(weights, take(stream, turn + 1), total, is_async=True)
    total, weights = warpgroup_mma_wait(0, [summing, weights])
    release(stream, turn + 1)
    return total


@gluon.jit
def sum_gradients(
    totals: gl.tuple,
    held: gl.tuple,
    turn: gl.tensor,
    job: Job,
    work: Pass,
    run: Run,
    HOLDS_KEYS: gl.constexpr,
    S: gl.constexpr,
) -> tuple:
    """Add up dq or dk, and dv beside it if there are two totals."""
    stream = run.stream
    dtype: gl.constexpr = held[0].dtype
    for step in range(run.first, run.end):
        scored = take(stream, turn)
        pending_scores = _start_products(held[0], scored, S)
        weighted = take(stream, turn + 1)
        pending_dweights = _start_products(held[1], weighted, S)
        weights, slope = _activate(warpgroup_mma_wait(1, [pending_scores]), step, job, work, run, HOLDS_KEYS, S)
        if len(totals) == 2:
            weights = _as_left(weights, dtype, S)
            summing_dv = warpgroup_mma(weights, weighted, totals[1], is_async=True)
            dscores = _as_left(warpgroup_mma_wait(1, [pending_dweights]) * slope, dtype, S)
            summing = warpgroup_mma(dscores, scored, totals[0], is_async=True)
            total, dv, dscores, weights = warpgroup_mma_wait(0, [summing, summing_dv, dscores, weights])
            release(stream, turn + 1)
            totals = (total, dv)
        else:
            dscores = _as_left(warpgroup_mma_wait(0, [pending_dweights]) * slope, dtype, S)
            summing = warpgroup_mma(dscores, scored, totals[0], is_async=True)
            release(stream, turn + 1)
            total, dscores = warpgroup_mma_wait(0, [summing, dscores])
            totals = (total,)
        release(stream, turn)
        turn += 2
    return totals


@gluon.jit
def _start_products(held: gl.base_value, streamed: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.base_value:
    return warpgroup_mma(held, streamed.permute([1, 0]), zero_sum(S.step), use_acc=False, is_async=True)


@gluon.jit
def _as_left(x: gl.tensor, dtype: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(dtype), left_layout(S.width), assert_trivial=True)


@gluon.jit
def _activate(
    scores: gl.tensor, step: gl.tensor, job: Job, work: Pass, run: Run, HOLDS_KEYS: gl.constexpr, S: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    at = tile_at(run.streamed, step)
    held = (run.position + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, sum_layout(S.step))))[:, None]
    streamed = (at * S.step + gl.arange(0, S.step, gl.SliceLayout(0, sum_layout(S.step))))[None, :]
    # With the tanh inside the branches, ptxas cannot move the next wgmma wait ahead of it.
    if needs_mask(run.own, at):
        i, j = (streamed, held) if HOLDS_KEYS else (held, streamed)
        weights, slope = silu_and_slope(hide_unseen(scores * job.half_alpha, work.sight, i, j), True)
    else:
        weights, slope = silu_and_slope(scores * job.half_alpha, True)
    if HOLDS_KEYS and S.scale == PER_ROW:
        relative = query_factors(job.scale, work.tile, streamed, S.scale) * (1.0 / run.factor)
        weights *= relative
        slope *= relative
    return weights, slope
