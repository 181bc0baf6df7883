"""What the kernel is compiled for, what it is given, and how programs share the work."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from hstu_ops._private_apis.gluon import gl, gluon

MATRIX_STAGES, TILE_STAGES = gl.constexpr(4), gl.constexpr(6)  # which fill the shared memory
STEP = gl.constexpr(64)  # a consumer's rows, and the columns of u that it takes at a time


@dataclass(frozen=True)
class Traits:
    width: int  # of u
    group_width: int  # of one group of the norm
    counted: int  # of a group's columns. The others are padding, and hold zeros.
    parts: int
    raw_middle: bool  # the middle part is the attention's output before its norm
    silu: bool
    residual: bool
    block_n: int  # an item's columns of y
    tiles_across: int

    def as_argument(self) -> str:
        """Triton writes a kernel's constants as JSON for its hooks, which a dataclass cannot be."""
        return " ".join(f"{value:d}" for value in astuple(self))


@gluon.constexpr_function
def traits_of(argument: str) -> Traits:
    return Traits(*map(int, argument.split()))  # type: ignore[arg-type]


class Job(NamedTuple):
    """The kernel's arguments."""

    u: gl.base_value
    attended: gl.base_value
    matrix: gl.base_value
    x: gl.base_value
    y: gl.base_value
    # A tuple that goes to other warps cannot hold None, so these three may be empty.
    affine: tuple  # the norm's weight and bias
    output_bias: tuple
    seed: tuple
    limit: gl.tensor
    keeps_below: gl.tensor
    scale: gl.tensor
    eps: gl.tensor
    rows: gl.tensor


@gluon.jit
def count_items(job: Job, T: gl.constexpr) -> gl.tensor:
    return gl.cdiv(job.rows, 2 * STEP) * T.tiles_across


@gluon.jit
def place_of(item: gl.tensor, SIDE: gl.constexpr, T: gl.constexpr) -> tuple:
    """A consumer's first row and column. Neighbouring programs share rows, and so find them in L2."""
    return (item // T.tiles_across * 2 + SIDE) * STEP, item % T.tiles_across * T.block_n
