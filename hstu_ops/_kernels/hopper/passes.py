"""The passes over one tile. Producer, consumers and storers all follow `run_passes`, so they cannot disagree and hang.

A pass holds 128 rows of one or two tensors, 64 for each consumer, and streams two others past them:

    result   held       streamed    sums
    out      q          k, v        weights . v
    dq       q, dout    k, v        dscores . k
    dv       k          q, dout     weights . dout
    dk       k, v       q, dout     dscores . q

Each result leaves through the stage of a held tile. Up to width 128, the dk pass also sums dv.

A backward tile is two work items: one for its keys (dk and dv) and one for its queries (dq).
"""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from hstu_ops._kernels.masks.blocks import BlockRuns, count_steps, key_blocks, query_blocks
from hstu_ops._kernels.masks.hstu import MaskParams, SequenceMask, mask_of
from hstu_ops._kernels.schedule.paging import Paging
from hstu_ops._kernels.schedule.table import TILE, Tile, is_blank
from hstu_ops._kernels.score.scale import Scale
from hstu_ops._private_apis.gluon import gl, gluon

CONSUMER_ROWS = gl.constexpr(64)


@dataclass(frozen=True)
class Traits:
    """Everything that a kernel is compiled for, besides its descriptors' types."""

    backward: bool
    heads_per_key: int
    mask: int
    scale: int
    has_terms: bool
    width: int
    page: int  # rows in a page of k and v; 0 if they are not paged
    block_n: int  # streamed rows in a stage
    held_stages: int  # for each consumer
    stream_stages: int
    ctas_per_sm: int
    consumer_registers: int
    transfer_registers: int  # of the producer and the storers
    holds_keys: bool = False

    @property
    def for_keys(self) -> "Traits":
        return replace(self, holds_keys=True)

    def as_argument(self) -> str:
        """Triton writes a kernel's constants as JSON for its hooks, which a dataclass cannot be."""
        return " ".join(f"{name}={value:d}" for name, value in asdict(self).items())


@gluon.constexpr_function
def traits_of(argument: str) -> Traits:
    return Traits(**{pair.split("=")[0]: int(pair.split("=")[1]) for pair in argument.split()})  # type: ignore[arg-type]


class Job(NamedTuple):
    """The kernel's arguments."""

    inputs: tuple  # descriptors of q, k, v, and dout in the backward
    results: tuple  # descriptors of out, or of dq, dk and dv
    params: MaskParams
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
    mask: SequenceMask
    head: gl.tensor  # of the held tensors and the results
    held: tuple
    streamed: tuple
    results: tuple


@gluon.jit
def run_passes(
    role: gl.constexpr, pipes: gl.tuple, counts: gl.tuple, job: Job, item: Item, SIDE: gl.constexpr, T: gl.constexpr
) -> tuple:
    """Call `role` for each pass. It returns its new counts."""
    tile = item.tile
    mask = mask_of(tile, job.params, T.mask)
    if T.backward:
        q, k, v, dout = job.inputs
        dq, dk, dv = job.results
        K: gl.constexpr = gl.constexpr(T.for_keys)
        if item.for_keys == 0:
            for member in range(T.heads_per_key):
                head = tile.head * T.heads_per_key + member
                counts = role(pipes, counts, job, Pass(tile, mask, head, (q, dout), (k, v), (dq,)), SIDE, T)
        elif T.width <= 128:
            counts = role(pipes, counts, job, Pass(tile, mask, tile.head, (k, v), (q, dout), (dk, dv)), SIDE, K)
        else:
            # Two sums this wide do not fit in the registers.
            counts = role(pipes, counts, job, Pass(tile, mask, tile.head, (k,), (q, dout), (dv,)), SIDE, K)
            counts = role(pipes, counts, job, Pass(tile, mask, tile.head, (k, v), (q, dout), (dk,)), SIDE, K)
    else:
        q, k, v = job.inputs
        counts = role(pipes, counts, job, Pass(tile, mask, tile.head, (q,), (k, v), job.results), SIDE, T)
    return counts


@gluon.jit
def first_row(tile: Tile, SIDE: gl.constexpr) -> gl.tensor:
    """Where a consumer's rows begin among the sequence's queries. It has none if that is past the last."""
    return tile.row + SIDE * CONSUMER_ROWS


@gluon.jit
def blocks_from(work: Pass, row: gl.tensor, ROWS: gl.constexpr, T: gl.constexpr) -> BlockRuns:
    if T.holds_keys:
        blocks = query_blocks(work.mask, row, ROWS, T.block_n)
    else:
        blocks = key_blocks(work.mask, work.tile.length - work.tile.queries + row, ROWS, T.block_n)
    return blocks


@gluon.jit
def streamed_blocks(work: Pass, T: gl.constexpr) -> tuple[BlockRuns, gl.tensor]:
    """The tiles that the producer streams for both consumers, and their number."""
    blocks = blocks_from(work, work.tile.row, TILE, T)
    return blocks, gl.where(is_blank(work.tile), 0, count_steps(blocks))
