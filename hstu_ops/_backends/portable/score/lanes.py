"""View a tile the way NVIDIA's matmuls leave it in registers, so that sums need no shared memory and no barrier.

A warp holds 16 rows. Lane `4 * g + t` holds rows g and g + 8 of them, and columns 2t and 2t + 1 of every 8. Under any
other layout these functions give the same results, and the compiler moves the data.
"""

import triton
import triton.language as tl


@triton.jit
def by_lane(x: tl.tensor) -> tl.tensor:
    """Return [warps, 32 lanes, slots]. A lane's slots run along its upper row, then along its lower one."""
    WARPS: tl.constexpr = x.shape[0] // 16
    RUNS: tl.constexpr = x.shape[1] // 8
    return x.reshape(WARPS, 2, 8, RUNS, 4, 2).permute(0, 2, 4, 1, 3, 5).reshape(WARPS, 32, 4 * RUNS)


@triton.jit
def slot(x: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    """One slot of each lane, of 32-bit values. The sum compiles to nothing."""
    chosen = tl.where(tl.arange(0, x.shape[2])[None, None, :] == SLOT, x.to(tl.int32, bitcast=True), 0)
    return tl.sum(chosen, 2).to(x.dtype, bitcast=True)


@triton.jit
def warps_and_lanes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.broadcast(tl.arange(0, x.shape[0])[:, None], tl.arange(0, 32)[None, :])
