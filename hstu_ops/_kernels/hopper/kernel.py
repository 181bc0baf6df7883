"""The persistent, warp-specialised kernel, forward and backward: two workers, a loader and two storers."""

from hstu_ops._kernels.masks.hstu import Rule
from hstu_ops._kernels.runtime.launcher import launcher
from hstu_ops._kernels.schedule.paging import Paging
from hstu_ops._kernels.score.scale import Scale

from .compat import fence_async_shared, gl, gluon
from .mailbox import make_mailbox, receive
from .plan import WORKER_ROWS, Job, run_passes
from .ring import Ring, make_barriers, make_ring
from .transfer import loader, store_pass
from .worker import compute_pass


@gluon.jit
def _follow(
    role: gl.constexpr,
    pipes: gl.tuple,
    mailbox: Ring,
    job: Job,
    TURNS: gl.constexpr,
    SIDE: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Play a role in every item that the loader posts."""
    turns = (0, 0) if TURNS == 2 else 0
    received = 0
    item = receive(mailbox, received)
    while item.tile.queries > 0:
        turns = run_passes(role, pipes, turns, job, item, SIDE, S)
        received += 1
        item = receive(mailbox, received)


@gluon.jit
def _worker(pipes: gl.tuple, mailbox: Ring, job: Job, SIDE: gl.constexpr, S: gl.constexpr) -> None:
    _follow(compute_pass, pipes, mailbox, job, 2, SIDE, S)


@gluon.jit
def _storer(pipes: gl.tuple, mailbox: Ring, job: Job, SIDE: gl.constexpr, S: gl.constexpr) -> None:
    _follow(store_pass, pipes, mailbox, job, 1, SIDE, S)


@gluon.jit
def _tile_ring(
    dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> Ring:
    slots = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, WIDTH], gl.NVMMASharedLayout(128, 16, rank=2))
    return make_ring(slots, READERS)


@launcher(gluon.jit)
def attention_kernel(
    table: gl.tensor,
    counter: gl.tensor,
    scales: gl.tensor,
    terms: gl.tuple,
    page_ids: gl.tensor,
    page_offsets: gl.tensor,
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out_or_dout: gl.base_value,
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    causal: gl.int32,
    window: gl.int32,
    full_rows: gl.int32,
    prefix: gl.int32,
    group: gl.int32,
    heads: gl.int32,
    page_stride: gl.int32,
    half_alpha: gl.float32,
    constant_scale: gl.float32,
    S: gl.constexpr,
) -> None:
    rule = Rule(causal, window, full_rows, prefix, group)
    # A tuple that goes to other warps cannot hold None.
    scale = Scale(table if scales is None else scales, constant_scale)
    paging = Paging(page_ids, page_offsets) if S.page else Paging(table, table)
    shared = (rule, scale, half_alpha, paging, page_stride, () if terms is None else terms)
    if S.backward:
        job = Job((q, k, v, out_or_dout), (dq, dk, dv), *shared)
    else:
        job = Job((q, k, v), (out_or_dout,), *shared)

    stream = _tile_ring(q.dtype, S.stream_slots, S.step, S.width, 2)
    held0 = _tile_ring(q.dtype, S.held_slots, WORKER_ROWS, S.width, 1)
    held1 = _tile_ring(q.dtype, S.held_slots, WORKER_ROWS, S.width, 1)
    finished0 = make_barriers(S.held_slots, 1)
    finished1 = make_barriers(S.held_slots, 1)
    mailbox = make_mailbox(4)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_worker, ((stream, held0, finished0), mailbox, job, gl.constexpr(0), S)),
            (_worker, ((stream, held1, finished1), mailbox, job, gl.constexpr(1), S)),
            (loader, ((stream, held0, held1), mailbox, job, table, counter, heads, S)),
            (_storer, ((held0, finished0), mailbox, job, gl.constexpr(0), S)),
            (_storer, ((held1, finished1), mailbox, job, gl.constexpr(1), S)),
        ],
        [4, 1, 1, 1],
        [S.worker_registers, S.transfer_registers, S.transfer_registers, S.transfer_registers],
    )
