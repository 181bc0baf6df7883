"""Dropout on the weights. The draw is a hash of the seed, the row of q, the head and the key, as in the fallback."""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import Tile, query_shift

DRAWS = 2**24


class Dropout(NamedTuple):
    seed: tl.tensor
    dropped_draws: tl.tensor  # a float, as Triton would compile variants for an int


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def read_seed(dropout: Dropout) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(dropout.seed).to(tl.uint32), tl.load(dropout.seed + 1).to(tl.uint32)


@triton.jit
def is_kept(dropout: Dropout, seed: tl.tuple, tile: Tile, head: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    row = tile.query_start - query_shift(tile) + i
    of_row = _mix(_mix(row.to(tl.uint32) ^ seed[0]) + head.to(tl.uint32))
    of_key = _mix(j.to(tl.uint32) + seed[1])
    return _mix(of_row ^ of_key) >> 8 >= tl.cast(dropout.dropped_draws, tl.uint32)
