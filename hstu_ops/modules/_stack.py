"""A stack of HSTU layers."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hstu_ops._schedule import Schedule, schedule_for_layers
from hstu_ops.modules import _state
from hstu_ops.modules._attention import Device, JaggedOrTensor, Sequences
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged_tensor import Jagged, offsets_for, values_of, with_values
from hstu_ops.modules._layer import HSTULayer
from hstu_ops.serving import _calls
from hstu_ops.serving._cache import PagedKVCache, Users
from hstu_ops.serving._snapshot import CacheSnapshot


class HSTUStack(nn.Module):
    """`config.num_layers` of `HSTULayer`, whose keywords it takes.

    `load_state_dict` also takes the state of generative-recommenders' `STUStack`.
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
        if not isinstance(config, HSTUConfig):
            raise TypeError(f"config must be an HSTUConfig, got {type(config).__name__}")
        self.config = config
        self.layers = nn.ModuleList(
            HSTULayer(config, kernel=kernel, recompute=recompute, device=device, dtype=dtype)
            for _ in range(config.num_layers)
        )

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, HSTULayer):
                layer.reset_parameters()

    def forward(
        self,
        x: JaggedOrTensor,
        num_targets: Tensor | None = None,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
        context_lens: Tensor | None = None,
    ) -> JaggedOrTensor:
        """Return x after every layer, in x's form and dtype.

        Args:
            x: `[rows, embedding_dim]`: a JaggedTensor, a (values, offsets) pair, or a tensor with `seq_offsets`.
            num_targets: `[batch]`. The last rows of each sequence, which see the history but not each other.
            seq_offsets: `[batch + 1]`, when x is a plain tensor.
            timestamps: An integer time for each row. Needed with a time bias, and ignored without one.
            query_timestamps: Each row's time as a query. By default, its timestamp.
            context_lens: `[batch]`. Replaces the config's `contextual_seq_len` with one for each sequence.
        """
        batch = _prepare(x, seq_offsets, num_targets, self.config.contextual_seq_len, context_lens)
        values = batch[0]
        for layer in self.layers:
            values = layer(
                values,
                num_targets,
                seq_offsets=batch[1],
                timestamps=timestamps,
                query_timestamps=query_timestamps,
                context_lens=context_lens,
                schedule=batch[2],
            )
        return with_values(x, values)

    def prefill(
        self,
        cache: PagedKVCache,
        users: Users,
        x: JaggedOrTensor,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
        context_lens: Tensor | None = None,
    ) -> JaggedOrTensor:
        """Cache the histories of new users, one for each sequence of x, and return what `forward` does.

        This, `append` and `score_candidates` run without gradients and without dropout. If one raises, the cache
        holds what it did before. The other arguments are those of `forward`.
        """
        new = Sequences(seq_offsets, None, timestamps, query_timestamps, context_lens, None)
        return self._serve(lambda rows: _calls.extend(self, cache, users, rows, new, is_prefill=True), x)

    def append(
        self,
        cache: PagedKVCache,
        users: Users,
        x: JaggedOrTensor,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
    ) -> JaggedOrTensor:
        """Add rows to cached histories, and return those rows of `forward` over the whole histories.

        Raises ValueError where the rows already cached would change: in a stack of several layers, with context rows
        or with `min_full_attn_seq_len` and a window.
        """
        new = Sequences(seq_offsets, None, timestamps, query_timestamps, None, None)
        return self._serve(lambda rows: _calls.extend(self, cache, users, rows, new, is_prefill=False), x)

    def score_candidates(
        self,
        snapshot: CacheSnapshot,
        x: JaggedOrTensor,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        query_timestamps: Jagged | Tensor | None = None,
    ) -> JaggedOrTensor:
        """Return what `forward` gives for x as the targets after the histories in `cache.snapshot(users)`.

        It only reads the cache, and never syncs, so it can be captured, compiled and exported.
        """
        new = Sequences(seq_offsets, None, timestamps, query_timestamps, None, None)
        return self._serve(lambda rows: _calls.score(self, snapshot, rows, new), x)

    def _serve(self, call: Callable[[Any], Any], x: Any) -> Any:
        """`call(x)`, which FSDP2 must treat as a forward: it gathers the weights, and casts x but not the cache."""
        if not hasattr(type(self), "unshard"):
            return call(x)
        from torch.distributed.fsdp import register_fsdp_forward_method

        if "_gathered" not in self.__dict__:
            register_fsdp_forward_method(self, "_gathered")
        with torch.no_grad():
            return self._gathered(call, x)

    def _gathered(self, call: Callable[[Any], Any], x: Any) -> Any:
        return call(x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        _state.rename_stu_keys(state_dict, prefix, self)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _prepare(
    x: Any, seq_offsets: Tensor | None, num_targets: Tensor | None, context: int, context_lens: Tensor | None
) -> tuple[Tensor, Tensor, Schedule]:
    values, offsets = values_of("x", x), offsets_for("x", x, seq_offsets)
    schedule = schedule_for_layers(
        offsets, values.shape[0], num_targets, context if context_lens is None else context_lens
    )
    return values, offsets, schedule


torch.fx.wrap("_prepare")
torch.fx.wrap("with_values")
