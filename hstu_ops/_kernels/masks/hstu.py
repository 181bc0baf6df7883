"""Who sees whom, for every kernel. Positions count from the start of the sequence.

A row sees one interval of keys, the global prefix, and its own group up to itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._call import Call, has_ranges
from hstu_ops._kernels.schedule.table import Tile
from hstu_ops._kernels.score.activation import HIDDEN

# A kernel is compiled for one of these kinds. What a kind leaves out becomes a constant, and folds away.
FULL = tl.constexpr(-1)  # every row sees every key, and the two need share no positions
CAUSAL = tl.constexpr(0)  # with targets
BANDED = tl.constexpr(1)  # also a window, full rows, a context, or not causal
GENERAL = tl.constexpr(2)  # also a global prefix or target groups


def mask_arguments(call: Call) -> dict[str, int]:
    """A kernel's MASK, and the fields of `MaskParams`."""
    kind = CAUSAL
    is_open = not (call.causal or call.max_attn_len or call.contextual_seq_len)
    if call.is_cross or (has_ranges(call) and is_open and call.num_targets is call.context_lens is None):
        kind = FULL
    elif call.target_group_size > 1 or (call.global_prefix_len and call.max_attn_len):
        kind = GENERAL
    elif call.max_attn_len or not call.causal or call.contextual_seq_len or call.context_lens is not None:
        kind = BANDED
    return {
        "MASK": kind.value,
        "causal": int(call.causal),
        "window": call.max_attn_len,
        "full_rows": call.min_full_attn_seq_len,
        "prefix": call.global_prefix_len,
        "group": call.target_group_size,
    }


class MaskParams(NamedTuple):
    """What a call says of the mask. They are separate arguments of a kernel, or Triton would compile for each value."""

    causal: tl.tensor
    window: tl.tensor
    full_rows: tl.tensor
    prefix: tl.tensor
    group: tl.tensor


class SequenceMask(NamedTuple):
    """The mask, applied to one sequence."""

    length: tl.tensor
    history: tl.tensor  # where the targets begin
    context: tl.tensor
    causal: tl.tensor
    window: tl.tensor
    full_from: tl.tensor  # the window does not bind rows of this rank or more
    prefix: tl.tensor
    group: tl.tensor


@triton.jit
def mask_of(tile: Tile, params: MaskParams, KIND: tl.constexpr) -> SequenceMask:
    history = tile.history
    context, causal, window, full_from, prefix, group = 0, True, 0, history + 1, 0, 1
    if KIND >= BANDED:
        # A sequence too short for its context and targets is all targets, each alone.
        whole = history >= tile.context
        history = tl.where(whole, history, 0)
        context = tl.where(whole, tile.context, 0)
        causal = params.causal != 0
        window = tl.minimum(params.window, tile.length)
        full_from = tl.where(params.full_rows > 0, history - params.full_rows, history + 1)
        if KIND >= GENERAL:
            prefix = params.prefix
            group = tl.where(whole, tl.minimum(params.group, tile.length), 1)
    return SequenceMask(tile.length, history, context, causal, window, full_from, prefix, group)


@triton.jit
def lowest_rank(mask: SequenceMask) -> tl.tensor:
    return tl.maximum(mask.context - 1, 0)


@triton.jit
def rank(mask: SequenceMask, position: tl.tensor) -> tl.tensor:
    """The position itself, except that context rows share their last one and targets their first."""
    raised = tl.where(mask.context > 0, tl.maximum(position, lowest_rank(mask)), position)
    return tl.minimum(raised, mask.history)


@triton.jit
def key_interval(mask: SequenceMask, i: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    own = rank(mask, i)
    windowed = (mask.window > 0) & (own < mask.full_from)
    first = tl.where(windowed & (own - mask.window > lowest_rank(mask)), own - mask.window, 0)
    ahead = tl.where(windowed & (mask.window < mask.history - own), own + mask.window + 1, mask.length)
    end = tl.where(mask.causal | (i >= mask.history), own, ahead)
    return first, tl.where((mask.context > 0) & (i < mask.context), tl.maximum(end, mask.history), end)


@triton.jit
def prefix_end(mask: SequenceMask, i: tl.tensor) -> tl.tensor:
    _, end = key_interval(mask, i)
    unwindowed_end = tl.where(mask.causal | (i >= mask.history), end, mask.length)
    return tl.where(mask.prefix > 0, tl.minimum(mask.prefix, unwindowed_end), 0)


@triton.jit
def group_start(mask: SequenceMask, i: tl.tensor) -> tl.tensor:
    return i - tl.maximum(i - mask.history, 0) % mask.group


@triton.jit
def hide_unseen(half: tl.tensor, mask: SequenceMask, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Give weight zero to the half scores of keys j that rows i do not see. i and j broadcast to the tile."""
    first, end = key_interval(mask, i)
    seen = (j < end) & ((mask.window == 0) | (j >= first))
    seen |= (j >= group_start(mask, i)) & (j <= i)
    seen |= (mask.prefix > 0) & (j < prefix_end(mask, i))
    return tl.where(seen, half, HIDDEN)
