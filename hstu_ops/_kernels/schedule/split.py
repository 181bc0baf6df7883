"""How many programs share one query tile's keys. With no softmax, their sums simply add."""

from hstu_ops._call import SCHEDULE_TILE, Call
from hstu_ops._checks import key_rows_of
from hstu_ops._kernels.runtime.target import target_of

_PROGRAMS_PER_PROCESSOR = 2
_LEAST_KEYS = 256  # fewer do not pay for a program's start and its partial sum


def key_splits(call: Call) -> int:
    """More than one only for delta queries that are too few to fill the GPU."""
    if call.batch.delta_offsets is None:
        return 1
    target = target_of(call.q.device)
    assert target is not None
    rows, heads, _ = call.q.shape
    sequences = call.batch.seq_offsets.shape[0] - 1
    tiles = heads * max(sequences, rows // SCHEDULE_TILE)
    wanted = _PROGRAMS_PER_PROCESSOR * target.processors // tiles
    return max(1, min(wanted, key_rows_of(call) // (sequences * _LEAST_KEYS)))
