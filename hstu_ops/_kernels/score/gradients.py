"""The launches on either side of a backward kernel that sums the bias tables' gradients."""

from typing import Any

import torch
import triton
import triton.language as tl

from hstu_ops._call import SCHEDULE_TILE, Grads
from hstu_ops._kernels.masks.blocks import blocks_of
from hstu_ops._kernels.masks.hstu import MaskParams, mask_of
from hstu_ops._kernels.runtime.arguments import Region
from hstu_ops._kernels.runtime.launcher import CompileOptions, kernel
from hstu_ops._kernels.schedule.table import TILE, count_items, nan_if_malformed, read_item
from hstu_ops._kernels.signature import Signature

from .accumulators import MOST_EXACT_BLOCKS, Accumulators
from .position import collect_positions, programs_for_positions
from .terms import Terms
from .time import TimeGrad, collect_times


@kernel(triton.jit)
def hstu_count_blocks(
    table: tl.tensor,
    visited_blocks: tl.tensor,
    lists: tl.tuple,
    causal: tl.int32,
    window: tl.int32,
    full_rows: tl.int32,
    prefix: tl.int32,
    group: tl.int32,
    MASK: tl.constexpr,
    RANGES: tl.constexpr,
) -> None:
    if tl.program_id(0) < count_items(table, 1):
        tile = read_item(table, tl.program_id(0), 1)
        mask = mask_of(tile, MaskParams(causal, window, full_rows, prefix, group), MASK)
        _, _, steps = blocks_of(lists, tile, mask, tile.row, TILE, TILE // 2, False, MASK, RANGES)
        tl.atomic_add(visited_blocks, tl.cdiv(steps, 2).to(tl.int64), sem="relaxed")


@kernel(triton.jit)
def hstu_collect_gradients(
    table: tl.tensor,
    position_sums: Accumulators,
    time_sums: TimeGrad,
    dposition_bias: tl.tensor,
    dtime_bias: tl.tensor,
    position_programs: tl.int32,
    position_entries: tl.int32,
    position_heads: tl.int32,
    time_entries: tl.int32,
    time_heads: tl.int32,
) -> None:
    """The first programs write the position table's gradient. A row of a table sums that many heads."""
    program, nan = tl.program_id(0), nan_if_malformed(table)
    if len(position_sums):
        if program < position_programs:
            collect_positions(program, position_sums, dposition_bias, position_entries, position_heads, nan)
    if len(time_sums):
        if program >= position_programs:
            collect_times(program - position_programs, time_sums, dtime_bias, time_entries, time_heads, nan)


class TableGradients:
    """Call `begin` between the prologue and the backward kernel, and `finish` after it."""

    def __init__(self, signature: Signature, arguments: dict[str, Any]) -> None:
        """`arguments` are the prologue's."""
        call, terms = signature.call, arguments["terms"] or Terms()
        heads, device = call.q.shape[1], call.q.device
        position_rows, position_entries = call.position_bias.shape if terms.position_grad else (1, 0)
        time_rows, time_entries = call.time_bias.shape if terms.time_grad else (1, 0)
        position_programs = programs_for_positions(position_rows, position_entries)
        self._programs = position_programs + time_rows * time_entries
        self._counts = signature.regime.deterministic and self._programs > 0
        self._count = hstu_count_blocks.bind(
            device, CompileOptions(1), arguments | {"visited_blocks": Region("visited_blocks", torch.int64)}
        )
        bound = {
            "table": arguments["table"],
            "position_sums": terms.position_grad,
            "time_sums": terms.time_grad,
            "position_programs": position_programs,
            "position_entries": position_entries,
            "position_heads": heads // position_rows,
            "time_entries": time_entries,
            "time_heads": heads // time_rows,
        }
        self._collect = hstu_collect_gradients.bind(device, CompileOptions(8), bound)

    def begin(self, grads: Grads, given: dict[str, Any]) -> None:
        given["dposition_bias"], given["dtime_bias"] = grads.position_bias, grads.time_bias
        given["dattn_bias"] = grads.attn_bias
        if self._counts and given["table_rows"] * (given["key_rows"] // SCHEDULE_TILE + 1) >= MOST_EXACT_BLOCKS.value:
            self._count(given["table_rows"] - 1, given)

    def finish(self, given: dict[str, Any]) -> None:
        if self._programs:
            self._collect(self._programs, given)
