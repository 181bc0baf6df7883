"""How programs claim work items: an item's number, and whether it is for keys.

The backward has a queue for keys and one for queries. A program stays with one kind, because the code of both does
not fit in the instruction cache. It changes over when its queue gets too far ahead, so that whichever kind reaches a
sequence second finds it in L2. With terms on the score, all drain the keys' queue first: the code is so long that
the two kinds would also evict each other from the cache that neighbouring processors share.
"""

from typing import NamedTuple

from hstu_ops._call import SCHEDULE_FIELDS
from hstu_ops._kernels.schedule.table import COUNTER_FIELD

from .compat import gl, gluon

_HEADER_WORDS = gl.constexpr(SCHEDULE_FIELDS)
_LEAST_LEAD = gl.constexpr(96)


class Claim(NamedTuple):
    number: gl.tensor  # past the last item when no work is left
    for_keys: gl.tensor
    lead: gl.tensor  # of this queue over the other


@gluon.jit
def first_claim(header: gl.tensor, items: gl.tensor, S: gl.constexpr) -> Claim:
    claim = Claim(gl.program_id(0), 0, 0)
    if S.has_terms and S.backward:
        claim = next_claim(header, items, Claim(0, 1, 0), S)
    elif S.backward:
        # Keys take four of the seven matmuls.
        claim = next_claim(header, items, Claim(0, (gl.program_id(0) // 2 % 7 < 4).to(gl.int32), 0), S)
    return claim


@gluon.jit
def next_claim(header: gl.tensor, items: gl.tensor, last: Claim, S: gl.constexpr) -> Claim:
    if S.backward:
        # Programs differ in patience, or all would change over at once.
        too_far = 0 if S.has_terms else (last.lead > _LEAST_LEAD + gl.program_id(0) // 2 * 2).to(gl.int32)
        claim = _draw(header, last.for_keys ^ too_far)
        if claim.number >= items:
            claim = _draw(header, claim.for_keys ^ 1)
    else:
        claim = Claim(gl.num_programs(0) + _draw(header, last.for_keys).number, 0, 0)
    return claim


@gluon.jit
def _draw(header: gl.tensor, for_keys: gl.tensor) -> Claim:
    # Every lane takes part, most adding zero. A scalar atomic is a branch, after which ptxas may leave the warp split.
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    mine = lanes == COUNTER_FIELD + for_keys
    counts = gl.atomic_add(header + lanes % _HEADER_WORDS, mine.to(gl.int32), sem="relaxed")
    number = gl.sum(gl.where(mine, counts, 0), 0)
    return Claim(number, for_keys, number - gl.sum(gl.where(lanes == COUNTER_FIELD + (for_keys ^ 1), counts, 0), 0))
