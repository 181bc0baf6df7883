"""The ring through which the loader tells the other warps which item comes next."""

from hstu_ops._kernels.schedule.table import Tile

from .compat import gl, gluon, mbarrier
from .plan import Item
from .ring import Ring, at_turn, claim, make_ring, release, take

_SLOTS = gl.constexpr(4)
_WORDS = gl.constexpr(16)
_TILE_WORDS = gl.constexpr(len(Tile._fields))


@gluon.jit
def make_mailbox(READERS: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(gl.int32, [_SLOTS, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return make_ring(slots, READERS)


@gluon.jit
def post(mailbox: Ring, turn: gl.tensor, item: Item) -> None:
    index = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    words = gl.where(index == _TILE_WORDS, item.for_keys, index)
    for field in gl.static_range(_TILE_WORDS):
        words = gl.where(index == field, item.tile[field], words)
    claim(mailbox, turn).store(words)
    mbarrier.arrive(at_turn(mailbox.full, turn))


@gluon.jit
def receive(mailbox: Ring, turn: gl.tensor) -> Item:
    words = take(mailbox, turn).load(gl.BlockedLayout([_WORDS], [32], [gl.num_warps()], [0]))
    release(mailbox, turn)
    tile = Tile(
        _word(words, 0),
        _word(words, 1),
        _word(words, 2),
        _word(words, 3),
        _word(words, 4),
        _word(words, 5),
        _word(words, 6),
        _word(words, 7),
        _word(words, 8),
    )
    return Item(tile, _word(words, _TILE_WORDS))


@gluon.jit
def _word(words: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    # Every thread holds all the words, so this compiles to nothing.
    return gl.sum(gl.where(gl.arange(0, _WORDS, words.type.layout) == INDEX, words, 0), 0)
