"""A tile's indices. The kernel supplies them, since in Gluon only it can say which layouts they have."""

from typing import NamedTuple

import triton
import triton.language as tl


class Axes(NamedTuple):
    rows: tl.tensor  # counts the held rows
    columns: tl.tensor  # counts the streamed rows
    lanes: tl.tensor  # counts to 32, in every warp


@triton.jit
def plain_axes(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Axes:
    return Axes(tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, 32))
