"""One HSTU layer: projection, attention, and a gated output added to the input."""

import enum
import warnings
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from hstu_ops import _functional
from hstu_ops._kernels.registry import runs_on_triton
from hstu_ops._kernels.rowwise import pytorch as pytorch_rowwise
from hstu_ops._kernels.rowwise.operands import Form, Weights, gated_parts
from hstu_ops._ops import layer as fused
from hstu_ops._ops.layer_body import Attend, layer_body
from hstu_ops._private_apis.pytorch import has_hooks
from hstu_ops._schedule import Schedule
from hstu_ops.modules._attention import (
    LATER_KEYWORDS,
    Device,
    HSTUAttention,
    JaggedOrTensor,
    Sequences,
    Served,
    mha_keywords,
)
from hstu_ops.modules._checkpoints import prepare_state
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged_tensor import Jagged, offsets_for, values_of, with_values
from hstu_ops.modules._parallel import Parallel, Share, attend_on_any_ranks, with_share
from hstu_ops.modules._selection import as_targets_of, blank_spare_rows, keep_queries, select_targets
from hstu_ops.modules._wrappers import is_distributed, is_fsdp_unit, is_intercepted, without_compile

_WRAP_THE_LAYER = "HSTULayer is the smallest unit to wrap, as in `for layer in stack.layers: fully_shard(layer)`"
_UNCAST = (
    "hstu_ops: x is float32 and the weights are not, so the layer computes in float32. FSDP's mixed precision does not "
    "cast the values of a JaggedTensor: cast them, or fully_shard each HSTULayer."
)
_UNFUSED = (
    "hstu_ops: layer.attention has a hook or a wrapper, so this layer runs the attention kernels between PyTorch ops, "
    "which is slower than its one fused op and keeps more for the backward. Hooks on the HSTULayer cost nothing."
)
_LEARNED_SCALE = (
    "hstu_ops: attn_scale needs a gradient, so this layer runs the attention kernels between PyTorch ops, which is "
    "slower than its one fused op. Detach a scale that is not learned."
)
_Side = tuple[Any, Any, Tensor, Any]  # a norm's weight and bias, a matrix, and its bias


class _NormAndMatrix(nn.Module):
    """The parameters of one side of a layer. The matrix is `[inputs, outputs]`. Those that it lacks are None.

    Calling it returns them, so a hook can compute or replace them, as pruning does, and the layer stays one op.
    """

    def __init__(
        self, norm_size: int, inputs: int, outputs: int, *, affine: bool = True, bias: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.norm_weight = nn.Parameter(torch.empty(norm_size, **factory)) if affine else None
        self.norm_bias = nn.Parameter(torch.empty(norm_size, **factory)) if affine else None
        self.weight = nn.Parameter(torch.empty(inputs, outputs, **factory))
        self.register_parameter("bias", nn.Parameter(torch.empty(outputs, **factory)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.norm_weight is not None and self.norm_bias is not None:
            nn.init.ones_(self.norm_weight)
            nn.init.zeros_(self.norm_bias)
        nn.init.xavier_uniform_(self.weight)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def forward(self) -> _Side:
        return self.norm_weight, self.norm_bias, self.weight, getattr(self, "bias", None)  # older pickles have none

    def read(self) -> _Side:
        """Call it, but only pay for PyTorch's call if there is a hook."""
        return self() if has_hooks(self) else self.forward()


class HSTULayer(nn.Module):
    """One layer of `config`, whatever its `num_layers`. With the switches at their defaults it is:

        u, v, q, k = split(layer_norm(x) @ W_uvqk + b_uvqk)
        a = hstu_mha(q, k, v)
        y = x + dropout(concat(silu(u), a, silu(u) * norm(a))) @ W_out

    Args:
        kernel: As for `hstu_mha`. "pytorch" also runs the rest of the layer without Triton.
        recompute: Work u, v, q and k out again in the backward. False is faster, and keeps them.
        fp8_projections: Round the projections' operands to e4m3. Large batches are faster, and all less accurate.
    """

    fp8_projections = False  # older pickles have none

    def __init__(
        self,
        config: HSTUConfig,
        *,
        kernel: str | enum.Enum = "auto",
        recompute: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        fp8_projections: bool = False,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # First, so that it refuses a state dict of another config before any weight is overwritten.
        self.attention = HSTUAttention(config, kernel=kernel, **factory)
        self.config = config
        self.recompute = recompute
        self.fp8_projections = _checked_fp8(fp8_projections)
        width, heads = config.embedding_dim, config.num_heads
        u_width, qk_width = heads * config.hidden_dim, heads * config.attention_dim
        self.projection = _NormAndMatrix(
            width, width, 2 * (u_width + qk_width), affine=config.input_norm_affine, bias=config.uvqk_bias, **factory
        )
        norm_size, gated_width = heads if config.use_group_norm else u_width, gated_parts(config.gating) * u_width
        self.output = _NormAndMatrix(
            norm_size, gated_width, width, affine=config.output_norm_affine, bias=config.output_bias, **factory
        )

    def reset_parameters(self) -> None:
        for part in self.attention, self.projection, self.output:
            part.reset_parameters()

    def forward(
        self,
        x: JaggedOrTensor,
        num_targets: Tensor | None = None,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
        context_lens: Tensor | None = None,
        schedule: Schedule | None = None,
        key_ranges: Jagged | Tensor | None = None,
        max_seq_len: int | None = None,
        attn_scale: Jagged | Tensor | None = None,
        target_rows: int | None = None,
        parallel: Parallel | None = None,
    ) -> JaggedOrTensor:
        """As `HSTUStack.forward`. `schedule` comes from `build_schedule`, to share that work between layers."""
        sequences = Sequences(
            seq_offsets,
            num_targets,
            timestamps,
            query_timestamps,
            context_lens,
            schedule,
            key_ranges,
            max_seq_len,
            attn_scale,
        )
        if parallel is not None:
            sequences = with_share(sequences, parallel, self, {"x": x}, target_rows)
        parts = self.attention, self.projection, self.output
        return _run(*parts, self.recompute, x, sequences, target_rows, self.fp8_projections)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        prepare_state(self, state_dict, prefix, {prefix: self})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _checked_fp8(choice: bool) -> bool:
    if not isinstance(choice, bool):
        raise TypeError(f"fp8_projections must be True or False, got {choice!r}")
    return choice


def fp8_projections_of(kind: type[Any]) -> property:
    """A stack's attribute for its layers of that kind, also inside wrappers. A plain one would switch nothing."""

    def get(stack: nn.Module) -> bool:
        return any(each.fp8_projections for each in stack.modules() if isinstance(each, kind))

    def put(stack: nn.Module, choice: bool) -> None:
        for each in stack.modules():
            if isinstance(each, kind):
                each.fp8_projections = _checked_fp8(choice)

    return property(get, put, doc="Whether any layer has FP8 projections. Setting it sets every layer's.")


def compute_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    if x.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _read(name: str, side: Any) -> _Side:
    if type(side) is not _NormAndMatrix and not _passes_weights_on(side):
        raise TypeError(
            f"layer.{name} only holds weights, which the layer uses after its call, so it cannot be a "
            f"{type(side).__name__}: {_WRAP_THE_LAYER}"
        )
    tensors = side.read()
    if tensors[2].dim() != 2 or hasattr(tensors[2], "placements"):  # FSDP1's flat shard, or a DTensor
        raise RuntimeError(
            f"layer.{name}.weight is still sharded. Call the layer from the forward of the FSDP unit that holds it, or "
            f"make it a unit itself: {_WRAP_THE_LAYER}"
        )
    return tensors


def _passes_weights_on(side: nn.Module) -> bool:
    """True of a parametrized side, and of a wrapper that does nothing unless it is called."""
    return not is_fsdp_unit(side) and (
        isinstance(side, _NormAndMatrix) or (hasattr(side, "read") and not has_hooks(side))
    )


def _weights(config: HSTUConfig, projection: _NormAndMatrix, output: _NormAndMatrix, dtype: torch.dtype) -> Weights:
    return as_weights(config, _read("projection", projection), _read("output", output), dtype)


def as_weights(config: HSTUConfig, projection: _Side, output: _Side, dtype: torch.dtype) -> Weights:
    input_norm_weight, input_norm_bias, uvqk_weight, uvqk_bias = projection
    norm_weight, norm_bias, output_weight, output_bias = output
    if config.use_group_norm and norm_weight is not None:
        norm_weight, norm_bias = (
            each[:, None].expand(-1, config.hidden_dim).flatten() for each in (norm_weight, norm_bias)
        )
    if uvqk_weight.dtype != dtype == torch.float32 and not torch.compiler.is_compiling() and is_distributed():
        warnings.warn(_UNCAST, stacklevel=2)
    linears: list[Any] = [uvqk_weight, uvqk_bias, output_weight, output_bias]
    uvqk_weight, uvqk_bias, output_weight, output_bias = [
        each if each is None or each.dtype == dtype else each.to(dtype) for each in linears
    ]
    return Weights(
        input_norm_weight, input_norm_bias, uvqk_weight, uvqk_bias, norm_weight, norm_bias, output_weight, output_bias
    )


def _run_in_pytorch(
    x: Tensor, weights: Weights, form: Form, keywords: dict[str, Any], query_rows: Tensor | None
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_on_any_ranks({"q": q, "k": k, "v": v, **keywords})

    return layer_body(pytorch_rowwise, x, weights, form, attend, query_rows).y


def _form(config: HSTUConfig, in_fp8: bool, dropout_ratio: float, seed: Tensor | None = None) -> Form:
    heads = config.num_heads
    groups = heads if config.use_group_norm else 1
    switches = config.silu_on, config.gating, config.norm_eps, config.residual
    return Form(heads, groups, dropout_ratio, seed, *switches, _checked_fp8(in_fp8))


def device_of(side: _NormAndMatrix) -> torch.device:
    """Without reading a parametrized matrix, which would run its parametrization."""
    if side.norm_bias is not None:
        return side.norm_bias.device
    return next(side.parameters()).device if parametrize.is_parametrized(side) else side.weight.device


def checked_rows(config: HSTUConfig, device: torch.device, given: Any) -> Tensor:
    """The values of a layer's input."""
    x = values_of("x", given)
    if x.dim() == 1 and x.shape[0] == 0:  # the values of JaggedTensor.empty()
        x = x.reshape(0, config.embedding_dim)
    if x.dim() != 2 or x.shape[1] != config.embedding_dim:
        raise ValueError(f"x must be [rows, {config.embedding_dim}] (embedding_dim), got {list(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"x must hold embeddings, of a floating dtype, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but the layer is on {device}")
    return x


def _call(module: nn.Module, rows: tuple[Tensor, ...], sequences: Sequences) -> Any:
    """Call a layer or an attention with the arguments that its parent always gives it."""
    keywords = dict(zip(Sequences._fields, sequences, strict=True))
    num_targets = keywords.pop("num_targets")
    for name in LATER_KEYWORDS:
        if keywords[name] is None:
            del keywords[name]
    return module(*rows, num_targets, **keywords)


def _served(attend: Attend) -> Sequences:
    return Sequences(None, None, None, None, None, cast(Schedule, Served(attend)))


def _calling(attention: nn.Module, sequences: Sequences) -> Attend:
    """Attend by calling the module, so that its hooks and wrappers run."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = _call(attention, (q, k, v), sequences)
        if not isinstance(out, Tensor) or out.shape != v.shape:
            got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(f"layer.attention and its hooks must return v's shape, {list(v.shape)}, got {got}")
        return out.to(v.dtype).contiguous()

    return attend


def infer(layer: Any, x: Tensor, attend: Attend) -> Tensor:
    """The layer around another attention of q, k and v, without dropout. Gradients must be off."""
    if is_intercepted(layer, HSTULayer.forward):
        return _call(without_compile(layer), (x,), _served(attend))  # a graph compiled for training cannot fill a cache
    return _serve(layer.attention, layer.projection, layer.output, x, attend, layer.fp8_projections)


def _serve(
    attention: HSTUAttention,
    projection: _NormAndMatrix,
    output: _NormAndMatrix,
    x: Tensor,
    attend: Attend,
    in_fp8: bool,
) -> Tensor:
    config = attention.config
    weights = _weights(config, projection, output, compute_dtype(x))
    if is_intercepted(attention, HSTUAttention.forward):
        attend = _calling(without_compile(attention), _served(attend))
    return run_around(config, attention.kernel, x, weights, attend, in_fp8=in_fp8)


def run_around(
    config: HSTUConfig,
    kernel: str,
    x: Tensor,
    weights: Weights,
    attend: Attend,
    dropout_ratio: float = 0.0,
    in_fp8: bool = False,
) -> Tensor:
    """The layer around a given attention. Outside the fused op the row kernels have no gradient, and leave no trace."""
    rowwise: Any = pytorch_rowwise
    is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not is_recorded and dropout_ratio == 0 and runs_on_triton(kernel, x.device, x.dtype):
        rowwise = fused.triton_rowwise()
    return layer_body(rowwise, x, weights, _form(config, in_fp8, dropout_ratio), attend).y


def _run(
    attention: HSTUAttention,
    projection: _NormAndMatrix,
    output: _NormAndMatrix,
    recompute: bool,
    given: Any,
    sequences: Sequences,
    target_rows: int | None = None,
    in_fp8: bool = False,
) -> Any:
    if (served := sequences.served()) is not None:
        return _serve(attention, projection, output, given, served, in_fp8)
    config = attention.config
    weights = _weights(config, projection, output, compute_dtype(values_of("x", given)))
    x = checked_rows(config, weights.uvqk_weight.device, given)
    offsets = offsets_for("x", given, sequences.seq_offsets)
    dropout_ratio = config.output_dropout_ratio if output.training else 0.0
    targets = None if target_rows is None else select_targets(x, offsets, sequences.num_targets, target_rows)
    query_rows = None if targets is None else targets.sources

    if is_intercepted(attention, HSTUAttention.forward):
        if not torch.compiler.is_compiling() and runs_on_triton(attention.kernel, x.device, x.dtype):
            warnings.warn(_UNFUSED, stacklevel=2)
        attend = _calling(attention, sequences.with_offsets(offsets))  # which has a query for each row
        y = layer_body(pytorch_rowwise, x, weights, _form(config, in_fp8, dropout_ratio), attend).y
        y = y if query_rows is None else y.index_select(0, query_rows)
    else:
        keywords = mha_keywords(
            config, attention.kernel, attention.position_bias, attention.time_bias, sequences, x.shape[0]
        )
        keywords["seq_offsets"] = offsets
        if targets is not None:
            keep_queries(keywords, x.shape[0], targets)
        y = compute(config, x, weights, dropout_ratio, recompute, keywords, query_rows, in_fp8)
    if targets is None:
        return with_values(given, y)
    return as_targets_of(given, blank_spare_rows(y, targets, target_rows), cast(Tensor, sequences.num_targets))


def compute(
    config: HSTUConfig,
    x: Tensor,
    weights: Weights,
    dropout_ratio: float,
    recompute: bool,
    keywords: dict[str, Any],
    query_rows: Tensor | None = None,
    in_fp8: bool = False,
) -> Tensor:
    """The layer, fused where it can be. `keywords` are the attention's, and are used up."""
    if runs_on_triton(keywords["kernel"], x.device, x.dtype):
        if not ("attn_scale" in keywords and keywords["attn_scale"].requires_grad and torch.is_grad_enabled()):
            # Drawn outside the op, which then is a pure function: its backward and any recomputation see the same draw.
            seed = torch.randint(2**62, (1,), device=x.device) if dropout_ratio > 0 else None
            form = _form(config, in_fp8, dropout_ratio, seed)
            if isinstance(share := keywords.get("schedule"), Share):
                return share.run_layer(x, weights, form, recompute, keywords)
            fields = _functional.as_fields(keywords, x)
            fields["query_rows"] = query_rows
            return fused.run(x, weights, form, recompute, fields)
        if not torch.compiler.is_compiling():
            warnings.warn(_LEARNED_SCALE, stacklevel=2)
    arguments = x, weights, _form(config, in_fp8, dropout_ratio), keywords, query_rows
    # The compiler chooses for itself what to keep, and fails on a checkpoint that reads dynamic floats. A jit trace
    # cannot save one.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if recompute and torch.is_grad_enabled() and not x.is_meta and not is_traced:
        return checkpoint(_run_in_pytorch, *arguments, use_reentrant=False)
    return _run_in_pytorch(*arguments)


torch.fx.wrap("_run")
