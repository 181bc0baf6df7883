"""The score hook: all that a kernel knows of the terms. With `terms` None, it generates no code.

A kernel calls `hold` for its block of rows. For each streamed tile it calls `fetch` before the matmul, which hides the
loads' latency, and `rescore` after it. It hands the survey from one call to the next. The held rows are queries, or
keys if KEYS_HELD.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.activation import HIDDEN
from ...common.schedule import Tile
from .dense import add_dense, load_dense
from .dropout import is_kept, read_seed
from .position import add_position_gradient, position_bias
from .tables import halved
from .terms import Terms
from .time import Survey, TileTimes, add_time_bias, add_time_gradient, held_times, no_survey, tile_times


class Held(NamedTuple):
    tile: Tile
    head: tl.tensor  # of q
    first: tl.tensor  # the first held row's position in the sequence
    times: tl.tensor
    seed: tl.tuple


class Fetched(NamedTuple):
    first: tl.tensor  # the first streamed row's position
    position_bias: tl.tensor
    times: TileTimes


@triton.jit
def hold(
    terms: Terms, tile: Tile, head: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, KEYS_HELD: tl.constexpr
) -> tuple[Held, Survey]:
    times, survey, seed = head, head, head  # stand-ins that nothing reads
    if terms is not None:
        if len(terms.time):
            times, survey = held_times(terms.time, tile, first, BLOCK, KEYS_HELD), no_survey()
        if len(terms.dropout):
            seed = read_seed(terms.dropout)
    return Held(tile, head, first, times, seed), survey


@triton.jit
def fetch(
    terms: Terms,
    held: Held,
    survey: Survey,
    at: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    KEYS_HELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[Fetched, Survey]:
    bias, times = at, at  # stand-ins that nothing reads
    if terms is not None:
        if len(terms.position):
            distance = held.first - at * STEP if KEYS_HELD else at * STEP - held.first
            bias = position_bias(terms.position, held.head, distance, BLOCK, STEP, KEYS_HELD, PTX)
        if len(terms.time):
            times, survey = tile_times(terms.time, held.tile, held.head, held.times, survey, at, STEP, KEYS_HELD, PTX)
    return Fetched(at * STEP, bias, times), survey


@triton.jit
def _pairs(x: tl.tensor, held: Held, fetched: Fetched, KEYS_HELD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The positions of a tile's queries and keys."""
    rows = held.first + tl.arange(0, x.shape[0])[:, None]
    columns = fetched.first + tl.arange(0, x.shape[1])[None, :]
    if KEYS_HELD:
        rows, columns = columns, rows
    return rows, columns


@triton.jit
def rescore(
    half: tl.tensor, terms: Terms, held: Held, fetched: Fetched, KEYS_HELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Add the biases to a tile of half scores, and hide the pairs that are masked or dropped."""
    if terms is not None:
        i, j = _pairs(half, held, fetched, KEYS_HELD)
        if len(terms.position):
            half += fetched.position_bias
        if len(terms.time):
            half = add_time_bias(half, terms.time, held.head, held.times, fetched.times, KEYS_HELD, PTX)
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
        add_position_gradient(terms.position, terms.position_grad, held.head, fetched.first - held.first, dscores)
    if len(terms.time_grad):
        add_time_gradient(terms.time, terms.time_grad, held.head, held.times, fetched.times, dscores, PTX)
    if len(terms.bias_grad):
        i, j = _pairs(dscores, held, fetched, False)
        add_dense(terms.bias_grad, held.tile, held.head, i, j, dscores)
