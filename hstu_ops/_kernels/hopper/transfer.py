"""The warps that move tiles: one loader, which also takes the next work item, and a storer for each worker."""

from hstu_ops._kernels.masks.blocks import tile_at
from hstu_ops._kernels.runtime.descriptor import coordinates
from hstu_ops._kernels.schedule.paging import page_at, pages_of
from hstu_ops._kernels.schedule.table import Tile, count_items, read_item

from .compat import gl, gluon, mbarrier, reinterpret, tma_load, tma_store, tma_store_wait
from .mailbox import post
from .plan import Item, Job, Pass, first_row, run_passes, streamed_walk
from .queue import first_claim, next_claim
from .ring import Ring, at_turn, claim, release, wait_turn


@gluon.jit
def loader(
    pipes: gl.tuple, mailbox: Ring, job: Job, table: gl.tensor, counters: gl.tensor, heads: gl.tensor, S: gl.constexpr
) -> None:
    items = count_items(table, heads)
    turns = (0, 0, 0)
    posted = 0
    claimed = first_claim(counters, items, S)
    while claimed.number < items:
        # Tiles with the most work go first: the last rows for queries, the first for keys.
        item = Item(read_item(table, claimed.number, heads, claimed.for_keys != 0), claimed.for_keys)
        post(mailbox, posted, item)
        posted += 1
        turns = run_passes(_load_pass, pipes, turns, job, item, 0, S)
        # Claimed as late as possible, so that items go to the processors that are really free.
        claimed = next_claim(counters, items, claimed, S)
    # A tile with no queries ends the other warps.
    post(mailbox, posted, Item(Tile(0, 0, 0, 0, 0, 0, 0, 0, 0), 0))


@gluon.jit
def _load_pass(pipes: gl.tuple, turns: gl.tuple, job: Job, work: Pass, SIDE: gl.constexpr, S: gl.constexpr) -> tuple:
    stream, held0, held1 = pipes
    turn, turn0, turn1 = turns
    turn0 = _load_held(held0, turn0, work, 0)
    turn1 = _load_held(held1, turn1, work, 1)
    walk, steps = streamed_walk(work, S)
    tile = work.tile
    if S.page:
        pages = pages_of(job.paging, tile.sequence)
    for member in range(S.heads_per_key if S.holds_keys else 1):
        head = work.head * S.heads_per_key + member if S.holds_keys else work.head // S.heads_per_key
        for step in range(steps):
            row = tile_at(walk, step) * S.step
            for index in gl.static_range(2):
                if S.page:
                    _load_pages(stream, turn + index, work.streamed[index], pages, job, tile.length, head, row, S)
                else:
                    _load(stream, turn + index, work.streamed[index], coordinates(tile.start, tile.length, head, row))
            turn += 2
    return turn, turn0, turn1


@gluon.jit
def _load_held(held: Ring, turn: gl.tensor, work: Pass, SIDE: gl.constexpr) -> gl.tensor:
    tile = work.tile
    row = first_row(tile, SIDE)
    if row < tile.queries:
        for index in gl.static_range(len(work.held)):
            _load(held, turn + index, work.held[index], coordinates(tile.query_start, tile.queries, work.head, row))
        turn += len(work.held)
    return turn


@gluon.jit
def _load(ring: Ring, turn: gl.tensor, descriptor: gl.base_value, where: gl.tuple) -> None:
    slot = claim(ring, turn)
    full = at_turn(ring.full, turn)
    mbarrier.expect(full, descriptor.block_type.nbytes)
    tma_load(descriptor, where, full, _as_block(slot, descriptor))


@gluon.jit
def _load_pages(
    ring: Ring,
    turn: gl.tensor,
    descriptor: gl.base_value,
    pages: gl.tensor,
    job: Job,
    length: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Fill a slot from pieces that each lie in one page. A slot is laid out in strips of the pieces' columns."""
    ROWS: gl.constexpr = descriptor.block_type.shape[3]
    COLUMNS: gl.constexpr = descriptor.block_type.shape[4]
    DOWN: gl.constexpr = S.step // ROWS
    ACROSS: gl.constexpr = S.width // COLUMNS
    page_ids = ()  # type: gl.tuple
    for down in gl.static_range(DOWN):
        page_ids += (page_at(pages, row + down * ROWS, length, S.page).to(gl.int32),)
    pieces = reinterpret(claim(ring, turn), descriptor.dtype, [ACROSS * DOWN, ROWS, COLUMNS], ring.slots.layout)
    full = at_turn(ring.full, turn)
    mbarrier.expect(full, ACROSS * DOWN * descriptor.block_type.nbytes)
    for down in gl.static_range(DOWN):
        first = row + down * ROWS
        # Rows past the sequence's end read as zeros, whatever the page's last owner left there.
        filled = gl.minimum(gl.maximum(length - first, 0), ROWS)
        where = coordinates(page_ids[down] * job.page_stride + first % S.page, filled, head, 0)
        for across in gl.static_range(ACROSS):
            piece = _as_block(pieces.index(across * DOWN + down), descriptor)
            tma_load(descriptor, where[:4] + (across * COLUMNS,), full, piece)  # noqa: RUF005


@gluon.jit
def store_pass(
    pipes: gl.tuple, turn: gl.tensor, job: Job, work: Pass, SIDE: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Store a worker's results from its held slots, and hand those back to the loader."""
    held, finished = pipes
    tile = work.tile
    row = first_row(tile, SIDE)
    if row < tile.queries:
        where = coordinates(tile.query_start, tile.queries, work.head, row)
        for index in gl.static_range(len(work.held)):
            wait_turn(finished, turn + index)
            if index < len(work.results):
                result = work.results[index]
                tma_store(result, where, _as_block(at_turn(held.slots, turn + index), result))
                tma_store_wait(0)
            release(held, turn + index)
        turn += len(work.held)
    return turn


@gluon.jit
def _as_block(slot: gl.shared_memory_descriptor, descriptor: gl.base_value) -> gl.shared_memory_descriptor:
    return reinterpret(slot, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)
