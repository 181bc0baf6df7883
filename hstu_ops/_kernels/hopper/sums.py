"""The inner loops: a warpgroup's 64 held rows against a run of streamed tiles, on asynchronous wgmma."""

from typing import NamedTuple

from hstu_ops._kernels.masks.blocks import Walk, needs_mask, tile_at
from hstu_ops._kernels.masks.hstu import hide_unseen
from hstu_ops._kernels.score.activation import silu_and_excess
from hstu_ops._kernels.score.axes import Axes
from hstu_ops._kernels.score.hook import Fetched, Held, add_gradients, fetch, hold, rescore
from hstu_ops._kernels.score.scale import PER_ROW, query_factors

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
    head: gl.tensor  # of q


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
    gl.static_assert(not S.has_terms)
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
    """Add up out or dv in few registers and little code: for terms, and where a second program fills the waits."""
    stream = run.stream
    held, survey = _hold(job, work, run, S)
    for step in range(run.first, run.end):
        pending = _start_products(0, turn, step, run, S)
        at, fetched, survey = _fetch(step, held, survey, job, run, S)
        scores = warpgroup_mma_wait(0, [pending])
        weights = _as_left(_activate(_halve(scores, held, fetched, job, S), at, job, work, run, S)[0], run, S)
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
    held, survey = _hold(job, work, run, S)
    # Where the sums leave few registers, the terms borrow those of the second matmul, which then starts late.
    LATE: gl.constexpr = S.has_terms and len(totals) * S.width > 128
    for step in range(run.first, run.end):
        pending_scores = _start_products(0, turn, step, run, S)
        if not LATE:
            pending_dweights = _start_products(1, turn + 1, step, run, S)
        at, fetched, survey = _fetch(step, held, survey, job, run, S)
        half = _halve(warpgroup_mma_wait(0 if LATE else 1, [pending_scores]), held, fetched, job, S)
        if LATE:
            pending_dweights = _start_products(1, turn + 1, step, run, S)
        weights, excess = _activate(half, at, job, work, run, S)
        if len(totals) == 2:
            weights = _as_left(weights, run, S)
            summing_dv = warpgroup_mma(weights, at_turn(stream.slots, turn + 1), totals[1], is_async=True)
        dweights = _scale_rows(warpgroup_mma_wait(len(totals) - 1, [pending_dweights]), at, job, work, run, S)
        dhalf = gl.fma(dweights, excess, dweights)
        dscores = _as_left(dhalf, run, S)
        summing = warpgroup_mma(dscores, at_turn(stream.slots, turn), totals[0], is_async=True)
        if len(totals) == 2:
            totals = warpgroup_mma_wait(0, [summing, summing_dv, dscores, weights])[:2]
            release(stream, turn + 1)
        else:
            release(stream, turn + 1)
            if S.has_terms and not S.holds_keys:
                factors = 0.5 * query_factors(job.scale, work.tile, _held_rows(run, S), S.scale)
                add_gradients(dhalf * factors, job.terms, held, fetched, True)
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
def _hold(job: Job, work: Pass, run: Run, S: gl.constexpr) -> tuple:
    terms = job.terms if S.has_terms else None
    return hold(terms, work.tile, run.head, run.position, _axes(S), S.holds_keys)


@gluon.jit
def _fetch(step: gl.tensor, held: Held, survey: gl.tuple, job: Job, run: Run, S: gl.constexpr) -> tuple:
    at = tile_at(run.streamed, step)
    fetched, survey = fetch(job.terms if S.has_terms else None, held, survey, at, S.holds_keys, True)
    return at, fetched, survey


@gluon.jit
def _halve(scores: gl.tensor, held: Held, fetched: Fetched, job: Job, S: gl.constexpr) -> gl.tensor:
    return rescore(scores * job.half_alpha, job.terms if S.has_terms else None, held, fetched, S.holds_keys, True)


@gluon.jit
def _weigh(scores: gl.tensor, step: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    return _activate(scores * job.half_alpha, tile_at(run.streamed, step), job, work, run, S)[0]


@gluon.jit
def _activate(half: gl.tensor, at: gl.tensor, job: Job, work: Pass, run: Run, S: gl.constexpr) -> tuple:
    # With the tanh inside the branches, ptxas cannot move the next wgmma wait ahead of it.
    if needs_mask(run.own, at):
        weights, excess = silu_and_excess(_hide(half, at, work, run, S))
    else:
        weights, excess = silu_and_excess(half)
    return _scale_rows(weights, at, job, work, run, S), excess


@gluon.jit
def _axes(S: gl.constexpr) -> Axes:
    rows = gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, sum_layout(S.step)))
    columns = gl.arange(0, S.step, gl.SliceLayout(0, sum_layout(S.step)))
    return Axes(rows, columns, gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0])))


@gluon.jit
def _streamed_rows(at: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return (at * S.step + _axes(S).columns)[None, :]


@gluon.jit
def _held_rows(run: Run, S: gl.constexpr) -> gl.tensor:
    return (run.position + _axes(S).rows)[:, None]


@gluon.jit
def _hide(half: gl.tensor, at: gl.tensor, work: Pass, run: Run, S: gl.constexpr) -> gl.tensor:
    held = _held_rows(run, S)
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
