"""The passes over one tile. Loader, workers and storers all follow `run_passes`, so they cannot disagree and hang.

A pass holds 128 rows of one or two tensors, 64 for each worker, and streams two others past them:

    result   held       streamed    sums
    out      q          k, v        weights . v
    dq       q, dout    k, v        dscores . k
    dv       k          q, dout     weights . dout
    dk       k, v       q, dout     dscores . q

Each result leaves through the slot of a held tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.mask import Rule, Sight, sight_of
from ..common.scale import Scale
from ..common.schedule import TILE, Tile, is_blank
from ..common.walk import Walk, steps_of, walk_keys, walk_queries
from .compat import gl, gluon

WORKER_ROWS = gl.constexpr(64)


@dataclass(frozen=True)
class Settings:
    """Everything that a kernel is compiled for, besides its descriptors' types."""

    backward: bool
    heads_per_key: int
    mask: int
    scale: int
    width: int
    step: int  # streamed rows in a slot
    held_slots: int  # for each worker
    stream_slots: int
    in_registers: bool  # keep held tiles in registers, in the passes that have one sum
    overlap: bool  # find one tile's weights while the tensor cores sum the last one's


class Job(NamedTuple):
    """The kernel's arguments."""

    inputs: tuple  # descriptors of q, k, v, and dout in the backward
    results: tuple  # descriptors of out, or of dq, dk and dv
    rule: Rule
    scale: Scale
    half_alpha: gl.tensor


class Pass(NamedTuple):
    tile: Tile
    sight: Sight
    head: gl.tensor  # of the held tensors and the results
    held: tuple
    streamed: tuple
    results: tuple


@gluon.jit
def run_passes(
    role: gl.constexpr, pipes: gl.tuple, turns: gl.tuple, job: Job, tile: Tile, SIDE: gl.constexpr, S: gl.constexpr
) -> tuple:
    """Call `role` for each pass. It is told whether the pass holds keys, and returns its new turns."""
    sight = sight_of(tile, job.rule, S.mask)
    if S.backward:
        q, k, v, dout = job.inputs
        dq, dk, dv = job.results
        if S.width <= 128:
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k, v), (q, dout), (dk, dv)), True, SIDE, S)
        else:
            # Two sums this wide do not fit in the registers.
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k,), (q, dout), (dv,)), True, SIDE, S)
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k, v), (q, dout), (dk,)), True, SIDE, S)
        for member in range(S.heads_per_key):
            head = tile.head * S.heads_per_key + member
            turns = role(pipes, turns, job, Pass(tile, sight, head, (q, dout), (k, v), (dq,)), False, SIDE, S)
    else:
        q, k, v = job.inputs
        turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (q,), (k, v), job.results), False, SIDE, S)
    return turns


@gluon.jit
def first_row(tile: Tile, SIDE: gl.constexpr) -> gl.tensor:
    """Where a worker's rows begin among the sequence's queries. It has none if that is past the last."""
    return tile.row + SIDE * WORKER_ROWS


@gluon.jit
def walk_from(work: Pass, row: gl.tensor, ROWS: gl.constexpr, HOLDS_KEYS: gl.constexpr, S: gl.constexpr) -> Walk:
    if HOLDS_KEYS:
        walk = walk_queries(work.sight, row, ROWS, S.step)
    else:
        walk = walk_keys(work.sight, work.tile.length - work.tile.queries + row, ROWS, S.step)
    return walk


@gluon.jit
def streamed_walk(work: Pass, HOLDS_KEYS: gl.constexpr, S: gl.constexpr) -> tuple[Walk, gl.tensor]:
    """The tiles that the loader streams for both workers, and their number."""
    walk = walk_from(work, work.tile.row, TILE, HOLDS_KEYS, S)
    return walk, gl.where(is_blank(work.tile), 0, steps_of(walk))
