"""Plans the launches of the portable kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import SCHEDULE_TILE, Call, Grads, dense_terms, has_own_queries, has_ranges, has_terms, key_rows_of
from hstu_ops._kernels.masks.list_sizes import LIST_BLOCK
from hstu_ops._kernels.prologue import Prologue
from hstu_ops._kernels.registry import Plan, warn_once
from hstu_ops._kernels.runtime.arguments import Given, Region
from hstu_ops._kernels.runtime.descriptor import describe, is_describable
from hstu_ops._kernels.runtime.launcher import CompileOptions, Kernel, Launch
from hstu_ops._kernels.runtime.operands import Operands
from hstu_ops._kernels.runtime.target import Target, target_of
from hstu_ops._kernels.schedule.split import count_splits
from hstu_ops._kernels.score.activation import uses_fast_tanh
from hstu_ops._kernels.score.gradients import TableGradients
from hstu_ops._kernels.score.terms import needs_ordered_bias_gradient
from hstu_ops._kernels.signature import Signature, Spec
from hstu_ops._private_apis import triton as internals

from . import tuning
from .add_splits import hstu_add_splits, programs_for_sum
from .backward import hstu_backward_portable
from .forward import hstu_forward_portable
from .shared_bias import hstu_shared_bias_gradient

_WIDEST_HEAD = 256
# Offsets inside a tile are 32-bit.
_LONGEST_ROW_STRIDE = 2**31 // (2 * SCHEDULE_TILE)
_INPUTS = ("q", "k", "v", "dout")


def refusal(signature: Signature) -> str | None:
    call = signature.call
    q = call.q
    if q.dtype == torch.float64:
        return "the kernels take bf16, fp16 and fp32, not fp64"
    if q.dtype == torch.bfloat16 and target_of(q.device).vendor == "interpreter":
        return "Triton's interpreter computes bf16 wrongly"
    if max(q.shape[2], call.v.shape[-1]) > _WIDEST_HEAD:
        return f"the head dims are {q.shape[2]} and {call.v.shape[-1]}, and the kernels take at most {_WIDEST_HEAD}"
    return None


def is_preferred(signature: Signature) -> bool:
    return True


def plan(signature: Signature) -> Plan:
    return _Forward(signature) if signature.grads is None else _Backward(signature)


class _Pass:
    """What the launches of one pass share."""

    def __init__(self, signature: Signature, packed: tuple[str, ...] = ()) -> None:
        call = signature.call
        q = call.q
        self.device, target = q.device, target_of(q.device)
        self.operands = Operands(signature, _has_short_strides, packed)
        specs = self.operands.specs
        self.tma = _uses_tma(call.enable_tma, target, [specs[name] for name in _INPUTS if name in specs])
        self.config = _config_for(signature, target, self.tma)
        self.prologue = Prologue(signature, self.config.block_n)

        strides = {f"target_{name}_{axis}": 0 for name in "kv" for axis in ("row", "head")}
        for name, x in specs.items():
            row, head, _ = x.strides[-3:]
            strides |= {f"{name}_row": row, f"{name}_head": head if x.shape[-2] > 1 else 0}
        for name in "kv":
            strides[f"{name}_page"] = 0 if call.page_ids is None else specs[name].strides[0]
        self.unit = math.gcd(16 // q.dtype.itemsize, *strides.values())
        qk_dim, v_dim = q.shape[2], call.v.shape[-1]
        self.bound = self.prologue.arguments | {name: stride // self.unit for name, stride in strides.items()}
        self.bound |= {"target_k_data": None, "target_v_data": None} | {f"{name}_data": Given(name) for name in specs}
        self.bound |= {
            "heads": q.shape[1],
            "QK_DIM": qk_dim,
            "QK_WIDTH": _width(qk_dim),
            "V_DIM": v_dim,
            "V_WIDTH": _width(v_dim),
            "HEADS_PER_KEY": q.shape[1] // call.k.shape[-2],
            "UNIT": self.unit,
            "FAST_TANH": uses_fast_tanh(target, q.dtype),
            "PRECISION": "tf32" if signature.regime.tf32 and target.vendor == "cuda" else "ieee",
            "PTX": target.vendor == "cuda",
            "TMA": self.tma,
            "BLOCK_M": self.config.block_m,
            "BLOCK_N": self.config.block_n,
        }
        self.programs_per_tile = SCHEDULE_TILE // self.config.block_m

    def source(self, name: str, rows: int) -> Given:
        """An input, to load this many rows of at a time."""
        x = self.operands.specs[name]
        return describe(internals.TensorDescriptor, name, x, rows, _width(x.shape[-1])) if self.tma else Given(name)

    def bind(self, kernel: Kernel, stages: int, **own: Any) -> Launch:
        options = CompileOptions(self.config.warps, stages, self.config.registers)
        return kernel.bind(self.device, options, self.bound | own)


class _Forward(_Pass):
    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        call, config = signature.call, self.config
        self.heads, self.is_split = call.q.shape[1], signature.regime.key_splits > 1
        page = 0 if call.page_ids is None else call.k.shape[1]
        self.attend = self.bind(
            hstu_forward_portable,
            # Page ids take a stage of the pipeline before each stage of keys.
            2 * config.stages - 1 if page else config.stages,
            q_data=self.source("q", config.block_m),
            k_data=self.source("k", config.block_n),
            v_data=self.source("v", config.block_n),
            PAGE=page,
            SPLIT=self.is_split,
            **({"out_data": _partials("out")} if self.is_split else {"out_split": 0, "splits": 1}),
        )
        self.add_splits = _SplitSum("out", self.device)

    def __call__(self, call: Call, out: Tensor) -> None:
        splits, regions = 1, {}
        if self.is_split:
            splits = count_splits(
                out.shape[0], self.heads, key_rows_of(call), call.seq_offsets.shape[0] - 1, self.device
            )
            regions["out_partials"] = 4 * splits * out.numel()
        given = self.prologue(call, regions)
        self.operands.give(call, out, given)
        if self.is_split:
            given["splits"], given["out_split"] = splits, out.numel() // self.unit
        self.attend((given["table_rows"] - 1) * self.programs_per_tile * self.heads * splits, given)
        if self.is_split:
            self.add_splits(given)


class _Half(NamedTuple):
    """A launch of the backward kernel."""

    launch: Launch
    table: str
    sums: dict[str, "_SplitSum"]  # of its results, if it is split


class _Backward(_Pass):
    def __init__(self, signature: Signature) -> None:
        call, regime = signature.call, signature.regime
        self.split_results = ("dq",) * (regime.key_splits > 1) + ("dk", "dv") * (regime.query_splits > 1)
        super().__init__(signature, self.split_results)
        config, terms, self.key_heads = self.config, self.prologue.terms, call.k.shape[1]
        self.tables = TableGradients(signature, self.prologue.arguments)
        self.shared_bias = None
        if terms is not None and terms.bias_grad and needs_ordered_bias_gradient(signature):
            self.owns_all_rows = has_own_queries(call) and not call.is_cross and call.attn_bias.shape[0] == 1
            own = {"terms": terms._replace(position_grad=(), time_grad=()), "ALL_ROWS": self.owns_all_rows}
            self.shared_bias = self.bind(hstu_shared_bias_gradient, 1, TMA=False, **own)
            terms = terms._replace(bias_grad=())
        # The kernel holds a block of each input, and streams each.
        self.bound |= {f"{name}_held": self.source(name, config.block_m) for name in _INPUTS}
        self.bound |= {f"{name}_streamed": self.source(name, config.block_n) for name in _INPUTS}
        self.bound |= {"terms": terms, "heads": self.key_heads, "OWN_QUERIES": has_own_queries(call)}
        if has_own_queries(call) or (terms is not None and (terms.time or terms.dropout)):
            self.halves = [self._half("key_table", "dk", "dv"), self._half("table", "dq")]
        else:
            self.halves = [self._half("table", "dk", "dv", "dq")]

    def _half(self, table: str, *results: str) -> _Half:
        sums = {name: _SplitSum(name, self.device) for name in results if name in self.split_results}
        own: dict[str, Any] = {f"{name}_data": _partials(name) for name in sums} or {"splits": 1, "split_rows": 0}
        own |= {"table": self.bound[table], "FOR_KEYS": "dk" in results, "FOR_QUERIES": "dq" in results}
        return _Half(self.bind(hstu_backward_portable, self.config.stages, SPLIT=bool(sums), **own), table, sums)

    def __call__(self, call: Call, grads: Grads) -> None:
        splits, regions = {}, {}
        for name in self.split_results:
            result, streamed = getattr(grads, name), call.k if name == "dq" else call.q
            sequences = call.seq_offsets.shape[0] - 1
            splits[name] = count_splits(result.shape[0], self.key_heads, streamed.shape[0], sequences, self.device)
            regions[f"{name}_partials"] = 4 * splits[name] * result.numel()
        given = self.prologue(call, regions)
        self.operands.give(call, grads, given)
        self.tables.begin(grads, given)
        if self.shared_bias is not None and grads.attn_bias is not None:
            sequences, heads, queries, keys = grads.attn_bias.shape
            tiles = -(-queries // SCHEDULE_TILE) if sequences == 1 else given["table_rows"] - 1
            row_blocks = 1 if self.owns_all_rows else tiles * self.programs_per_tile
            self.shared_bias(row_blocks * heads * -(-keys // self.config.block_n), given)
        for launch, table, sums in self.halves:
            given["splits"] = 1
            for name in sums:
                given["splits"], given["split_rows"] = splits[name], given[name].shape[0]
            launch((given[f"{table}_rows"] - 1) * self.programs_per_tile * self.key_heads * given["splits"], given)
            for add_splits in sums.values():
                add_splits(given)
        self.tables.finish(given)
        self.operands.copy_back(grads, given)


def _partials(result: str) -> Region:
    """One fp32 copy of a result for each split."""
    return Region(f"{result}_partials", torch.float32)


class _SplitSum:
    def __init__(self, result: str, device: torch.device) -> None:
        self._result = result
        self._launch = hstu_add_splits.bind(
            device, CompileOptions(), {"partials": _partials(result), "out": Given(result)}
        )

    def __call__(self, given: dict[str, Any]) -> None:
        elements = given["elements"] = given[self._result].numel()
        self._launch(programs_for_sum(elements), given)


def _config_for(signature: Signature, target: Target, tma: bool) -> tuning.Config:
    call, backward = signature.call, signature.grads is not None
    key = target, backward, call.q.dtype.itemsize, _width(max(call.q.shape[2], call.v.shape[-1]))
    config = (
        tuning.scoring_config_for(*key, bool(dense_terms(call))) if has_terms(call) else tuning.config_for(*key, tma)
    )
    if has_ranges(call):
        config = config._replace(block_n=min(config.block_n, LIST_BLOCK))
    if internals.VERSION < (3, 5) and target.capability >= 100 and backward and call.k.shape[1] < call.q.shape[1]:
        # Triton 3.4 crashes on accumulators in tensor memory under the loop over heads. Short blocks use registers.
        return config._replace(block_m=min(config.block_m, 32))
    return config


def _has_short_strides(x: Spec) -> bool:
    row, _, column = x.strides[-3:]
    return (column == 1 or x.shape[-1] == 1) and row < _LONGEST_ROW_STRIDE


def _width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def _uses_tma(wanted: bool | None, target: Target, inputs: list[Spec]) -> bool:
    if wanted is False or (wanted is None and (target.capability != 90 or inputs[0].dtype == torch.float32)):
        return False
    if target.capability < 90 and target.vendor != "interpreter":
        obstacle = "this GPU has no TMA"
    elif internals.VERSION < (3, 5):
        obstacle = "TMA needs Triton 3.5 or newer"
    elif target.capability >= 100 and internals.FULL_VERSION < (3, 7, 1):
        obstacle = "on Blackwell, TMA descriptors can fault before Triton 3.7.1"
    elif len(inputs[1].shape) == 4:
        obstacle = "the portable kernels gather paged keys row by row"
    elif not all(map(is_describable, inputs)):
        obstacle = "TMA needs addresses and strides that are positive multiples of 16 bytes"
    else:
        return True
    if wanted:
        warn_once(f"enable_tma=True, but {obstacle}; using pointer loads")
    return False
