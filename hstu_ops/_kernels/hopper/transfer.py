"""The warps that move tiles: one producer, which also takes the next work item, and a storer for each consumer."""

from hstu_ops._kernels.masks.blocks import block_at
from hstu_ops._kernels.runtime.descriptor import coordinates
from hstu_ops._kernels.schedule.paging import page_at, pages_of
from hstu_ops._kernels.schedule.table import Tile, count_items, read_item
from hstu_ops._private_apis.gluon import gl, gluon, mbarrier, reinterpret, tma_load, tma_store, tma_store_wait

from .mailbox import post
from .passes import Item, Job, Pass, first_row, run_passes, streamed_blocks
from .pipeline import Pipeline, acquire, release, stage_of, wait_phase
from .queue import first_claim, next_claim


@gluon.jit
def producer(
    pipes: gl.tuple,
    mailbox: Pipeline,
    job: Job,
    table: gl.tensor,
    counters: gl.tensor,
    heads: gl.tensor,
    T: gl.constexpr,
) -> None:
    items = count_items(table, heads)
    counts = (0, 0, 0)
    posted = 0
    claimed = first_claim(counters, items, T)
    while claimed.number < items:
        # Tiles with the most work go first: the last rows for queries, the first for keys.
        item = Item(read_item(table, claimed.number, heads, claimed.for_keys != 0), claimed.for_keys)
        post(mailbox, posted, item)
        posted += 1
        counts = run_passes(_load_pass, pipes, counts, job, item, 0, T)
        # Claimed as late as possible, so that items go to the SMs that are really free.
        claimed = next_claim(counters, items, claimed, T)
    # A tile with no queries ends the other warps.
    post(mailbox, posted, Item(Tile(0, 0, 0, 0, 0, 0, 0, 0, 0), 0))


@gluon.jit
def _load_pass(pipes: gl.tuple, counts: gl.tuple, job: Job, work: Pass, SIDE: gl.constexpr, T: gl.constexpr) -> tuple:
    stream, held0, held1 = pipes
    count, count0, count1 = counts
    count0 = _load_held(held0, count0, work, 0)
    count1 = _load_held(held1, count1, work, 1)
    blocks, steps = streamed_blocks(work, T)
    tile = work.tile
    if T.page:
        pages = pages_of(job.paging, tile.sequence)
    for member in range(T.heads_per_key if T.holds_keys else 1):
        head = work.head * T.heads_per_key + member if T.holds_keys else work.head // T.heads_per_key
        for step in range(steps):
            row = block_at(blocks, step) * T.block_n
            for index in gl.static_range(2):
                if T.page:
                    _load_pages(stream, count + index, work.streamed[index], pages, job, tile.length, head, row, T)
                else:
                    _load(stream, count + index, work.streamed[index], coordinates(tile.start, tile.length, head, row))
            count += 2
    return count, count0, count1


@gluon.jit
def _load_held(held: Pipeline, count: gl.tensor, work: Pass, SIDE: gl.constexpr) -> gl.tensor:
    tile = work.tile
    row = first_row(tile, SIDE)
    if row < tile.queries:
        for index in gl.static_range(len(work.held)):
            _load(held, count + index, work.held[index], coordinates(tile.query_start, tile.queries, work.head, row))
        count += len(work.held)
    return count


@gluon.jit
def _load(pipeline: Pipeline, count: gl.tensor, descriptor: gl.base_value, where: gl.tuple) -> None:
    stage = acquire(pipeline, count)
    full = stage_of(pipeline.full, count)
    mbarrier.expect(full, descriptor.block_type.nbytes)
    tma_load(descriptor, where, full, _as_block(stage, descriptor))


@gluon.jit
def _load_pages(
    pipeline: Pipeline,
    count: gl.tensor,
    descriptor: gl.base_value,
    pages: gl.tensor,
    job: Job,
    length: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    T: gl.constexpr,
) -> None:
    """Fill a stage from pieces that each lie in one page. A stage is laid out in strips of the pieces' columns."""
    ROWS: gl.constexpr = descriptor.block_type.shape[3]
    COLUMNS: gl.constexpr = descriptor.block_type.shape[4]
    DOWN: gl.constexpr = T.block_n // ROWS
    ACROSS: gl.constexpr = T.width // COLUMNS
    page_ids = ()  # type: gl.tuple
    for down in gl.static_range(DOWN):
        page_ids += (page_at(pages, row + down * ROWS, length, T.page).to(gl.int32),)
    pieces = reinterpret(
        acquire(pipeline, count), descriptor.dtype, [ACROSS * DOWN, ROWS, COLUMNS], pipeline.stages.layout
    )
    full = stage_of(pipeline.full, count)
    mbarrier.expect(full, ACROSS * DOWN * descriptor.block_type.nbytes)
    for down in gl.static_range(DOWN):
        first = row + down * ROWS
        # Rows past the sequence's end read as zeros, whatever the page's last owner left there.
        filled = gl.minimum(gl.maximum(length - first, 0), ROWS)
        where = coordinates(page_ids[down] * job.page_stride + first % T.page, filled, head, 0)
        for across in gl.static_range(ACROSS):
            piece = _as_block(pieces.index(across * DOWN + down), descriptor)
            tma_load(descriptor, where[:4] + (across * COLUMNS,), full, piece)  # noqa: RUF005


@gluon.jit
def store_pass(
    pipes: gl.tuple, count: gl.tensor, job: Job, work: Pass, SIDE: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Store a consumer's results from its held stages, and hand those back to the producer."""
    held, finished = pipes
    tile = work.tile
    row = first_row(tile, SIDE)
    if row < tile.queries:
        where = coordinates(tile.query_start, tile.queries, work.head, row)
        for index in gl.static_range(len(work.held)):
            wait_phase(finished, count + index)
            if index < len(work.results):
                result = work.results[index]
                tma_store(result, where, _as_block(stage_of(held.stages, count + index), result))
                tma_store_wait(0)
            release(held, count + index)
        count += len(work.held)
    return count


@gluon.jit
def _as_block(stage: gl.shared_memory_descriptor, descriptor: gl.base_value) -> gl.shared_memory_descriptor:
    return reinterpret(stage, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)
