"""One worker warpgroup's part in a pass."""

from hstu_ops._kernels.masks.blocks import steps_before, steps_of, tile_at
from hstu_ops._kernels.score.scale import key_factor, query_factors

from .compat import fence_async_shared, gl, gluon, mbarrier
from .plan import WORKER_ROWS, Job, Pass, first_row, streamed_walk, walk_from
from .ring import at_turn, pass_over, take
from .sums import Run, sum_gradients, sum_layout, sum_weights, sum_weights_overlapped, zero_sum


@gluon.jit
def compute_pass(pipes: gl.tuple, turns: gl.tuple, job: Job, work: Pass, SIDE: gl.constexpr, S: gl.constexpr) -> tuple:
    stream, held, finished = pipes
    stream_turn, held_turn = turns
    tile = work.tile
    members: gl.constexpr = S.heads_per_key if S.holds_keys else 1
    streamed, steps = streamed_walk(work, S)
    row = first_row(tile, SIDE)
    if row < tile.queries:
        own = walk_from(work, row, WORKER_ROWS, S)
        # Tiles at either end of the stream may be for the other worker alone.
        first = steps_before(streamed, tile_at(own, 0))
        end = steps_before(streamed, tile_at(own, steps_of(own) - 1) + 1)
        if S.holds_keys:
            lanes = gl.arange(0, S.step, gl.BlockedLayout([1], [32], [4], [0]))
            factor = key_factor(job.scale, tile, streamed, lanes, S.scale, held.slots.dtype)
        else:
            rows = row + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, sum_layout(S.width)))
            factor = query_factors(job.scale, tile, rows[:, None], S.scale)
        position = tile.length - tile.queries + row

        for index in gl.static_range(len(work.held)):
            take(held, held_turn + index)
        totals = (zero_sum(S.width), zero_sum(S.width))[: len(work.results)]
        for member in range(gl.where(steps > 0, members, 0)):
            head = work.head * members + member
            run = Run(held, held_turn, stream, streamed, own, first, end, position, factor, head)
            turn = stream_turn + 2 * steps * member
            pass_over(stream, turn, turn + 2 * first)
            if len(work.held) == 2:
                totals = sum_gradients(totals, turn + 2 * first, job, work, run, S)
            elif S.residents > 1 or S.has_terms:
                totals = (sum_weights(totals[0], turn + 2 * first, job, work, run, S),)
            else:
                totals = (sum_weights_overlapped(totals[0], turn + 2 * first, job, work, run, S),)
            pass_over(stream, turn + 2 * end, turn + 2 * steps)

        for index in gl.static_range(len(totals)):
            # With two held tiles, the first result is a gradient through the scores.
            scaled = totals[index] * (factor * job.half_alpha if index + 1 < len(work.held) else factor)
            at_turn(held.slots, held_turn + index).store(scaled.to(held.slots.dtype))
        fence_async_shared()
        for index in gl.static_range(len(work.held)):
            mbarrier.arrive(at_turn(finished, held_turn + index))
        held_turn += len(work.held)
    else:
        pass_over(stream, stream_turn, stream_turn + 2 * steps * members)
    return stream_turn + 2 * steps * members, held_turn
