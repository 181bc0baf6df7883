"""One HSTU layer: projection, attention, and a gated output added to the input."""

import enum
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hstu_ops._functional import Schedule, hstu_mha, op_arguments
from hstu_ops._kernels.rowwise import pytorch as pytorch_rowwise
from hstu_ops._kernels.rowwise.operands import Gate, Weights
from hstu_ops._ops import layer as _fused
from hstu_ops._ops.layer_body import Attend, layer_body
from hstu_ops.modules._attention import Device, HSTUAttention, Rows, Sequences, mha_keywords
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged_tensor import Jagged, offsets_for, values_of, with_values

_HAS_TRITON = find_spec("triton") is not None


class _NormAndMatrix(nn.Module):
    """The parameters of one side of a layer. The matrix is `[inputs, outputs]`."""

    def __init__(self, norm_size: int, inputs: int, outputs: int, *, bias: bool, **factory: Any) -> None:
        super().__init__()
        self.norm_weight = nn.Parameter(torch.empty(norm_size, **factory))
        self.norm_bias = nn.Parameter(torch.empty(norm_size, **factory))
        self.weight = nn.Parameter(torch.empty(inputs, outputs, **factory))
        if bias:
            self.bias = nn.Parameter(torch.empty(outputs, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.norm_weight)
        nn.init.zeros_(self.norm_bias)
        nn.init.xavier_uniform_(self.weight)
        if hasattr(self, "bias"):
            nn.init.zeros_(self.bias)


class HSTULayer(nn.Module):
    """One layer of `config`, whatever its `num_layers`:

        u, v, q, k = split(layer_norm(x) @ W_uvqk + b_uvqk)
        a = hstu_mha(q, k, v)
        y = x + dropout(concat(silu(u), a, silu(u) * norm(a))) @ W_out

    Args:
        kernel: As for `hstu_mha`. "pytorch" also runs the rest of the layer without Triton.
        recompute: Work u, v, q and k out again in the backward. False is faster, and keeps them.
    """

    def __init__(
        self,
        config: HSTUConfig,
        *,
        kernel: str | enum.Enum = "auto",
        recompute: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # First, so that it refuses a state dict of another config before any weight is overwritten.
        self.attention = HSTUAttention(config, kernel=kernel, **factory)
        self.config = config
        self.recompute = recompute
        width, heads = config.embedding_dim, config.num_heads
        u_width, qk_width = heads * config.hidden_dim, heads * config.attention_dim
        self.projection = _NormAndMatrix(width, width, 2 * (u_width + qk_width), bias=True, **factory)
        norm_size = heads if config.use_group_norm else u_width
        self.output = _NormAndMatrix(norm_size, 3 * u_width, width, bias=False, **factory)

    def reset_parameters(self) -> None:
        for part in self.attention, self.projection, self.output:
            part.reset_parameters()

    def forward(
        self,
        x: Rows,
        num_targets: Tensor | None = None,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
        context_lens: Tensor | None = None,
        schedule: Schedule | None = None,
    ) -> Rows:
        """As `HSTUStack.forward`. `schedule` comes from `build_schedule`, to share that work between layers."""
        sequences = Sequences(seq_offsets, num_targets, timestamps, query_timestamps, context_lens, schedule)
        return _run(self.attention, self.projection, self.output, self.recompute, x, sequences)


def compute_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    if x.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _weights(config: HSTUConfig, projection: _NormAndMatrix, output: _NormAndMatrix, dtype: torch.dtype) -> Weights:
    norm_weight: Tensor = output.norm_weight
    norm_bias: Tensor = output.norm_bias
    if config.use_group_norm:
        norm_weight, norm_bias = (
            each[:, None].expand(-1, config.hidden_dim).flatten() for each in (norm_weight, norm_bias)
        )
    uvqk = projection.weight.to(dtype), projection.bias.to(dtype)
    return Weights(projection.norm_weight, projection.norm_bias, *uvqk, norm_weight, norm_bias, output.weight.to(dtype))


def _runs_fused(kernel: str, x: Tensor) -> bool:
    """Where this says no on a GPU, the attention cannot use Triton either, and it warns or raises."""
    if kernel == "pytorch" or not _HAS_TRITON or x.dtype == torch.float64:
        return False
    return kernel != "auto" or (x.is_cuda and torch.cuda.get_device_properties(x.device).major >= 8)


def _run_in_pytorch(
    x: Tensor, weights: Weights, heads: int, groups: int, dropout_ratio: float, keywords: dict[str, Any]
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return hstu_mha(q=q, k=k, v=v, **keywords)

    return layer_body(pytorch_rowwise, x, weights, heads, Gate(groups, dropout_ratio), attend).y


def _norm_groups(config: HSTUConfig) -> int:
    return config.num_heads if config.use_group_norm else 1


def checked_rows(config: HSTUConfig, projection: _NormAndMatrix, given: Any) -> Tensor:
    """The values of a layer's input."""
    x = values_of("x", given)
    if x.dim() == 1 and x.shape[0] == 0:  # the values of JaggedTensor.empty()
        x = x.reshape(0, config.embedding_dim)
    if x.dim() != 2 or x.shape[1] != config.embedding_dim:
        raise ValueError(f"x must be [rows, {config.embedding_dim}] (embedding_dim), got {list(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"x must hold embeddings, of a floating dtype, got {x.dtype}")
    if x.device != projection.weight.device:
        raise ValueError(f"x is on {x.device}, but the layer is on {projection.weight.device}")
    return x


def infer(layer: HSTULayer, x: Tensor, attend: Attend) -> Tensor:
    """The layer around another attention of q, k and v, without dropout. Gradients must be off."""
    config, groups = layer.config, _norm_groups(layer.config)
    weights = _weights(config, layer.projection, layer.output, compute_dtype(x))
    # The compiler cannot trace the row kernels, and fuses their PyTorch forms itself.
    rowwise: Any = pytorch_rowwise
    if not torch.compiler.is_compiling() and _runs_fused(layer.attention.kernel, x):
        from hstu_ops._kernels.rowwise import launch as rowwise

        weights = Weights(*(weight.contiguous() for weight in weights))
    return layer_body(rowwise, x, weights, config.num_heads, Gate(groups), attend).y


def _run(
    attention: HSTUAttention,
    projection: _NormAndMatrix,
    output: _NormAndMatrix,
    recompute: bool,
    given: Any,
    sequences: Sequences,
) -> Any:
    config = attention.config
    x = checked_rows(config, projection, given)
    keywords = mha_keywords(
        config, attention.kernel, attention.position_bias, attention.time_bias, sequences, x.shape[0]
    )
    keywords["seq_offsets"] = offsets_for("x", given, sequences.seq_offsets)
    weights = _weights(config, projection, output, compute_dtype(x))
    heads, groups = config.num_heads, _norm_groups(config)
    dropout_ratio = config.output_dropout_ratio if output.training else 0.0

    if _runs_fused(attention.kernel, x):
        # Drawn outside the op, which then is a pure function: its backward and any recomputation see the same draw.
        seed = torch.randint(2**62, (1,), device=x.device) if dropout_ratio > 0 else None
        options = _fused.Options(heads, groups, dropout_ratio, seed, recompute)
        y = _fused.run_layer(x, weights, options, op_arguments(q=x, k=x, v=x, **keywords))
    elif recompute and torch.is_grad_enabled() and not x.is_meta and not torch.compiler.is_compiling():
        # The compiler chooses for itself what to keep, and fails on a checkpoint that reads dynamic floats.
        y = checkpoint(_run_in_pytorch, x, weights, heads, groups, dropout_ratio, keywords, use_reentrant=False)
    else:
        y = _run_in_pytorch(x, weights, heads, groups, dropout_ratio, keywords)
    return with_values(given, y)


torch.fx.wrap("_run")
