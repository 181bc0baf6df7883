"""View a tile the way NVIDIA's matmuls leave it in registers, so that sums need no shared memory and no barrier.

A warp holds 16 rows. Lane `4 * g + t` holds rows g and g + 8 of them, and columns 2t and 2t + 1 of every 8. Under any
other layout these functions give the same results, and the compiler moves the data.

Never use `tl.sum` on this view: where a lane's slots lie in two warps, Triton 3.6 reads shared memory it never wrote.
"""

import triton
import triton.language as tl

from .axes import Axes

_MOST_SLOT_BITS = tl.constexpr(6)  # for 128 columns


@triton.jit
def by_lane(x: tl.tensor) -> tl.tensor:
    """Return [warps, 32 lanes, slots]. A lane's slots run along its upper row, then along its lower one."""
    WARPS: tl.constexpr = x.shape[0] // 16
    RUNS: tl.constexpr = x.shape[1] // 8
    return x.reshape(WARPS, 2, 8, RUNS, 4, 2).permute(0, 2, 4, 1, 3, 5).reshape(WARPS, 32, 4 * RUNS)


@triton.jit
def _even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(x.reshape(x.shape[0], 32, x.shape[2] // 2, 2))


@triton.jit
def slot(x: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    for bit in tl.static_range(_MOST_SLOT_BITS):
        if x.shape[2] > 1:
            x = _even_and_odd(x)[(SLOT >> bit) & 1]
    return x.reshape(x.shape[0], 32)


@triton.jit
def sum_of_slots(x: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(_MOST_SLOT_BITS):
        if x.shape[2] > 1:
            even, odd = _even_and_odd(x)
            x = even + odd
    return x.reshape(x.shape[0], 32)


@triton.jit
def warps_and_lanes(axes: Axes) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = tl.broadcast(axes.rows[:, None], axes.columns[None, :])
    row, column = slot(by_lane(rows), 0), slot(by_lane(columns), 0)
    return row >> 4, (row & 7) * 4 + (column >> 1)
