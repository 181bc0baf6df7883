"""The terms on a call's scores, as the one argument that the kernels take, and the scratch memory behind it."""

from typing import Any, NamedTuple

import torch

from hstu_ops._call import Call, dense_terms, has_own_queries
from hstu_ops._kernels.runtime.arguments import Given, Region
from hstu_ops._kernels.signature import Signature

from .accumulators import Accumulators, accumulator_bytes
from .block_times import BLOCKS_PER_PROGRAM, BlockTimes
from .buckets import BUCKETS, LOOK_UP_BYTES
from .dense import Dense, describe_dense
from .dropout import DRAWS, Dropout
from .position import Position, padded_width
from .time import Time, TimeGrad

_RANGE_BYTES = 16 * BLOCKS_PER_PROGRAM.value


class Terms(NamedTuple):
    """A part that is empty is compiled out. It cannot be None: Triton 3.6 fails to test a tuple that holds one."""

    position: Position | tuple[()] = ()
    time: Time | tuple[()] = ()
    bias: Dense | tuple[()] = ()
    mask: Dense | tuple[()] = ()
    dropout: Dropout | tuple[()] = ()
    position_grad: Accumulators | tuple[()] = ()
    time_grad: TimeGrad | tuple[()] = ()
    bias_grad: Dense | tuple[()] = ()


def needs_ordered_bias_gradient(signature: Signature) -> bool:
    """Whether sequences or heads share an `attn_bias`, in a call whose additions to its gradient must not race."""
    call, regime = signature.call, signature.regime
    if call.attn_bias is None or not regime.deterministic:
        return False
    return (call.attn_bias.shape[0] == 1 and not regime.has_one_sequence) or call.attn_bias.shape[1] < call.q.shape[1]


def _block_times(side: str) -> BlockTimes:
    return BlockTimes(Region(f"{side}_block_times", torch.int32), Region(f"{side}_time_ranges", torch.int64))


class TermsPlan:
    """`terms` is what to bind. `zeroed` and `filled` are the bytes of regions that every call needs alike."""

    def __init__(self, signature: Signature, block_n: int) -> None:
        call, grads, self._ordered = signature.call, signature.grads, signature.regime.deterministic
        self._heads, self._block_n = call.q.shape[1], block_n
        self.zeroed: dict[str, int] = {}
        self.filled: dict[str, int] = {}
        parts: dict[str, Any] = {
            name.removeprefix("attn_"): describe_dense(name, x.shape, x.stride(), call.is_cross)
            for name, x in dense_terms(call).items()
        }
        if call.position_bias is not None:
            width = padded_width(call.position_bias.shape[1])
            parts["position"] = Position(Region("halves", torch.float32), width)
            self.filled["halves"] = 4 * self._heads * width
        are_apart = call.query_times is not None or has_own_queries(call)
        self.has_query_blocks = call.time_bias is not None and grads is not None and are_apart
        if call.time_bias is not None:
            blocks = _block_times("query" if self.has_query_blocks else "key"), _block_times("key")
            parts["time"] = Time(Region("look_up", torch.int64), Given("query_times"), Given("key_times"), *blocks)
            self.filled["look_up"] = self._heads * LOOK_UP_BYTES
        if call.dropout_pr > 0:
            parts["dropout"] = Dropout(Given("dropout_seed"), float(round(call.dropout_pr * DRAWS)))
        if grads is not None:
            if grads.attn_bias is not None:
                parts["bias_grad"] = describe_dense(
                    "dattn_bias", call.attn_bias.shape, grads.attn_bias.stride(), call.is_cross
                )
            if grads.position_bias is not None:
                parts["position_grad"] = self._accumulators("position_sums")
                self.zeroed["position_sums"] = accumulator_bytes(self._heads * width, self._ordered)
            if grads.time_bias is not None:
                parts["time_grad"] = TimeGrad(self._accumulators("time_sums"), Given("last_copy"))
        self.terms = Terms(**parts)

    def _accumulators(self, name: str) -> Accumulators:
        self.zeroed["visited_blocks"] = 8
        sums = Region(name, torch.int64 if self._ordered else torch.float64)
        return Accumulators(sums, Region("visited_blocks", torch.int64))

    def give(self, call: Call, given: dict[str, Any], zeroed: dict[str, int], filled: dict[str, int]) -> None:
        """Add this call's tensors and numbers to `given`, and the bytes of the regions that follow its sizes."""
        terms = self.terms
        given["position_bias"], given["time_bias"] = call.position_bias, call.time_bias
        given["attn_bias"], given["attn_mask"] = call.attn_bias, call.attn_mask
        if terms.dropout and call.dropout_seed is not None:
            given["dropout_seed"] = call.dropout_seed.contiguous()
        if terms.time and call.key_times is not None:
            key_times = given["key_times"] = call.key_times.contiguous()
            given["query_times"] = key_times if call.query_times is None else call.query_times.contiguous()
            rows = BLOCKS_PER_PROGRAM.value * self._block_n
            programs = given["key_time_programs"] = (given["key_rows"] + given["batch"] * self._block_n) // rows + 1
            filled["key_block_times"], filled["key_time_ranges"] = 4 * rows * programs, _RANGE_BYTES * programs
            if self.has_query_blocks:
                programs = given["query_time_programs"] = (
                    given["query_rows"] + given["batch"] * self._block_n
                ) // rows + 1
                filled["query_block_times"], filled["query_time_ranges"] = 4 * rows * programs, _RANGE_BYTES * programs
        if terms.time_grad:
            copies = 32 if self._ordered else min(max(1 << (given["query_rows"] // 512 - 1).bit_length(), 32), 512)
            given["last_copy"] = copies - 1
            zeroed["time_sums"] = accumulator_bytes(self._heads * BUCKETS.value * copies, self._ordered)
