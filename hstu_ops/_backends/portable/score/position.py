"""The bias by relative position, and its table's gradient.

The kernels read a copy of the table whose ends are repeated, so they clamp once for a tile and not for each pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launcher import Options, launcher
from ...common.schedule import TILE, nan_if_malformed
from .sums import add_to, read_sums
from .tables import along, halved, read

_MARGIN = tl.constexpr(2 * TILE.value)
_CHUNK = tl.constexpr(_MARGIN.value)


class Position(NamedTuple):
    halves: tl.tensor  # [heads, width]
    width: tl.tensor  # with both margins; odd, so that Triton compiles no variant for it


def prepare(table: Tensor, heads: int) -> Position:
    width = table.shape[1] + 2 * _MARGIN.value
    halves = table.new_empty((heads, width), dtype=torch.float32)
    head_stride = table.stride(0) if table.shape[0] > 1 else 0
    programs = heads * triton.cdiv(width, _CHUNK.value)
    _pad_kernel(table.get_device(), programs, (table, halves), (head_stride, table.stride(1), width), (), Options())
    return Position(halves, width)


def collect(sums: Tensor, heads: int, schedule: Tensor, grad: Tensor) -> None:
    rows, entries = grad.shape
    programs = rows * triton.cdiv(entries, _CHUNK.value)
    scalars = (entries, heads // rows)
    _collect_position_kernel(grad.get_device(), programs, (schedule, sums, grad), scalars, (), Options())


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
    position: Position,
    head: tl.tensor,
    distance: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    # Bit 3 of the row is split off for the same reason as in `along`. Pairs on one diagonal then share a load.
    rows = tl.arange(0, BLOCK)[:, None]
    corner = position.halves + _corner(position, head, distance)
    if KEYS_HELD:
        addresses = along(corner + (rows & ~8), STEP, -1) + (rows & 8)
    else:
        addresses = along(corner - (rows & ~8), STEP, 1) - (rows & 8)
    return read(addresses, PTX)


@triton.jit
def add_position_gradient(
    position: Position, sums: tl.tensor, head: tl.tensor, distance: tl.tensor, dscores: tl.tensor
) -> None:
    """Sum the diagonals of a tile of queries by keys. Rotating each row by its number turns them into columns."""
    BLOCK: tl.constexpr = dscores.shape[0]
    STEP: tl.constexpr = dscores.shape[1]
    tl.static_assert(BLOCK >= STEP)
    source = tl.arange(0, BLOCK)[:, None] % STEP + tl.arange(0, STEP)[None, :]
    rotated = tl.gather(dscores, source % STEP, 1)
    # In each square, a column holds one diagonal, and from where it wraps, the one STEP below.
    parts = tl.join(tl.where(source < STEP, rotated, 0.0), tl.where(source < STEP, 0.0, rotated))
    diagonals = tl.sum(parts.reshape(BLOCK // STEP, STEP, STEP, 2), 1)
    below = tl.arange(0, BLOCK // STEP)[:, None, None] + tl.arange(0, 2)[None, None, :]
    index = _corner(position, head, distance) + tl.arange(0, STEP)[None, :, None] - below * STEP
    add_to(sums, index, diagonals, None)
