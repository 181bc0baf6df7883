"""The times of streamed tiles: a *strip* of STEP for each tile, filled up with its last, and the strip's range."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hstu_ops._kernels.runtime.launcher import Options, launcher
from hstu_ops._kernels.schedule.table import TILE, Tile, count_items, is_blank, read_item

from .tables import along, read


class Strips(NamedTuple):
    times: tl.tensor  # [strips, STEP]: the lower 32 bits
    ranges: tl.tensor  # [strips, 2]: the least and the greatest


def build_strips(times: Tensor, schedule: Tensor, sequences: int, step: int) -> Strips:
    count = times.shape[0] // step + sequences
    strips = Strips(times.new_empty((count, step), dtype=torch.int32), times.new_empty((count, 2)))
    _strips_kernel(times.get_device(), schedule.shape[0] - 1, (schedule, times, *strips), (), (step,), Options(1))
    return strips


@triton.jit
def _number(tile: Tile, at: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return (tile.start // STEP + tile.sequence + at).to(tl.int64)


@launcher(triton.jit)
def _strips_kernel(
    schedule: tl.tensor, given: tl.tensor, times: tl.tensor, ranges: tl.tensor, STEP: tl.constexpr
) -> None:
    if tl.program_id(0) >= count_items(schedule, 1):
        return
    tile = read_item(schedule, tl.program_id(0), 1)
    lanes = tl.arange(0, STEP)[None, :]
    # With delta queries a sequence has fewer programs than tiles of keys.
    for row in range(tile.row, tl.where(is_blank(tile), 0, tile.length), tl.cdiv(tile.queries, TILE) * TILE):
        at = row // STEP + tl.arange(0, TILE // STEP)[:, None]
        values = tl.load(given + tile.start + tl.minimum(at * STEP + lanes, tile.length - 1))
        number, exists = _number(tile, at, STEP), at * STEP < tile.length
        tl.store(times + number * STEP + lanes, values.to(tl.int32), exists)
        tl.store(ranges + 2 * number, tl.min(values, 1, keep_dims=True), exists)
        tl.store(ranges + 2 * number + 1, tl.max(values, 1, keep_dims=True), exists)


@triton.jit
def read_strip(strips: Strips, tile: Tile, at: tl.tensor, columns: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = columns.shape[1]
    strip = strips.times + _number(tile, at, STEP) * STEP
    # A thread holds neighbouring columns, so it reads two at once.
    both = read(along(strip, columns & ~1, 1).to(tl.pointer_type(tl.int64)), PTX)
    return tl.where(columns & 1 == 0, both, both >> 32).to(tl.int32)


@triton.jit
def read_ranges(
    strips: Strips, tile: Tile, at: tl.tensor, STEP: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles past the sequence's end get the last one's."""
    bounds = strips.ranges + 2 * _number(tile, tl.minimum(at, (tile.length - 1) // STEP), STEP)
    return read(bounds, PTX), read(bounds + 1, PTX)
