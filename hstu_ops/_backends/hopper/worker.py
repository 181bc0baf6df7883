"""One worker warpgroup's part in a pass."""

from ..common.scale import key_factor, query_factors
from ..common.walk import steps_before, steps_of, tile_at
from .compat import fence_async_shared, gl, gluon, mbarrier
from .plan import WORKER_ROWS, Job, Pass, first_row, streamed_walk, walk_from
from .ring import Ring, at_turn, pass_over, take
from .sums import Run, left_layout, sum_gradients, sum_layout, sum_weights, zero_sum


@gluon.jit
def compute_pass(
    pipes: gl.tuple, turns: gl.tuple, job: Job, work: Pass, HOLDS_KEYS: gl.constexpr, SIDE: gl.constexpr, S: gl.constexpr
) -> tuple:
    stream, held, finished = pipes
    stream_turn, held_turn = turns
    tile = work.tile
    members: gl.constexpr = S.heads_per_key if HOLDS_KEYS else 1
    streamed, steps = streamed_walk(work, HOLDS_KEYS, S)
    row = first_row(tile, SIDE)
    if row < tile.queries:
        own = walk_from(work, row, WORKER_ROWS, HOLDS_KEYS, S)
        # Tiles at either end of the stream may be for the other worker alone.
        first = steps_before(streamed, tile_at(own, 0))
        end = steps_before(streamed, tile_at(own, steps_of(own) - 1) + 1)
        if HOLDS_KEYS:
            lanes = gl.arange(0, S.step, gl.BlockedLayout([1], [32], [4], [0]))
            factor = key_factor(job.scale, tile, streamed, lanes, S.scale, work.held[0].dtype)
        else:
            rows = row + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, sum_layout(S.width)))
            factor = query_factors(job.scale, tile, rows[:, None], S.scale)
        run = Run(stream, streamed, own, first, end, tile.length - tile.queries + row, factor)

        operands = _take_held(held, held_turn, work, S)
        totals = (zero_sum(S.width), zero_sum(S.width)) if len(work.results) == 2 else (zero_sum(S.width),)
        if steps > 0:
            for member in range(members):
                turn = stream_turn + 2 * steps * member
                pass_over(stream, turn, turn + 2 * first)
                if len(work.held) == 1:
                    totals = (sum_weights(totals[0], operands[0], turn + 2 * first, job, work, run, HOLDS_KEYS, S),)
                else:
                    totals = sum_gradients(totals, operands, turn + 2 * first, job, work, run, HOLDS_KEYS, S)
                pass_over(stream, turn + 2 * end, turn + 2 * steps)

        for index in gl.static_range(len(work.held)):
            if index < len(work.results):
                # Of two held tiles, the first one's result is a gradient through the scores.
                scaled = factor * job.half_alpha if index + 1 < len(work.held) else factor
                at_turn(held.slots, held_turn + index).store((totals[index] * scaled).to(held.slots.dtype))
                fence_async_shared()
            mbarrier.arrive(at_turn(finished, held_turn + index))
        held_turn += len(work.held)
    else:
        pass_over(stream, stream_turn, stream_turn + 2 * steps * members)
    return stream_turn + 2 * steps * members, held_turn


@gluon.jit
def _take_held(held: Ring, turn: gl.tensor, work: Pass, S: gl.constexpr) -> tuple:
    operands = ()
    for index in gl.static_range(len(work.held)):
        slot = take(held, turn + index)
        if S.in_registers and (len(work.results) == 1 or S.width == 64):
            operands = operands + (slot.load(left_layout(S.step)),)  # noqa: RUF005 (Triton cannot unpack here)
        else:
            operands = operands + (slot,)  # noqa: RUF005
    return operands
