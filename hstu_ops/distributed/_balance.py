"""Splits sequences into parts of equal count and nearly equal work."""

import heapq

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops.distributed._work import Counts, work_of
from hstu_ops.modules._config import HSTUConfig

_CLOSE_ENOUGH = 1.002  # the heaviest part's work, over the least that it could be
_MOST_SWAPS_PER_PART = 8
_MOST_CANDIDATES = 2**20  # of the swaps that one search compares


def balance(lengths: Counts, parts: int, config: HSTUConfig | None = None, num_targets: Counts | None = None) -> Tensor:
    """The sequences of each part, in ascending order: int64 `[parts, len(lengths) // parts]`, on `lengths`' device.

    It reads the lengths on the host, and gives the same result wherever they are the same.

    Args:
        lengths: Each sequence's rows, with its context and targets. `parts` must divide their number.
        config: Count its mask's visible pairs and its projections as a sequence's work, and not its length squared.
        num_targets: For that mask.
    """
    split = split_work(work_of(lengths, config, num_targets), parts)
    return split.to(lengths.device) if isinstance(lengths, Tensor) else split


def split_work(work: Tensor, parts: int) -> Tensor:
    parts = _checks.as_integer("parts", parts)
    _checks.check_at_least(1, parts=parts)
    if len(work) % parts:
        raise ValueError(
            f"{len(work)} sequences cannot form {parts} parts of equal count: add sequences of length 0, or drop some"
        )
    split = _deal(work.tolist(), parts)
    if len(work):
        least = max(float(work.sum()) / parts, float(work.max()))
        for _ in range(_MOST_SWAPS_PER_PART * parts):
            if not _lighten_the_heaviest(split, work, _CLOSE_ENOUGH * least):
                break
    return split.sort(dim=1).values


def _deal(work: list[float], parts: int) -> Tensor:
    """The heaviest sequence first, each to the lightest part that has room."""
    members: list[list[int]] = [[] for _ in range(parts)]
    with_room = [(0.0, part) for part in range(parts)]
    for index in sorted(range(len(work)), key=work.__getitem__, reverse=True):
        load, part = heapq.heappop(with_room)
        members[part].append(index)
        if len(members[part]) < len(work) // parts:
            heapq.heappush(with_room, (load + work[index], part))
    return torch.tensor(members, dtype=torch.int64, device="cpu")


def _lighten_the_heaviest(split: Tensor, work: Tensor, enough: float) -> bool:
    """Make the swap that best evens it out with a light part, in place. False if none is needed or helps."""
    shares, count = work[split], split.shape[1]
    loads, by_load = shares.sum(1).sort(stable=True)
    if loads[-1] <= enough:
        return False
    heaviest, others = by_load[-1], by_load[:-1][: max(_MOST_CANDIDATES // count**2, 1)]
    stride = -(-(count**2) // _MOST_CANDIDATES)
    moved = shares[heaviest, ::stride, None] - shares[others, None, :]  # [other part, own sequence, its sequence]
    peaks = torch.maximum(loads[-1] - moved, loads[: len(others), None, None] + moved)
    other, own, theirs = torch.unravel_index(peaks.argmin(), peaks.shape)
    if peaks[other, own, theirs] >= loads[-1]:
        return False
    first, second = (heaviest, own * stride), (others[other], theirs)
    split[first], split[second] = int(split[second]), int(split[first])
    return True
