"""The optional terms on a step's tiles: biases and their gradients, the dense mask, and dropout."""

import torch
from torch import Tensor

from hstu_ops._call import Call
from hstu_ops._kernels.pytorch.tiles import Tiles

_TIME_BUCKET_WIDTH = 0.301


def table_indices(call: Call, tiles: Tiles) -> dict[str, Tensor]:
    """Where each pair reads each bias table, [tiles, queries, keys], by the table's name in `Call` and `Grads`."""
    indices = {}
    if call.position_bias is not None:
        reach = call.position_bias.shape[1] // 2
        distance = tiles.key_positions[:, None] - tiles.query_positions[:, :, None]
        indices["position_bias"] = distance.clamp_(-reach, reach).add_(reach)
    if call.time_bias is not None:
        assert call.key_times is not None
        query_times = call.key_times if call.query_times is None else call.query_times
        gap = query_times[tiles.query_rows][:, :, None] - call.key_times[tiles.key_rows][:, None]
        bucket = gap.double().abs_().clamp_(min=1).log_().div_(_TIME_BUCKET_WIDTH).long()
        indices["time_bias"] = bucket.clamp_(max=call.time_bias.shape[1] - 1)
    return indices


def read_table(table: Tensor, index: Tensor) -> Tensor:
    """[tiles, heads or 1, queries, keys]."""
    return table.gather(1, index.view(1, -1).expand(len(table), -1)).view(-1, *index.shape).transpose(0, 1)


def dense_index(dense: Tensor, tiles: Tiles) -> tuple[Tensor, ...]:
    """Picks [tiles, heads or 1, queries, keys] out of a dense bias or mask."""
    sequence = tiles.sequence if len(dense) > 1 else torch.zeros_like(tiles.sequence)
    return (
        sequence[:, None, None, None],
        torch.arange(dense.shape[1], device=dense.device)[:, None, None],
        tiles.query_positions[:, None, :, None],
        tiles.key_positions[:, None, None, :],
    )


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in place. int32 wraps as uint32 does; the masks make the shifts logical."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x85EBCA6B - 2**32
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x *= 0xC2B2AE35 - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


def dropped(call: Call, tiles: Tiles) -> Tensor:
    """Which weights dropout removes, [tiles, heads, queries, keys]. The kernels make the same draw."""
    assert call.dropout_seed is not None
    row_seed, key_seed = call.dropout_seed
    head = torch.arange(call.q.shape[1], dtype=torch.int32, device=row_seed.device)[:, None]
    row_key = _mix(_mix(tiles.query_rows.int() ^ row_seed)[:, None] + head)
    key_key = _mix(tiles.key_positions.int() + key_seed)
    draw = (_mix(row_key[..., None] ^ key_key[:, None, None]) >> 8).bitwise_and_(0xFFFFFF)
    return draw < round(call.dropout_pr * 2**24)
