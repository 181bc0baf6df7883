"""The inner loops: a warpgroup's 64 held rows against a run of streamed tiles, on asynchronous wgmma."""

from typing import NamedTuple

from ..common.activation import silu_and_excess
from ..common.mask import hide_unseen
from ..common.scale import PER_ROW, query_factors
from ..common.walk import Walk, needs_mask, tile_at
from .compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .plan import WORKER_ROWS, Job, Pass
from .ring import Ring, at_turn, release, take


class Run(NamedTuple):
    """Steps [first, end) of the streamed walk, as one worker meets them."""

    held: Ring
    held_turn: gl.tensor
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


@gluon.jit
def zero_sum(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WORKER_ROWS, COLUMNS], gl.float32, sum_layout(COLUMNS))


@gluon.jit
def sum_weights_overlapped(
    total: gl.tensor, turn: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr
) -> gl.tensor:
    """Add up out or dv. Each step finds its weights while the tensor cores sum those of the step before."""
    stream = run.stream
    scores = warpgroup_mma_wait(0, [_start_products(0, turn, run.first, run, S)])
    release(stream, turn)
    weights = _as_left(_weigh(scores, run.first, job, work, run, S), run, S)
    for step in range(run.first + 1, run.end):
        pending = _start_products(0, turn + 2, step, run, S)
        summing = warpgroup_mma(weights, take(stream, turn + 1), total, is_async=True)
        scores = warpgroup_mma_wait(1, [pending])
        release(stream, turn + 2)
        next_weights = _weigh(scores, step, job, work, run, S)
        total, weights = warpgroup_mma_wait(0, [summing, weights])
        release(stream, turn + 1)
        weights = _as_left(next_weights, run, S)
        turn += 2
    summing = warpgroup_mma(weights, take(stream, turn + 1), total, is_async=True)
    total, weights = warpgroup_mma_wait(0, [summing, weights])
    release(stream, turn + 1)
    return total


@gluon.jit
def sum_weights(total: gl.tensor, turn: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    """Add up out in few registers, for when a second program on the processor fills the waits."""
    stream = run.stream
    for step in range(run.first, run.end):
        scores = warpgroup_mma_wait(0, [_start_products(0, turn, step, run, S)])
        weights = _as_left(_weigh(scores, step, job, work, run, S), run, S)
        summing = warpgroup_mma(weights, take(stream, turn + 1), total, is_async=True)
        release(stream, turn)
        total, weights = warpgroup_mma_wait(0, [summing, weights])
        release(stream, turn + 1)
        turn += 2
    return total


@gluon.jit
def sum_gradients(totals: gl.tuple, turn: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> gl.tuple:
    """Add up dq or dk, and dv beside it if there are two totals."""
    stream = run.stream
    for step in range(run.first, run.end):
        pending_scores = _start_products(0, turn, step, run, S)
        pending_dweights = _start_products(1, turn + 1, step, run, S)
        at = tile_at(run.streamed, step)
        weights, excess = _activate(warpgroup_mma_wait(1, [pending_scores]), at, job, work, run, S)
        if len(totals) == 2:
            weights = _as_left(weights, run, S)
            summing_dv = warpgroup_mma(weights, at_turn(stream.slots, turn + 1), totals[1], is_async=True)
        dweights = _scale_rows(warpgroup_mma_wait(len(totals) - 1, [pending_dweights]), at, job, work, run, S)
        dscores = _as_left(gl.fma(dweights, excess, dweights), run, S)
        summing = warpgroup_mma(dscores, at_turn(stream.slots, turn), totals[0], is_async=True)
        if len(totals) == 2:
            totals = warpgroup_mma_wait(0, [summing, summing_dv, dscores, weights])[:2]
            release(stream, turn + 1)
        else:
            release(stream, turn + 1)
            totals = warpgroup_mma_wait(0, [summing, dscores])[:1]
        release(stream, turn)
        turn += 2
    return totals


@gluon.jit
def _start_products(INDEX: gl.constexpr, turn: gl.tensor, step: gl.tensor, run: Run, S: gl.constexpr) -> gl.base_value:
    """Wait for a streamed tile, and multiply a held one with it.

    Held tiles stay in shared memory: ptxas can overwrite a wgmma operand that a loop keeps in registers.
    """
    # The shift gives zero. Without it, the slot's wgmma descriptors are kept across the loop, and spill.
    held = at_turn(run.held.slots, run.held_turn + INDEX + (step >> 30))
    return warpgroup_mma(held, take(run.stream, turn).permute([1, 0]), zero_sum(S.step), use_acc=False, is_async=True)


@gluon.jit
def _as_left(x: gl.tensor, run: Run, S: gl.constexpr) -> gl.tensor:
    left: gl.constexpr = gl.DotOperandLayout(0, sum_layout(S.width), 2)
    return gl.convert_layout(x.to(run.stream.slots.dtype), left, assert_trivial=True)


@gluon.jit
def _weigh(scores: gl.tensor, step: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    return _activate(scores, tile_at(run.streamed, step), job, work, run, S)[0]


@gluon.jit
def _activate(scores: gl.tensor, at: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> tuple:
    # With the tanh inside the branches, ptxas cannot move the next wgmma wait ahead of it.
    if needs_mask(run.own, at):
        weights, excess = silu_and_excess(_hide(scores * job.half_alpha, at, work, run, S))
    else:
        weights, excess = silu_and_excess(scores * job.half_alpha)
    return _scale_rows(weights, at, job, work, run, S), excess


@gluon.jit
def _streamed_rows(at: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return (at * S.step + gl.arange(0, S.step, gl.SliceLayout(0, sum_layout(S.step))))[None, :]


@gluon.jit
def _hide(half: gl.tensor, at: gl.tensor, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    held = (run.position + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, sum_layout(S.step))))[:, None]
    if S.holds_keys:
        half = hide_unseen(half, work.sight, _streamed_rows(at, S), held)
    else:
        half = hide_unseen(half, work.sight, held, _streamed_rows(at, S))
    return half


@gluon.jit
def _scale_rows(x: gl.tensor, at: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    """Apply per-row scales where they cannot wait for the end, because the queries are streamed."""
    if S.holds_keys and S.scale == PER_ROW:
        x *= query_factors(job.scale, work.tile, _streamed_rows(at, S), S.scale) * (1.0 / run.factor)
    return x
