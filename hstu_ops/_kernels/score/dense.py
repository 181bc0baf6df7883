"""`attn_bias`, its gradient and `attn_mask`: tensors of [batch or 1, heads or 1, queries, keys], with any strides."""

from typing import NamedTuple

import triton
import triton.language as tl

from hstu_ops._kernels.runtime.arguments import Given
from hstu_ops._kernels.schedule.table import Tile, query_shift


class Dense(NamedTuple):
    data: tl.tensor
    size: tl.tensor  # its keys
    from_first_query: tl.tensor  # 1 if its rows count the queries, and 0 if they are positions
    sequence_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor


def describe_dense(name: str, shape: tuple[int, ...], strides: tuple[int, ...], is_cross: bool) -> Dense:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return Dense(Given(name), shape[3], int(is_cross), *strides)


@triton.jit
def _addresses(x: Dense, tile: Tile, head: tl.tensor, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    corner = x.data + tile.sequence.to(tl.int64) * x.sequence_stride + head.to(tl.int64) * x.head_stride
    # Keys stop at N, which allows wide accesses. Those past the sequence's end are hidden by the mask.
    corner -= (x.from_first_query * query_shift(tile)).to(tl.int64) * x.query_stride
    return corner + i.to(tl.int64) * x.query_stride + j.to(tl.int64) * x.key_stride, (i < tile.length) & (j < x.size)


@triton.jit
def load_dense(x: Dense, tile: Tile, head: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    addresses, inside = _addresses(x, tile, head, i, j)
    return tl.load(addresses, inside, 0)


@triton.jit
def add_dense(x: Dense, tile: Tile, head: tl.tensor, i: tl.tensor, j: tl.tensor, values: tl.tensor) -> None:
    addresses, inside = _addresses(x, tile, head, i, j)
    tl.atomic_add(addresses, tl.where(j < tile.length, values, 0.0).to(x.data.dtype.element_ty), inside, sem="relaxed")
