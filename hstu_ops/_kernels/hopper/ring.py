"""A ring of shared-memory slots between warps. Each side counts the slots it has used, and passes that `turn`."""

from typing import NamedTuple

from .compat import gl, gluon, mbarrier


class Ring(NamedTuple):
    slots: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(slots: gl.shared_memory_descriptor, READERS: gl.constexpr) -> Ring:
    return Ring(slots, make_barriers(slots.shape[0], 1), make_barriers(slots.shape[0], READERS))


@gluon.jit
def at_turn(items: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """The slot or barrier that a turn uses."""
    return items.index((turn.to(gl.uint32) % items.shape[0]).to(gl.int32))


@gluon.jit
def wait_turn(barriers: gl.shared_memory_descriptor, turn: gl.tensor, LAPS_BACK: gl.constexpr = 0) -> None:
    lap = (turn.to(gl.uint32) // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(at_turn(barriers, turn), (lap ^ LAPS_BACK) & 1)


@gluon.jit
def claim(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the slot may be written. On the first lap that is at once."""
    wait_turn(ring.free, turn, 1)
    return at_turn(ring.slots, turn)


@gluon.jit
def take(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the slot may be read."""
    wait_turn(ring.full, turn)
    return at_turn(ring.slots, turn)


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(at_turn(ring.free, turn))


@gluon.jit
def pass_over(ring: Ring, turn: gl.tensor, end: gl.tensor) -> None:
    """Release slots unread. The wait keeps a release from counting towards the lap before."""
    for unread in range(turn, end):
        take(ring, unread)
        release(ring, unread)
