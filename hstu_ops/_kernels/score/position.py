"""The bias by relative position, and its table's gradient.

The kernels read a copy of the table whose ends are repeated, so they clamp once for a tile and not for each pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._kernels.runtime.launcher import Options, launcher
from hstu_ops._kernels.schedule.table import TILE, nan_if_malformed

from .axes import Axes
from .lanes import by_lane, slot, warps_and_lanes
from .sums import add_to, new_sums, read_sums
from .tables import along, halved, read

_MARGIN = tl.constexpr(2 * TILE.value)
_CHUNK = tl.constexpr(_MARGIN.value)


class Position(NamedTuple):
    halves: tl.tensor  # [heads, width]
    width: tl.tensor  # with both margins; odd, so that Triton compiles no variant for it


class PositionGrad(NamedTuple):
    sums: tl.tensor  # one for each entry of `halves`


def prepare(table: Tensor, heads: int) -> Position:
    width = table.shape[1] + 2 * _MARGIN.value
    halves = table.new_empty((heads, width), dtype=torch.float32)
    head_stride = table.stride(0) if table.shape[0] > 1 else 0
    programs = heads * triton.cdiv(width, _CHUNK.value)
    _pad_kernel(table.get_device(), programs, (table, halves), (head_stride, table.stride(1), width), (), Options())
    return Position(halves, width)


def new_grad(position: Position, exact: bool) -> PositionGrad:
    return PositionGrad(new_sums(position.halves.numel(), exact, position.halves.device))


def collect(total: PositionGrad, heads: int, schedule: Tensor, grad: Tensor) -> None:
    rows, entries = grad.shape
    programs = rows * triton.cdiv(entries, _CHUNK.value)
    scalars = (entries, heads // rows)
    _collect_position_kernel(grad.get_device(), programs, (schedule, total.sums, grad), scalars, (), Options())


@launcher(triton.jit)
def _pad_kernel(table: tl.tensor, halves: tl.tensor, head_stride: tl.int64, stride: tl.int64, width: tl.int32) -> None:
    chunks = tl.cdiv(width, _CHUNK)
    head = tl.program_id(0) // chunks
    index = tl.program_id(0) % chunks * _CHUNK + tl.arange(0, _CHUNK)
    source = tl.minimum(tl.maximum(index - _MARGIN, 0), width - 2 * _MARGIN - 1)
    values = tl.load(table + head * head_stride + source * stride)
    tl.store(halves + head * width + index, halved(values), index < width)


@launcher(triton.jit)
def _collect_position_kernel(
    schedule: tl.tensor, sums: tl.tensor, grad: tl.tensor, entries: tl.int32, heads_per_row: tl.int32
) -> None:
    chunks = tl.cdiv(entries, _CHUNK)
    row = tl.program_id(0) // chunks
    index = tl.program_id(0) % chunks * _CHUNK + tl.arange(0, _CHUNK)
    margin = tl.arange(0, _MARGIN)
    total = tl.zeros([_CHUNK], tl.float32) + nan_if_malformed(schedule)
    for member in range(heads_per_row):
        first = (row * heads_per_row + member) * (entries + 2 * _MARGIN)
        total += read_sums(sums, first + _MARGIN + index, index < entries)
        total += tl.where(index == 0, tl.sum(read_sums(sums, first + margin, margin >= 0)), 0.0)
        beyond = tl.sum(read_sums(sums, first + _MARGIN + entries + margin, margin >= 0))
        total += tl.where(index == entries - 1, beyond, 0.0)
    tl.store(grad + row * entries + index, total, index < entries)


@triton.jit
def _corner(position: Position, head: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The entry for a tile's first pair, whose j - i is `distance`."""
    middle = position.width >> 1
    return head * position.width + middle + tl.minimum(tl.maximum(distance, -middle + TILE), middle - TILE)


@triton.jit
def position_bias(
    position: Position, head: tl.tensor, distance: tl.tensor, axes: Axes, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    # Bit 3 of the row is split off for the same reason as in `along`. Pairs on one diagonal then share a load.
    rows, columns = axes.rows[:, None], axes.columns[None, :]
    corner = position.halves + _corner(position, head, distance)
    if KEYS_HELD:
        addresses = along(corner + (rows & ~8), columns, -1) + (rows & 8)
    else:
        addresses = along(corner - (rows & ~8), columns, 1) - (rows & 8)
    return read(addresses, PTX)


@triton.jit
def _diagonal(values: tl.tensor, RUN: tl.constexpr, COLUMN: tl.constexpr) -> tl.tensor:
    """A lane's pair in its upper row, plus the one 8 rows down and 8 columns on. RUN counts runs of 8 columns."""
    RUNS: tl.constexpr = values.shape[2] // 4
    if RUN < -1 or RUN >= RUNS:
        total = 0.0
    elif RUN == -1:
        total = slot(values, 2 * RUNS + COLUMN)
    elif RUN == RUNS - 1:
        total = slot(values, 2 * RUN + COLUMN)
    else:
        total = slot(values, 2 * RUN + COLUMN) + slot(values, 2 * (RUNS + RUN + 1) + COLUMN)
    return total


@triton.jit
def _share_of_run(values: tl.tensor, g: tl.tensor, t: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """What a lane and one in the neighbouring row hold of the diagonal j - i = 8 * RUN + (2t - g) mod 8."""
    even = tl.where(2 * t < g, _diagonal(values, RUN + 1, 0), _diagonal(values, RUN, 0))
    odd = tl.where(2 * t + 1 < g, _diagonal(values, RUN + 1, 1), _diagonal(values, RUN, 1))
    return even + tl.gather(odd, (g ^ 1) * 4 + ((t - (g & 1)) & 3), 1)


@triton.jit
def _trade(earlier: tl.tensor, later: tl.tensor, takes_later: tl.tensor, partner: tl.tensor) -> tl.tensor:
    """Each lane keeps one of two sums, and adds its partner's share of that one."""
    return tl.where(takes_later, later, earlier) + tl.gather(tl.where(takes_later, earlier, later), partner, 1)


@triton.jit
def _share_of_two_runs(values: tl.tensor, g: tl.tensor, t: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    if RUN < values.shape[2] // 4:
        earlier, later = _share_of_run(values, g, t, RUN), _share_of_run(values, g, t, RUN + 1)
        total = _trade(earlier, later, (g & 2) != 0, ((g + 2) & 7) * 4 + ((t + 1) & 3))
    else:
        total = 0.0
    return total


@triton.jit
def add_position_gradient(
    position: Position, grad: PositionGrad, head: tl.tensor, distance: tl.tensor, axes: Axes, dscores: tl.tensor
) -> None:
    """Sum the diagonals of a tile of queries by keys, inside each warp. `lanes` explains g and t."""
    values = by_lane(dscores)
    warps, lanes = warps_and_lanes(axes)
    g, t = lanes >> 2, lanes & 3
    # Four lanes, each 2 rows down and 2 columns on from the last, share their diagonals. Each sums one of four runs.
    first = _corner(position, head, distance) + ((g & 6) * 4 + ((2 * t - g) & 7) - 16 * warps)
    for run in tl.static_range(-2, dscores.shape[1] // 8, 4):
        earlier, later = _share_of_two_runs(values, g, t, run), _share_of_two_runs(values, g, t, run + 2)
        add_to(grad.sums, first + 8 * run, _trade(earlier, later, g >= 4, lanes ^ 18), None)
