"""The score hook: all that a kernel knows of the terms. With `terms` None, it generates no code.

A kernel calls `hold` for its block of rows. For each streamed tile it calls `fetch` before the matmul ends, which hides
the loads' latency, and `rescore` after it. It hands the tiles' kinds from one call to the next. The held rows are
queries, or keys if KEYS_HELD. Gluon calls this too, so all indices must come from `Axes`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.schedule.table import Tile, query_shift

from .accumulators import headroom
from .activation import HIDDEN
from .axes import Axes
from .dense import add_dense, load_dense
from .dropout import is_kept, read_seed
from .position import add_position_gradient, position_bias
from .tables import halved
from .terms import Terms
from .time import BlockKinds, TileTimes, add_time_bias, add_time_gradient, held_times, no_kinds, tile_times


class Held(NamedTuple):
    tile: Tile
    head: tl.tensor  # of q
    first: tl.tensor  # the first held row's position in the sequence
    axes: Axes
    times: tl.tensor
    seed: tl.tuple
    headroom: tl.tensor  # of the tables' gradients


class Fetched(NamedTuple):
    first: tl.tensor  # the first streamed row's position
    position_bias: tl.tensor
    times: TileTimes


@triton.jit
def hold(
    terms: Terms, tile: Tile, head: tl.tensor, first: tl.tensor, axes: Axes, KEYS_HELD: tl.constexpr
) -> tuple[Held, BlockKinds]:
    times, kinds, seed, dropped = head, head, head, head  # stand-ins that nothing reads
    if terms is not None:
        if len(terms.time):
            times, kinds = held_times(terms.time, tile, first, axes, KEYS_HELD), no_kinds(axes)
        if len(terms.dropout):
            seed = read_seed(terms.dropout)
        if len(terms.position_grad):
            dropped = headroom(terms.position_grad)
        elif len(terms.time_grad):
            dropped = headroom(terms.time_grad.total)  # type: ignore[union-attr]
    return Held(tile, head, first, axes, times, seed, dropped), kinds


@triton.jit
def fetch(
    terms: Terms, held: Held, kinds: BlockKinds, at: tl.tensor, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tuple[Fetched, BlockKinds]:
    axes, first = held.axes, at * held.axes.columns.shape[0]
    if KEYS_HELD:
        first += query_shift(held.tile)
    bias, times = at, at  # stand-ins that nothing reads
    if terms is not None:
        if len(terms.position):
            distance = held.first - first if KEYS_HELD else first - held.first
            bias = position_bias(terms.position, held.head, distance, axes, KEYS_HELD, PTX)
        if len(terms.time):
            times, kinds = tile_times(terms.time, held.tile, held.head, held.first, kinds, at, axes, KEYS_HELD, PTX)
    return Fetched(first, bias, times), kinds


@triton.jit
def _pairs(held: Held, fetched: Fetched, KEYS_HELD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The positions of a tile's queries and keys."""
    rows = held.first + held.axes.rows[:, None]
    columns = fetched.first + held.axes.columns[None, :]
    if KEYS_HELD:
        rows, columns = columns, rows
    return rows, columns


@triton.jit
def rescore(
    half: tl.tensor, terms: Terms, held: Held, fetched: Fetched, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Add the biases to a tile of half scores, and hide the pairs that are masked or dropped."""
    if terms is not None:
        i, j = _pairs(held, fetched, KEYS_HELD)
        if len(terms.position):
            half += fetched.position_bias
        if len(terms.time):
            half = add_time_bias(half, terms.time, held.head, held.times, fetched.times, held.axes, KEYS_HELD, PTX)
        if len(terms.bias):
            half += halved(load_dense(terms.bias, held.tile, held.head, i, j))
        if len(terms.mask):
            half = tl.where(load_dense(terms.mask, held.tile, held.head, i, j), half, HIDDEN)
        if len(terms.dropout):
            half = tl.where(is_kept(terms.dropout, held.seed, held.tile, held.head, i, j), half, HIDDEN)
    return half


@triton.jit
def add_gradients(dscores: tl.tensor, terms: Terms, held: Held, fetched: Fetched, PTX: tl.constexpr) -> None:
    """Add the gradient of a tile of scores, queries by keys, to those of the biases that want one."""
    if len(terms.position_grad):
        distance = fetched.first - held.first
        add_position_gradient(
            terms.position, terms.position_grad, held.headroom, held.head, distance, held.axes, dscores
        )
    if len(terms.time_grad):
        add_time_gradient(
            terms.time, terms.time_grad, held.headroom, held.head, held.times, fetched.times, held.axes, dscores, PTX
        )
    if len(terms.bias_grad):
        i, j = _pairs(held, fetched, False)
        add_dense(terms.bias_grad, held.tile, held.head, i, j, dscores)
