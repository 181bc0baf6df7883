"""How programs claim work items: an item's number, and whether it is for keys.

The backward has a queue for keys and one for queries. A program stays with one kind, because the code of both does
not fit in the instruction cache. It changes over when its queue gets too far ahead, so that whichever kind reaches a
sequence second finds it in L2. With terms on the score, all drain the keys' queue first: the code is so long that
the two kinds would also evict each other from the cache that neighbouring SMs share.
"""

from typing import NamedTuple

from hstu_ops._private_apis.gluon import gl, gluon

COUNTER_WORDS = gl.constexpr(8)  # one for each queue, in a sector of their own
_LEAST_LEAD = gl.constexpr(96)
_ITEMS_AHEAD = gl.constexpr(48.0)


class Claim(NamedTuple):
    number: gl.tensor  # past the last item when no work is left
    for_keys: gl.tensor
    lead: gl.tensor  # of this queue over the other


class Queues(NamedTuple):
    counters: gl.tensor
    query_items: gl.tensor
    key_items: gl.tensor


@gluon.jit
def has_work(queues: Queues, claim: Claim) -> gl.tensor:
    return claim.number < gl.where(claim.for_keys != 0, queues.key_items, queues.query_items)


@gluon.jit
def first_claim(queues: Queues, T: gl.constexpr) -> Claim:
    claim = Claim(gl.program_id(0), 0, 0)
    if T.has_terms and T.backward:
        claim = next_claim(queues, Claim(0, 1, 0), T)
    elif T.backward:
        # Keys take four of the seven matmuls.
        claim = next_claim(queues, Claim(0, (gl.program_id(0) // 2 % 7 < 4).to(gl.int32), 0), T)
    return claim


@gluon.jit
def next_claim(queues: Queues, last: Claim, T: gl.constexpr) -> Claim:
    if T.backward:
        # Programs differ in patience, or all would change over at once.
        too_far = 0 if T.has_terms else (last.lead > _LEAST_LEAD + gl.program_id(0) // 2 * 2).to(gl.int32)
        claim = _draw(queues, last.for_keys ^ too_far, T)
        if not has_work(queues, claim):
            claim = _draw(queues, claim.for_keys ^ 1, T)
    else:
        claim = Claim(gl.num_programs(0) + _draw(queues, last.for_keys, T).number, 0, 0)
    return claim


@gluon.jit
def _draw(queues: Queues, for_keys: gl.tensor, T: gl.constexpr) -> Claim:
    # Every lane takes part, most adding zero. A scalar atomic is a branch, after which ptxas may leave the warp split.
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    mine = lanes == for_keys
    counts = gl.atomic_add(queues.counters + lanes % COUNTER_WORDS, mine.to(gl.int32), sem="relaxed")
    number = gl.sum(gl.where(mine, counts, 0), 0)
    if T.own_queries:
        # Both count in items of the longer queue. The shorter one has the longer items, so it runs ahead of the other.
        most = gl.maximum(queues.query_items, queues.key_items).to(gl.float32)
        share = most / gl.maximum(gl.where(lanes == 0, queues.query_items, queues.key_items), 1).to(gl.float32)
        counts = (counts.to(gl.float32) * share - (share - 1.0) * _ITEMS_AHEAD).to(gl.int32)
    lead = gl.sum(gl.where(mine, counts, 0), 0) - gl.sum(gl.where(lanes == (for_keys ^ 1), counts, 0), 0)
    return Claim(number, for_keys, lead)
