"""Plans the launches that build a call's block lists, or finds those of its schedule."""

from typing import Any

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call, has_own_queries
from hstu_ops._kernels.runtime.arguments import Region, place_regions
from hstu_ops._kernels.runtime.launcher import CompileOptions
from hstu_ops._kernels.signature import Spec, planner

from .build_lists import hstu_list_key_blocks, hstu_list_query_blocks
from .hstu import FULL, GENERAL, mask_arguments
from .list_sizes import list_regions, shared_list_bytes
from .ranges import Lists

_ONE_WARP = CompileOptions(num_warps=1)


class BlockLists:
    """`lists` is what an attention kernel binds, and `count` its RANGES."""

    def __init__(self, call: Call, tables: dict[str, Any], for_keys: bool, buffer: str = "scratch") -> None:
        """`call` holds specs, and `tables` has what stands for `table` and `key_table`."""
        ranges: Any = call.key_ranges
        self.count, self._for_keys = 1 if ranges is None else ranges.shape[1], for_keys
        has_band = call.keys_before >= 0 or call.keys_after >= 0
        self.are_shared = call.block_lists is not None and not has_own_queries(call) and not has_band
        buffer = "block_lists" if self.are_shared else buffer
        sides = [
            Region(f"{side}_{name}", dtype, buffer)
            for side in ("query", "key" if for_keys else "query")
            for name, dtype in (("headers", torch.int32), ("entries", torch.int16))
        ]
        self.lists = Lists(Region("bounds", torch.int64, buffer), *sides)
        bound: dict[str, Any] = tables | mask_arguments(call) | {"lists": self.lists, "RANGES": self.count}
        bound |= {"block_codes": Region("block_codes", torch.int16, buffer)}
        bound |= dict(
            zip(("row_stride", "range_stride", "end_stride"), ranges.strides if ranges else (0,) * 3, strict=True)
        )
        bound |= {"keys_before": min(call.keys_before, MAX_ROWS), "keys_after": min(call.keys_after, MAX_ROWS)}
        bound["PADDED_RANGES"] = 1 << (self.count - 1).bit_length()
        bound["MASK"] = FULL.value if call.is_cross else GENERAL.value  # which covers every kind, in one compile
        self._of_queries = hstu_list_key_blocks.bind(call.q.device, _ONE_WARP, bound)
        self._of_keys = hstu_list_query_blocks.bind(call.q.device, _ONE_WARP, bound)

    def regions(self, given: dict[str, Any], for_keys: bool = False) -> dict[str, int]:
        return list_regions(
            given["query_rows"], given["key_rows"], given["batch"], self.count, for_keys or self._for_keys
        )

    def find(self, buffer: Tensor, given: dict[str, Any]) -> None:
        """In a schedule's buffer, which has both directions."""
        size = shared_list_bytes(given["query_rows"], given["batch"], self.count)
        if buffer.shape != (size,) or not buffer.is_contiguous() or buffer.data_ptr() % 16:
            raise ValueError(f"block_lists must be the {size} bytes built for this call, got {list(buffer.shape)}")
        place_regions(given, "block_lists", buffer, self.regions(given, for_keys=True))

    def build(self, key_ranges: Tensor | None, given: dict[str, Any]) -> None:
        given["key_ranges"] = key_ranges
        self._of_queries(given["table_rows"] - 1, given)
        if self._for_keys:
            self._of_keys(given["key_table_rows"] - 1, given)


@planner
def _plan_shared(ranges: Spec, mask: tuple[tuple[str, Any], ...]) -> BlockLists:
    spec: Any = ranges
    values: dict[str, Any] = {name: value if name == "causal" else min(value, MAX_ROWS) for name, value in mask}
    call = Call(0, 0.0, spec, spec, spec, spec, key_ranges=spec, **values)
    return BlockLists(call, {}, for_keys=True, buffer="block_lists")


def fill_block_lists(buffer: Tensor, table: Tensor, key_ranges: Tensor, batch: int, mask: dict[str, Any]) -> None:
    """Build the lists of both directions, for several calls to share."""
    rows, table = key_ranges.shape[0], table.contiguous()
    spec = Spec(key_ranges.dtype, key_ranges.device, (None, *key_ranges.shape[1:]), key_ranges.stride())
    plan = _plan_shared(spec, tuple(mask.items()))
    given: dict[str, Any] = {
        "table": table,
        "key_table": table,
        "table_rows": table.shape[0],
        "key_table_rows": table.shape[0],
    }
    given |= {"query_rows": rows, "key_rows": rows, "batch": batch}
    plan.find(buffer, given)
    plan.build(key_ranges, given)
