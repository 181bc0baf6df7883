"""generative-recommenders' STU modules, with their parameters and signatures, on this package's layer."""

import abc
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hstu_ops._functional import Kernel, delta_hstu_mha, hstu_mha, kernel_name
from hstu_ops._kernels.rowwise.operands import Weights
from hstu_ops._ops.layer_body import Attend
from hstu_ops.compat import _stu_cache
from hstu_ops.modules import _layer
from hstu_ops.modules._checkpoints import check_stu_state
from hstu_ops.modules._config import HSTUConfig


@dataclass
class STULayerConfig:
    """The fields that `HSTUConfig` has too mean the same there.

    Attributes:
        target_aware: Whether `num_targets` counts.
        recompute_uvqk: As `HSTULayer`'s `recompute`. The other two `recompute_` fields are always taken as true.
        sort_by_length: Accepted and ignored: the kernels balance their work either way.
    """

    embedding_dim: int
    num_heads: int
    hidden_dim: int
    attention_dim: int
    output_dropout_ratio: float = 0.3
    causal: bool = True
    target_aware: bool = True
    max_attn_len: int | None = None
    attn_alpha: float | None = None
    use_group_norm: bool = False
    recompute_normed_x: bool = True
    recompute_uvqk: bool = True
    recompute_y: bool = True
    sort_by_length: bool = True
    contextual_seq_len: int = 0


class STU(nn.Module, abc.ABC):
    """What a stack and a layer share, and the settings that a `HammerModule` round them writes into its children."""

    def __init__(self, is_inference: bool) -> None:
        super().__init__()
        self._is_inference = is_inference
        self._hammer_kernel: str | enum.Enum | None = None

    @abc.abstractmethod
    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        """Return x, `[rows, embedding_dim]`, after the layers.

        Args:
            x_lengths: Unused, as `x_offsets` says the same.
            max_seq_len: This call's divisor. It may also be a 0-d tensor.
            max_kv_caching_len: At least the longest of `kv_caching_lengths`. 0 finds that, which syncs.
            kv_caching_lengths: `[batch]`. Keep the keys and values of so many first rows, for `cached_forward`.
        """

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        """`forward`'s result for `delta_x`, which has equally many new rows for each cached sequence.

        The divisor is the cache's `max_kv_caching_len` plus that number of rows.
        """
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        modules = self.named_modules(prefix=prefix.removesuffix("."))
        configs = {name and f"{name}.": each._config for name, each in modules if isinstance(each, STULayer)}
        check_stu_state(state_dict, prefix, configs, self._stu_layers if isinstance(self, STUStack) else ())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def recursive_setattr(self, name: str, value: Any) -> None:
        for module in self.modules():
            if hasattr(module, name):
                setattr(module, name, value)

    def hammer_kernel(self) -> str | enum.Enum:
        return Kernel.AUTO if self._hammer_kernel is None else self._hammer_kernel

    def set_hammer_kernel(self, hammer_kernel: str | enum.Enum) -> None:
        """It also takes the `kernel` of `HSTULayer`."""
        kernel_name(hammer_kernel)
        self.recursive_setattr("_hammer_kernel", hammer_kernel)

    def set_is_inference(self, is_inference: bool) -> None:
        self.recursive_setattr("_is_inference", is_inference)

    def set_use_triton_cc(self, use_triton_cc: bool) -> None:
        """Only generative-recommenders' own modules in a stack have this setting, or the next."""
        self.recursive_setattr("_use_triton_cc", use_triton_cc)

    def set_training_dtype(self, training_dtype: torch.dtype) -> None:
        self.recursive_setattr("_training_dtype", training_dtype)

    @property
    def is_inference(self) -> bool:
        return self._is_inference

    @property
    def is_train(self) -> bool:
        return self.training and not self._is_inference

    @property
    def is_eval(self) -> bool:
        return not self.training and not self._is_inference


class STULayer(STU):
    """`HSTULayer` with its default switches, under other names."""

    fp8_projections = False  # as for `HSTULayer`. The constructor is generative-recommenders', so set it afterwards.

    def __init__(self, config: STULayerConfig, is_inference: bool = False) -> None:
        super().__init__(is_inference)
        self._config = HSTUConfig(
            config.embedding_dim,
            config.num_heads,
            config.hidden_dim,
            config.attention_dim,
            max_seq_len=1,  # each call brings its own
            output_dropout_ratio=config.output_dropout_ratio,
            causal=config.causal,
            max_attn_len=config.max_attn_len or 0,
            attn_alpha=config.attn_alpha,
            use_group_norm=config.use_group_norm,
            contextual_seq_len=config.contextual_seq_len,
        )
        self._target_aware, self._recompute_uvqk = config.target_aware, config.recompute_uvqk
        self.reset_kv_cache()
        width, u_width = config.embedding_dim, config.num_heads * config.hidden_dim
        uvqk_width = 2 * (u_width + config.num_heads * config.attention_dim)
        norm_size = config.num_heads if config.use_group_norm else u_width
        # An optimizer's state goes by this order.
        self._uvqk_weight = nn.Parameter(torch.empty(width, uvqk_width))
        self._uvqk_beta = nn.Parameter(torch.empty(uvqk_width))
        self._input_norm_weight = nn.Parameter(torch.empty(width))
        self._input_norm_bias = nn.Parameter(torch.empty(width))
        self._output_weight = nn.Parameter(torch.empty(3 * u_width, width))
        self._output_norm_weight = nn.Parameter(torch.empty(norm_size))
        self._output_norm_bias = nn.Parameter(torch.empty(norm_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrix in self._uvqk_weight, self._output_weight:
            nn.init.xavier_uniform_(matrix)
        for weight in self._input_norm_weight, self._output_norm_weight:
            nn.init.ones_(weight)
        for bias in self._uvqk_beta, self._input_norm_bias, self._output_norm_bias:
            nn.init.zeros_(bias)

    def reset_kv_cache(self) -> None:
        self.k_cache: Tensor | None = None
        self.v_cache: Tensor | None = None
        self.kv_caching_offsets: Tensor | None = None
        self.max_kv_caching_len = 0

    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        return _forward(self, x, x_offsets, max_seq_len, num_targets, max_kv_caching_len, kv_caching_lengths)

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        return _cached_forward(self, delta_x, num_targets, max_kv_caching_len, kv_caching_lengths)

    def _kernel_name(self) -> str:
        kernel = self._hammer_kernel
        # There, TRITON is the default and the only fast choice. Here it would forgo the Hopper kernels.
        if kernel is None or (
            isinstance(kernel, enum.Enum) and not isinstance(kernel, Kernel) and kernel.name == "TRITON"
        ):
            return "auto"
        return kernel_name(kernel)

    def _rows_and_weights(self, x: Tensor) -> tuple[Tensor, Weights]:
        if hasattr(self._uvqk_weight, "placements"):
            raise RuntimeError(
                'the weights are still sharded: use register_fsdp_forward_method(unit, "cached_forward")'
            )
        x = _layer.checked_rows(self._config, self._uvqk_beta.device, x)
        projection = self._input_norm_weight, self._input_norm_bias, self._uvqk_weight, self._uvqk_beta
        output = self._output_norm_weight, self._output_norm_bias, self._output_weight, None
        return x, _layer.as_weights(self._config, projection, output, _layer.compute_dtype(x))

    def _mha_keywords(self, x: Tensor, num_targets: Tensor | None) -> dict[str, Any]:
        # Stochastic depth skips a layer by handing it no rows, but still the batch's targets.
        is_skipped = not torch.jit.is_tracing() and x.shape[0] == 0
        return {
            "alpha": self._config.alpha,
            "causal": self._config.causal,
            "num_targets": num_targets if self._target_aware and not is_skipped else None,
            "max_attn_len": self._config.max_attn_len,
            "contextual_seq_len": self._config.contextual_seq_len,
            "kernel": self._kernel_name(),
        }

    def _dropout_ratio(self) -> float:
        return self._config.output_dropout_ratio if self.training else 0.0

    def _run_around(self, x: Tensor, weights: Weights, attend: Attend) -> Tensor:
        kernel, ratio = self._kernel_name(), self._dropout_ratio()
        return _layer.run_around(self._config, kernel, x, weights, attend, ratio, self.fp8_projections)

    def _keep(self, cache: _stu_cache.Cache) -> None:
        self.k_cache, self.v_cache, self.kv_caching_offsets, self.max_kv_caching_len = cache


def _divided_by(max_seq_len: int | Tensor, x: Tensor) -> dict[str, Any]:
    """Under `torch.jit.trace` a size is a tensor, and only as one does it follow each batch."""
    if not isinstance(max_seq_len, Tensor):
        return {"max_seq_len": max_seq_len}
    scale = max_seq_len.to(x.device, torch.promote_types(x.dtype, torch.float32)).clamp(min=1).reciprocal()
    return {"max_seq_len": 1, "attn_scale": scale}


def _forward(
    layer: STULayer,
    x: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    num_targets: Tensor | None,
    max_kv_caching_len: int,
    kv_caching_lengths: Tensor | None,
) -> Tensor:
    x, weights = layer._rows_and_weights(x)
    keywords = layer._mha_keywords(x, num_targets)
    keywords.update(_divided_by(max_seq_len, x), seq_offsets=offsets)
    if kv_caching_lengths is None:
        ratio, in_fp8 = layer._dropout_ratio(), layer.fp8_projections
        return _layer.compute(layer._config, x, weights, ratio, layer._recompute_uvqk, keywords, in_fp8=in_fp8)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = hstu_mha(q=q, k=k, v=v, **keywords)
        layer._keep(_stu_cache.first_rows(k.flatten(1), v.flatten(1), offsets, kv_caching_lengths, max_kv_caching_len))
        return out

    return layer._run_around(x, weights, attend)


def _cached_forward(
    layer: STULayer, x: Tensor, num_targets: Tensor | None, max_kv_caching_len: int, kv_caching_lengths: Tensor | None
) -> Tensor:
    if layer.k_cache is None or layer.v_cache is None or layer.kv_caching_offsets is None:
        raise ValueError("cached_forward needs a cache: call forward with kv_caching_lengths first")
    cache = _stu_cache.Cache(layer.k_cache, layer.v_cache, layer.kv_caching_offsets, layer.max_kv_caching_len)
    x, weights = layer._rows_and_weights(x)
    keywords = layer._mha_keywords(x, num_targets)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        whole = _stu_cache.extended(cache, k.flatten(1), v.flatten(1))
        k, v = (torch.unflatten(each, 1, (layer._config.num_heads, -1)) for each in (whole.k, whole.v))
        out = delta_hstu_mha(
            delta_q=q, k=k, v=v, seq_offsets=whole.offsets, **_divided_by(whole.max_len, x), **keywords
        )
        if kv_caching_lengths is not None:
            layer._keep(_stu_cache.first_rows(whole.k, whole.v, whole.offsets, kv_caching_lengths, max_kv_caching_len))
        return out

    return layer._run_around(x, weights, attend)


torch.fx.wrap("_forward")
torch.fx.wrap("_cached_forward")


class STUStack(STU):
    """Runs its modules in turn. They may be of any class with `STU`'s calls, such as the stochastic-depth wrapper."""

    fp8_projections = _layer.fp8_projections_of(STULayer)

    def __init__(self, stu_list: Iterable[nn.Module], is_inference: bool = False) -> None:
        super().__init__(is_inference)
        self._stu_layers = nn.ModuleList(stu_list)

    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        batch = {"x_lengths": x_lengths, "x_offsets": x_offsets, "max_seq_len": max_seq_len, "num_targets": num_targets}
        for layer in self._stu_layers:
            x = layer(x=x, **batch, max_kv_caching_len=max_kv_caching_len, kv_caching_lengths=kv_caching_lengths)
        return x

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        caching = {"max_kv_caching_len": max_kv_caching_len, "kv_caching_lengths": kv_caching_lengths}
        layers: Iterable[Any] = self._stu_layers
        for layer in layers:
            delta_x = layer.cached_forward(delta_x=delta_x, num_targets=num_targets, **caching)
        return delta_x
