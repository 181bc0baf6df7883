"""How many programs share one query tile's keys. With no softmax, their sums simply add."""

from functools import cache

import torch
from torch import Tensor

from hstu_ops._call import SCHEDULE_TILE

_PROGRAMS_PER_SM = 2
_LEAST_KEYS = 256  # fewer do not pay for a program's start and its partial sum


@cache
def count_sms(device: torch.device) -> int:
    """The interpreter poses as a few, so that it takes the same paths."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def key_splits(q: Tensor, key_rows: int, sequences: int) -> int:
    """More than one only for queries that are too few to fill the GPU."""
    rows, heads, _ = q.shape
    tiles = heads * max(sequences, rows // SCHEDULE_TILE)
    return max(1, min(_PROGRAMS_PER_SM * count_sms(q.device) // tiles, key_rows // (sequences * _LEAST_KEYS)))
