"""FBGEMM's masks, in the keywords of `hstu_mha`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.nn.functional import pad

from hstu_ops import _checks
from hstu_ops._functional import RelativeBias


class Settings(NamedTuple):
    """The Python numbers of a call. A side of the window is None where it has no limit."""

    divisor: int
    alpha: float
    left: int | None
    right: int | None
    target_group_size: int


def window_sides(window_size: Any, max_seqlen_k: int) -> tuple[int | None, int | None]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair of ints, (left, right), got {window_size!r}")
    left, right = (_checks.as_integer("each side of window_size", side) for side in window_size)
    return _limit(left, max_seqlen_k), _limit(right, max_seqlen_k)


def _limit(side: int, max_seqlen_k: int) -> int | None:
    # Where the longest length is known only at run time, the limit stays: one that nothing reaches changes no result.
    return side if side == 0 or (side > 0 and guard_or_true(side < max_seqlen_k)) else None


def _one_sided_limit(width: int, is_left: bool, device: torch.device) -> RelativeBias:
    """Greater distances read a table's first or last entry, so one -inf hides them all."""
    visible = torch.zeros(1, 2 * width + 2, dtype=torch.float32, device=device)
    return RelativeBias(position=pad(visible, (1, 0) if is_left else (0, 1), value=-torch.inf))


def mask_keywords(
    settings: Settings, offsets: Tensor, contexts: Tensor | None, targets: Tensor | None
) -> dict[str, Any]:
    """Only the causal mask without a window has contexts and targets."""
    left, right = settings.left, settings.right
    if left is None and right == 0:
        keywords: dict[str, Any] = {}
        if targets is not None:
            keywords.update(num_targets=targets, target_group_size=settings.target_group_size)
        if contexts is not None:
            # Where a context reaches into the targets, FBGEMM cuts it short and `hstu_mha` isolates every row.
            history = offsets.diff() if targets is None else offsets.diff() - targets
            keywords.update(contextual_seq_len=torch.minimum(contexts, history))
        return keywords
    if left == 0 and right == 0:
        # A `max_attn_len` of 0 is no window at all, but a target without a history sees only itself.
        return {"num_targets": offsets.diff()}
    if right == 0 or left == right:
        return {"causal": right == 0, "max_attn_len": left or 0}

    is_left = right is None or (left is not None and left < right)
    narrow, wide = (left, right) if is_left else (right, left)
    assert narrow is not None
    bias = _one_sided_limit(narrow, is_left, offsets.device)
    return {"causal": False, "max_attn_len": wide or 0, "relative_bias": bias}
