"""The times of streamed tiles: a *strip* of STEP for each tile, filled up with its last, and the strip's range."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common.launcher import Options, launcher
from ...common.schedule import TILE, Tile, count_items, is_blank, read_item
from .tables import along, read


class Strips(NamedTuple):
    times: tl.tensor  # [strips, STEP]
    ranges: tl.tensor  # [strips, 2]: the least and the greatest


def build_strips(times: Tensor, schedule: Tensor, sequences: int, step: int) -> Strips:
    count = times.shape[0] // step + sequences
    strips = Strips(times.new_empty((count, step)), times.new_empty((count, 2)))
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
        tl.store(times + number * STEP + lanes, values, exists)
        tl.store(ranges + 2 * number, tl.min(values, 1, keep_dims=True), exists)
        tl.store(ranges + 2 * number + 1, tl.max(values, 1, keep_dims=True), exists)


@triton.jit
def read_strip(strips: Strips, tile: Tile, at: tl.tensor, STEP: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    return read(along(strips.times + _number(tile, at, STEP) * STEP, STEP, 1), PTX)


@triton.jit
def read_ranges(
    strips: Strips, tile: Tile, at: tl.tensor, STEP: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles past the sequence's end get the last one's."""
    bounds = strips.ranges + 2 * _number(tile, tl.minimum(at, (tile.length - 1) // STEP), STEP)
    return read(bounds, PTX), read(bounds + 1, PTX)
