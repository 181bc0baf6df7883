"""The passes over one tile. Loader, workers and storers all follow `run_passes`, so they cannot disagree and hang.

A pass holds 128 rows of one or two tensors, 64 for each worker, and streams two others past them:

    result   held       streamed    sums
    out      q          k, v        weights . v
    dq       q, dout    k, v        dscores . k
    dv       k          q, dout     weights . dout
    dk       k, v       q, dout     dscores . q

Each result leaves through the slot of a held tile. Up to width 128, the dk pass also sums dv.

A backward tile is two work items: one for its keys (dk and dv) and one for its queries (dq).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hstu_ops._kernels.masks.blocks import Walk, steps_of, walk_keys, walk_queries
from hstu_ops._kernels.masks.hstu import Rule, Sight, sight_of
from hstu_ops._kernels.schedule.paging import Paging
from hstu_ops._kernels.schedule.table import TILE, Tile, is_blank
from hstu_ops._kernels.score.scale import Scale

from .compat import gl, gluon

WORKER_ROWS = gl.constexpr(64)


@dataclass(frozen=True)
class Settings:
    """Everything that a kernel is compiled for, besides its descriptors' types."""

    backward: bool
    heads_per_key: int
    mask: int
    scale: int
    has_terms: bool
    width: int
    page: int  # rows in a page of k and v; 0 if they are not paged
    step: int  # streamed rows in a slot
    held_slots: int  # for each worker
    stream_slots: int
    residents: int  # programs on each processor
    holds_keys: bool = False

    @property
    def for_keys(self) -> "Settings":
        return replace(self, holds_keys=True)

    @property
    def launch_registers(self) -> int:
        """Each of the three warpgroups starts with this many. That of the loader and storers gives most away."""
        return 512 // (3 * self.residents) // 8 * 8

    @property
    def transfer_registers(self) -> int:
        return 48 - 8 * self.residents if self.page else 24

    @property
    def worker_registers(self) -> int:
        return (3 * self.launch_registers - self.transfer_registers) // 2 // 8 * 8


class Job(NamedTuple):
    """The kernel's arguments."""

    inputs: tuple  # descriptors of q, k, v, and dout in the backward
    results: tuple  # descriptors of out, or of dq, dk and dv
    rule: Rule
    scale: Scale
    half_alpha: gl.tensor
    paging: Paging
    page_stride: gl.tensor  # in rows
    terms: tuple  # `Terms`, or empty


class Item(NamedTuple):
    tile: Tile
    for_keys: gl.tensor  # 0 or 1


class Pass(NamedTuple):
    tile: Tile
    sight: Sight
    head: gl.tensor  # of the held tensors and the results
    held: tuple
    streamed: tuple
    results: tuple


@gluon.jit
def run_passes(
    role: gl.constexpr, pipes: gl.tuple, turns: gl.tuple, job: Job, item: Item, SIDE: gl.constexpr, S: gl.constexpr
) -> tuple:
    """Call `role` for each pass. It returns its new turns."""
    tile = item.tile
    sight = sight_of(tile, job.rule, S.mask)
    if S.backward:
        q, k, v, dout = job.inputs
        dq, dk, dv = job.results
        K: gl.constexpr = gl.constexpr(S.for_keys)
        if item.for_keys == 0:
            for member in range(S.heads_per_key):
                head = tile.head * S.heads_per_key + member
                turns = role(pipes, turns, job, Pass(tile, sight, head, (q, dout), (k, v), (dq,)), SIDE, S)
        elif S.width <= 128:
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k, v), (q, dout), (dk, dv)), SIDE, K)
        else:
            # Two sums this wide do not fit in the registers.
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k,), (q, dout), (dv,)), SIDE, K)
            turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (k, v), (q, dout), (dk,)), SIDE, K)
    else:
        q, k, v = job.inputs
        turns = role(pipes, turns, job, Pass(tile, sight, tile.head, (q,), (k, v), job.results), SIDE, S)
    return turns


@gluon.jit
def first_row(tile: Tile, SIDE: gl.constexpr) -> gl.tensor:
    """Where a worker's rows begin among the sequence's queries. It has none if that is past the last."""
    return tile.row + SIDE * WORKER_ROWS


@gluon.jit
def walk_from(work: Pass, row: gl.tensor, ROWS: gl.constexpr, S: gl.constexpr) -> Walk:
    if S.holds_keys:
        walk = walk_queries(work.sight, row, ROWS, S.step)
    else:
        walk = walk_keys(work.sight, work.tile.length - work.tile.queries + row, ROWS, S.step)
    return walk


@gluon.jit
def streamed_walk(work: Pass, S: gl.constexpr) -> tuple[Walk, gl.tensor]:
    """The tiles that the loader streams for both workers, and their number."""
    walk = walk_from(work, work.tile.row, TILE, S)
    return walk, gl.where(is_blank(work.tile), 0, steps_of(walk))
