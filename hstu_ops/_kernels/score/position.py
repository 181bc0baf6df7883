"""The bias by relative position, and its table's gradient.

The kernels read a copy of the table whose ends are repeated, so they clamp once for a tile and not for each pair.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import TILE

from .accumulators import Accumulators, add_to, read_sums
from .axes import Axes
from .lanes import by_lane, slot, warps_and_lanes
from .tables import Table, along, halved_entries, read

_MARGIN = tl.constexpr(2 * TILE.value)
_CHUNK = tl.constexpr(_MARGIN.value)


class Position(NamedTuple):
    halves: tl.tensor  # [heads, width]; the gradient has a sum for each
    width: tl.tensor  # with both margins; odd, so that Triton compiles no variant for it


def padded_width(entries: int) -> int:
    return entries + 2 * _MARGIN.value


def programs_for_positions(rows: int, entries: int) -> int:
    return rows * triton.cdiv(entries, _CHUNK.value)


@triton.jit
def pad_positions(program: tl.tensor, table: Table, position: Position) -> None:
    chunks = tl.cdiv(position.width, _CHUNK)
    head, index = program // chunks, program % chunks * _CHUNK + tl.arange(0, _CHUNK)
    halves = halved_entries(table, head, index - _MARGIN)
    tl.store(position.halves + head * position.width + index, halves, index < position.width)


@triton.jit
def collect_positions(
    program: tl.tensor,
    sums: Accumulators,
    grad: tl.tensor,
    entries: tl.tensor,
    heads_per_row: tl.tensor,
    nan: tl.tensor,
) -> None:
    """`nan` is NaN or zero, and goes into every entry."""
    chunks = tl.cdiv(entries, _CHUNK)
    row, index = program // chunks, program % chunks * _CHUNK + tl.arange(0, _CHUNK)
    margin = tl.arange(0, _MARGIN)
    total = tl.zeros([_CHUNK], tl.float64) + nan
    for member in range(heads_per_row):
        first = (row * heads_per_row + member) * (entries + 2 * _MARGIN)
        total += read_sums(sums, first + _MARGIN + index, index < entries)
        total += tl.where(index == 0, tl.sum(read_sums(sums, first + margin, margin >= 0)), 0.0)
        beyond = tl.sum(read_sums(sums, first + _MARGIN + entries + margin, margin >= 0))
        total += tl.where(index == entries - 1, beyond, 0.0)
    tl.store(grad + row * entries + index, total.to(tl.float32), index < entries)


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
    position: Position,
    sums: Accumulators,
    dropped: tl.tensor,
    head: tl.tensor,
    distance: tl.tensor,
    axes: Axes,
    dscores: tl.tensor,
) -> None:
    """Sum the diagonals of a tile of queries by keys, inside each warp. `lanes` explains g and t."""
    values = by_lane(dscores)
    warps, lanes = warps_and_lanes(axes)
    g, t = lanes >> 2, lanes & 3
    # Four lanes, each 2 rows down and 2 columns on from the last, share their diagonals. Each sums one of four runs.
    first = _corner(position, head, distance) + ((g & 6) * 4 + ((2 * t - g) & 7) - 16 * warps)
    for run in tl.static_range(-2, dscores.shape[1] // 8, 4):
        earlier, later = _share_of_two_runs(values, g, t, run), _share_of_two_runs(values, g, t, run + 2)
        add_to(sums, dropped, first + 8 * run, _trade(earlier, later, g >= 4, lanes ^ 18), None)
