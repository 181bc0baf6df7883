"""A stack of HSTU layers."""

import enum
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hstu_ops._schedule import Schedule
from hstu_ops.modules._attention import LATER_KEYWORDS, Device, JaggedOrTensor, Sequences, mask_of, shared_schedule
from hstu_ops.modules._checkpoints import prepare_state
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged_tensor import Jagged, offsets_for, values_of, with_values
from hstu_ops.modules._layer import HSTULayer, fp8_projections_of
from hstu_ops.modules._parallel import Parallel, Share, with_share
from hstu_ops.modules._selection import as_targets_of, cut_histories, put_back
from hstu_ops.serving._stack_calls import ServingCalls

_OPTIONAL = (*LATER_KEYWORDS, "target_rows")


class HSTUStack(ServingCalls, nn.Module):
    """`config.num_layers` of `HSTULayer`, whose keywords it takes.

    `load_state_dict` also takes the state of the paper's model, of an `STUStack`, and of recsys-examples' layers.
    """

    fp8_projections = fp8_projections_of(HSTULayer)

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
        if not isinstance(config, HSTUConfig):
            raise TypeError(f"config must be an HSTUConfig, got {type(config).__name__}")
        self.config = config
        self.layers = nn.ModuleList(
            HSTULayer(
                config, kernel=kernel, recompute=recompute, device=device, dtype=dtype, fp8_projections=fp8_projections
            )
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
        key_ranges: Jagged | Tensor | None = None,
        max_seq_len: int | None = None,
        attn_scale: Jagged | Tensor | None = None,
        target_rows: int | None = None,
        kept_rows: int | None = None,
        parallel: Parallel | None = None,
    ) -> JaggedOrTensor:
        """Return x after every layer, in x's form and dtype. A row that a cut leaves out stays as it was at the cut.

        Args:
            x: `[rows, embedding_dim]`: a JaggedTensor, a (values, offsets) pair, or a tensor with `seq_offsets`.
            num_targets: `[batch]`. The last rows of each sequence, which see the history but not each other.
            seq_offsets: `[batch + 1]`, when x is a plain tensor.
            timestamps: An integer time for each row. Needed with a time bias, and ignored without one.
            query_timestamps: Each row's time as a query. By default, its timestamp.
            context_lens: `[batch]`. Replaces the config's `contextual_seq_len` with one for each sequence.
            key_ranges: `[rows, R, 2]`, plain or jagged, as for `hstu_mha`. They narrow the config's mask.
            max_seq_len: This call's divisor, in place of the config's.
            attn_scale: Replaces `1 / max_seq_len`: 0-d, or one value for each row, plain or jagged.
            target_rows: Return what `take_targets` would with this many `rows`, the sum of `num_targets` or any upper
                bound. The last layer then computes no other row's query or output.
            kept_rows: With `truncate_after_layer`, an upper bound on the rows that the cut leaves. It saves work where
                none follows from the config: with `context_lens`, or with targets and no `target_rows`.
            parallel: A `ContextParallel`, which has the offsets. x, and all else that has an entry for each row, is
                then a plain tensor from its `shard`.
        """
        config = self.config
        later: dict[str, Any] = {}
        for name, value in zip(_OPTIONAL, (key_ranges, max_seq_len, attn_scale, target_rows), strict=True):
            if value is None:
                continue
            if isinstance(value, torch.fx.Proxy) and not all(_takes(layer, name) for layer in self.layers):
                x = _without_keyword(x, value, name)  # a proxy may stand for None
            else:
                later[name] = value
        key_ranges, target_rows = later.get("key_ranges"), later.pop("target_rows", None)
        mask = None if key_ranges is None else mask_of(config)
        share = None
        if parallel is not None:
            given = Sequences(seq_offsets, num_targets, timestamps, query_timestamps, context_lens, None, **later)
            given = with_share(given, parallel, self, {"x": x}, target_rows)
            seq_offsets, share = given.seq_offsets, given.schedule
        batch: Any = x, seq_offsets, share, key_ranges
        if share is None:
            batch = _prepare(x, seq_offsets, num_targets, config.contextual_seq_len, context_lens, key_ranges, mask)
        keywords = {
            "seq_offsets": batch[1],
            "timestamps": timestamps,
            "query_timestamps": query_timestamps,
            "context_lens": context_lens,
            "schedule": batch[2],
            **later,
        }
        if key_ranges is not None:
            keywords["key_ranges"] = batch[3]
        values, uncut, kept, layers = batch[0], None, None, self.layers
        for index, layer in enumerate(layers):
            if index and index == config.truncate_after_layer:
                if isinstance(share, Share):
                    cut = share.cut_histories(config, values, keywords)
                else:
                    cut = cut_histories(config, values, num_targets, keywords, kept_rows, target_rows)
                uncut, values, keywords, kept = values, cut[0], {name: cut[1][name] for name in keywords}, cut[2]
            if target_rows is not None and index == len(layers) - 1:
                keywords["target_rows"] = target_rows
            values = layer(values, num_targets, **keywords)
        return _finish(x, values, num_targets, target_rows, uncut, kept)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        prepare_state(self, state_dict, prefix, {f"{prefix}layers.{i}.": each for i, each in enumerate(self.layers)})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _prepare(
    x: Any,
    seq_offsets: Tensor | None,
    num_targets: Tensor | None,
    context: int,
    context_lens: Tensor | None,
    key_ranges: Any = None,
    mask: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor, Schedule, Tensor | None]:
    values, offsets = values_of("x", x), offsets_for("x", x, seq_offsets)
    contexts = context if context_lens is None else context_lens
    return values, offsets, *shared_schedule(offsets, values.shape[0], num_targets, contexts, key_ranges, mask)


def _finish(x: Any, y: Tensor, num_targets: Any, target_rows: Any, uncut: Any, kept: Any) -> Any:
    if target_rows is None:
        return with_values(x, y if kept is None else put_back(y, uncut, kept))
    if not torch.compiler.is_compiling() and y.shape[0] != target_rows:
        raise ValueError(
            f"with target_rows={target_rows} the last layer must return that many rows, got {y.shape[0]}: a wrapper, "
            "a subclass or a hook must pass target_rows on, and return only the targets"
        )
    return as_targets_of(x, y, num_targets)


def _takes(layer: nn.Module, keyword: str) -> bool:
    """Whether the layer does, and any that it wraps."""
    specs = (
        inspect.getfullargspec(each.forward) for each in layer.modules() if each is layer or isinstance(each, HSTULayer)
    )
    return all(spec.varkw or keyword in spec.args + spec.kwonlyargs for spec in specs)


def _without_keyword(x: Any, value: Any, keyword: str = "key_ranges") -> Any:
    if value is not None:
        raise TypeError(f"{keyword} cannot reach a layer whose forward lacks that keyword: add it, and trace again")
    return x


torch.fx.wrap("_prepare")
torch.fx.wrap("_without_keyword")
torch.fx.wrap("cut_histories")
torch.fx.wrap("_finish")
