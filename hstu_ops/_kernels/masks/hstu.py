"""Who sees whom, for every kernel. Positions count from the start of the sequence.

A row sees one interval of keys, the global prefix, and its own group up to itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._call import Call
from hstu_ops._kernels.schedule.table import Tile
from hstu_ops._kernels.score.activation import HIDDEN

# A kernel is compiled for one of these kinds. What a kind leaves out becomes a constant, and folds away.
CAUSAL = tl.constexpr(0)  # with targets
BANDED = tl.constexpr(1)  # also a window, full rows, a context, or not causal
GENERAL = tl.constexpr(2)  # also a global prefix or target groups


def mask_kind(call: Call) -> int:
    mask, batch = call.mask, call.batch
    if mask.target_group_size > 1 or (mask.global_prefix_len and mask.max_attn_len):
        return GENERAL.value
    if mask.max_attn_len or not mask.causal or batch.contextual_seq_len or batch.context_lens is not None:
        return BANDED.value
    return CAUSAL.value


def mask_scalars(call: Call) -> tuple[int, ...]:
    """The fields of `Rule`."""
    return (int(call.mask.causal), *call.mask[1:])


class Rule(NamedTuple):
    """`Mask`, inside a kernel."""

    causal: tl.tensor
    window: tl.tensor
    full_rows: tl.tensor
    prefix: tl.tensor
    group: tl.tensor


class Sight(NamedTuple):
    """The rule, applied to one sequence."""

    length: tl.tensor
    history: tl.tensor  # where the targets begin
    context: tl.tensor
    causal: tl.tensor
    window: tl.tensor
    full_from: tl.tensor  # the window does not bind rows of this rank or more
    prefix: tl.tensor
    group: tl.tensor


@triton.jit
def sight_of(tile: Tile, rule: Rule, KIND: tl.constexpr) -> Sight:
    history = tile.history
    context, causal, window, full_from, prefix, group = 0, True, 0, history + 1, 0, 1
    if KIND >= BANDED:
        # A sequence too short for its context and targets is all targets, each alone.
        whole = history >= tile.context
        history = tl.where(whole, history, 0)
        context = tl.where(whole, tile.context, 0)
        causal = rule.causal != 0
        window = tl.minimum(rule.window, tile.length)
        full_from = tl.where(rule.full_rows > 0, history - rule.full_rows, history + 1)
        if KIND >= GENERAL:
            prefix = rule.prefix
            group = tl.where(whole, tl.minimum(rule.group, tile.length), 1)
    return Sight(tile.length, history, context, causal, window, full_from, prefix, group)


@triton.jit
def lowest_rank(sight: Sight) -> tl.tensor:
    return tl.maximum(sight.context - 1, 0)


@triton.jit
def rank(sight: Sight, position: tl.tensor) -> tl.tensor:
    """The position itself, except that context rows share their last one and targets their first."""
    raised = tl.where(sight.context > 0, tl.maximum(position, lowest_rank(sight)), position)
    return tl.minimum(raised, sight.history)


@triton.jit
def key_interval(sight: Sight, i: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    own = rank(sight, i)
    windowed = (sight.window > 0) & (own < sight.full_from)
    first = tl.where(windowed & (own - sight.window > lowest_rank(sight)), own - sight.window, 0)
    ahead = tl.where(windowed & (sight.window < sight.history - own), own + sight.window + 1, sight.length)
    end = tl.where(sight.causal | (i >= sight.history), own, ahead)
    return first, tl.where((sight.context > 0) & (i < sight.context), tl.maximum(end, sight.history), end)


@triton.jit
def prefix_end(sight: Sight, i: tl.tensor) -> tl.tensor:
    _, end = key_interval(sight, i)
    unwindowed_end = tl.where(sight.causal | (i >= sight.history), end, sight.length)
    return tl.where(sight.prefix > 0, tl.minimum(sight.prefix, unwindowed_end), 0)


@triton.jit
def group_start(sight: Sight, i: tl.tensor) -> tl.tensor:
    return i - tl.maximum(i - sight.history, 0) % sight.group


@triton.jit
def hide_unseen(half: tl.tensor, sight: Sight, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Give weight zero to the half scores of keys j that rows i do not see. i and j broadcast to the tile."""
    first, end = key_interval(sight, i)
    seen = (j < end) & ((sight.window == 0) | (j >= first))
    seen |= (j >= group_start(sight, i)) & (j <= i)
    seen |= (sight.prefix > 0) & (j < prefix_end(sight, i))
    return tl.where(seen, half, HIDDEN)
