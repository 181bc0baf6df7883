"""Remembers plain forwards on the Hopper kernel, so that the next one of the same kind skips straight to its launches.

Checking a call, choosing its kernel and describing its tensors take twice as long as all the rest. They depend only on
the signature below and on the sizes that `forward` compares, so a call that matches in those has passed them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hstu_ops._call import MAX_ROWS, schedule_shape

Replay = Callable[..., Tensor | None]

_MOST_REPLAYS = 256
_replays: dict[tuple[Any, ...], Replay] = {}


def signature(
    max_seq_len: int, alpha: float, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor,
    targets: Tensor | None = None, table: Tensor | None = None, *settings: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """Takes the op's leading arguments. `settings` must hold no tensor."""
    return (
        max_seq_len.bit_length() if max_seq_len > 0 else None, alpha, settings,
        q.dtype, q.get_device(), q.stride(), q.shape[1:],
        k.dtype, k.get_device(), k.stride(), k.shape[1:],
        v.dtype, v.get_device(), v.stride(), v.shape[1:],
        offsets.dtype, offsets.get_device(), offsets.stride(),
        None if targets is None else (targets.dtype, targets.get_device(), targets.stride()),
        None if table is None else (table.dtype, table.get_device(), table.stride()),
    )  # fmt: skip


def remember(key: tuple[Any, ...], replay: Replay) -> None:
    if len(_replays) >= _MOST_REPLAYS:
        _replays.clear()
    _replays[key] = replay


def can_record(
    key: tuple[Any, ...], max_seq_len: int, alpha: float, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> bool:
    """Not twice, and not if an index tensor gets copied: a replay would be given the original.

    A tensor of one element is contiguous at any stride, and a longer one with that stride has the same signature.
    """
    return key not in _replays and all(x.is_contiguous() and x.stride(-1) == 1 for x in rest if isinstance(x, Tensor))


def forward(
    key: tuple[Any, ...], max_seq_len: int, alpha: float, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor,
    targets: Tensor | None = None, table: Tensor | None = None, *settings: Any,
) -> Tensor | None:  # fmt: skip
    """The result, or None if the call has to take the full path."""
    replay = _replays.get(key)
    if replay is None:
        return None
    rows, sequences = q.shape[0], offsets.shape[0] - 1
    if not (0 < rows == k.shape[0] == v.shape[0] <= MAX_ROWS and 0 < sequences <= MAX_ROWS):
        return None
    if targets is not None and targets.shape[0] != sequences:
        return None
    if table is not None and table.shape != schedule_shape(rows, sequences):
        return None
    return replay(max_seq_len, q, k, v, offsets, targets, table, rows, sequences)
