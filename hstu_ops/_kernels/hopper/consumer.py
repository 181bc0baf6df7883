"""One consumer warpgroup's part in a pass."""

from hstu_ops._kernels.masks.blocks import block_at, count_steps, steps_before
from hstu_ops._kernels.score.scale import gradient_gain, key_factor, query_factors
from hstu_ops._private_apis.gluon import fence_async_shared, gl, gluon, mbarrier

from .mainloop import Run, accumulator_layout, sum_gradients, sum_weights, sum_weights_overlapped, zero_accumulator
from .passes import CONSUMER_ROWS, Job, Pass, blocks_from, first_row, streamed_blocks
from .pipeline import skip, stage_of, wait_full


@gluon.jit
def compute_pass(pipes: gl.tuple, counts: gl.tuple, job: Job, work: Pass, SIDE: gl.constexpr, T: gl.constexpr) -> tuple:
    stream, held, finished = pipes
    stream_count, held_count = counts
    tile = work.tile
    members: gl.constexpr = T.heads_per_key if T.holds_keys else 1
    streamed, steps = streamed_blocks(work, T)
    row = first_row(tile, SIDE)
    if row < tile.queries:
        own = blocks_from(work, row, CONSUMER_ROWS, T)
        # Tiles at either end of the stream may be for the other consumer alone.
        first = steps_before(streamed, block_at(own, 0))
        end = steps_before(streamed, block_at(own, count_steps(own) - 1) + 1)
        if T.holds_keys:
            columns = gl.arange(0, T.block_n, gl.BlockedLayout([1], [32], [4], [0]))
            factor = key_factor(job.scale, tile, streamed, columns, T.scale, held.stages.dtype)
        else:
            rows = row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, accumulator_layout(T.width)))
            factor = query_factors(job.scale, tile, rows[:, None], T.scale)
        gain = gradient_gain(factor, job.half_alpha, held.stages.dtype) if len(work.held) == 2 else 1.0
        position = tile.length - tile.queries + row

        for index in gl.static_range(len(work.held)):
            wait_full(held, held_count + index)
        totals = (zero_accumulator(T.width), zero_accumulator(T.width))[: len(work.results)]
        for member in range(gl.where(steps > 0, members, 0)):
            head = work.head * members + member
            run = Run(held, held_count, stream, streamed, own, first, end, position, factor, head)
            count = stream_count + 2 * steps * member
            skip(stream, count, count + 2 * first)
            if len(work.held) == 2:
                totals = sum_gradients(totals, count + 2 * first, job, work, run, T)
            elif T.ctas_per_sm > 1 or T.has_terms:
                totals = (sum_weights(totals[0], count + 2 * first, job, work, run, T),)
            else:
                totals = (sum_weights_overlapped(totals[0], count + 2 * first, job, work, run, T),)
            skip(stream, count + 2 * end, count + 2 * steps)

        for index in gl.static_range(len(totals)):
            # With two held tiles, the first result is a gradient through the scores.
            scaled = totals[index] * (factor / gain * job.half_alpha if index + 1 < len(work.held) else factor)
            stage_of(held.stages, held_count + index).store(scaled.to(held.stages.dtype))
        fence_async_shared()
        for index in gl.static_range(len(work.held)):
            mbarrier.arrive(stage_of(finished, held_count + index))
        held_count += len(work.held)
    else:
        skip(stream, stream_count, stream_count + 2 * steps * members)
    return stream_count + 2 * steps * members, held_count
