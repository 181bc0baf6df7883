"""Learned embeddings of position and of time, added to jagged rows on their way into a stack."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hstu_ops import _checks
from hstu_ops.modules._attention import Device, JaggedOrTensor
from hstu_ops.modules._jagged import (
    at_most,
    check_counts,
    check_offsets,
    check_per_sequence,
    checked_unpack,
    nan_where,
    refuse,
    times_of,
)
from hstu_ops.modules._jagged_tensor import Jagged, offsets_for, values_of, with_values


class _Embedding(nn.Module):
    # Each table's key in generative-recommenders, and the argument that sets its number of rows.
    _TABLES: ClassVar[dict[str, tuple[str, str]]]

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_adopt_tables)


class PositionEmbedding(_Embedding):
    """The HSTU paper's input: `x * sqrt(embedding_dim)`, plus an embedding of each row's place in its sequence.

    Places count from the oldest row, so a cached row keeps its own. Those past the table share its last.
    `load_state_dict` also takes the state of the paper's `LearnablePositionalEmbeddingInputFeaturesPreprocessor`.
    """

    _TABLES: ClassVar = {"position_weight": ("_pos_emb.weight", "num_positions")}

    def __init__(
        self, num_positions: int, embedding_dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        shape = _at_least("num_positions", num_positions, 1), _at_least("embedding_dim", embedding_dim, 1)
        self.position_weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.position_weight)

    def forward(
        self,
        x: JaggedOrTensor,
        num_targets: Tensor | None = None,
        *,
        seq_offsets: Tensor | None = None,
        first_positions: Tensor | None = None,
    ) -> JaggedOrTensor:
        """Return the sum, in x's form and dtype.

        Args:
            x: `[rows, embedding_dim]`, in any form that `HSTUStack` takes.
            num_targets: `[batch]`. The last rows of each sequence, which all take the place after the history.
            seq_offsets: `[batch + 1]`, when x is a plain tensor.
            first_positions: `[batch]`. The place of each sequence's first row, if x continues cached histories.
        """
        return _add_positions(x, num_targets, seq_offsets, first_positions, self.position_weight)


class RecencyEmbedding(_Embedding):
    """`x * sqrt(embedding_dim)`, plus embeddings of how many rows back and of how long ago each row is.

    It equals generative-recommenders' `HSTUPositionalEncoder`, and `load_state_dict` also takes that module's state.

    Args:
        num_position_buckets: Rows of the position table. The first `contextual_seq_len` are the context's, the next is
            the targets', and the rest count back through the history.
        num_time_buckets: The last bucket of age, `floor(sqrt(age / time_unit))`. 0 is no time embedding.
        time_unit: A minute, for timestamps in seconds.
    """

    _TABLES: ClassVar = {
        "position_weight": ("_position_embeddings_weight", "num_position_buckets"),
        "time_weight": ("_timestamp_embeddings_weight", "num_time_buckets"),
    }

    def __init__(
        self,
        num_position_buckets: int,
        num_time_buckets: int,
        embedding_dim: int,
        contextual_seq_len: int = 0,
        *,
        time_unit: int = 60,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.contextual_seq_len = _at_least("contextual_seq_len", contextual_seq_len, 0)
        self.time_unit = _at_least("time_unit", time_unit, 1)
        positions = _at_least("num_position_buckets", num_position_buckets, self.contextual_seq_len + 1)
        buckets, width = (
            _at_least("num_time_buckets", num_time_buckets, 0),
            _at_least("embedding_dim", embedding_dim, 1),
        )
        if self.time_unit * buckets**2 >= 2**63:
            raise ValueError(f"time_unit * num_time_buckets ** 2 must fit in int64, got {time_unit} * {buckets} ** 2")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.position_weight = nn.Parameter(torch.empty(positions, width, **factory))
        self.time_weight = nn.Parameter(torch.empty(buckets + 1, width, **factory)) if buckets else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.position_weight) ** -0.5
        nn.init.uniform_(self.position_weight, -bound, bound)
        if self.time_weight is not None:
            bound = (len(self.time_weight) - 1) ** -0.5
            nn.init.uniform_(self.time_weight, -bound, bound)

    def forward(
        self,
        x: JaggedOrTensor,
        num_targets: Tensor | None = None,
        *,
        seq_offsets: Tensor | None = None,
        timestamps: Jagged | Tensor | None = None,
        context_lens: Tensor | None = None,
    ) -> JaggedOrTensor:
        """Return the sum, in x's form and dtype. The arguments are those of `HSTUStack.forward`.

        A row's age is its sequence's last timestamp less its own. `context_lens` may not exceed `contextual_seq_len`.
        """
        tables = self.position_weight, self.time_weight
        return _add_recency(
            x, num_targets, seq_offsets, timestamps, context_lens, *tables, self.contextual_seq_len, self.time_unit
        )


def _at_least(name: str, value: Any, least: int) -> int:
    value = _checks.as_integer(name, value)
    _checks.check_at_least(least, **{name: value})
    return value


def _adopt_tables(module: _Embedding, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Rename generative-recommenders' keys, and raise before any table changes if one does not fit."""
    for name, (their_name, argument) in module._TABLES.items():
        key = prefix + (their_name if prefix + their_name in state else name)
        if key in state:
            table = getattr(module, name)
            if table is None or state[key].shape != table.shape:
                ours = "no such table" if table is None else list(table.shape)
                raise ValueError(
                    f"{key} is {list(state[key].shape)}, but this module's {argument} and embedding_dim give {ours}"
                )
            state[prefix + name] = state.pop(key)


class _Rows:
    """A checked batch, and where each row lies in it. Padding gets meaningless places, which the tables' ends bound."""

    def __init__(self, x: Any, num_targets: Tensor | None, seq_offsets: Tensor | None, table: Tensor) -> None:
        given = values_of("x", x), offsets_for("x", x, seq_offsets)
        _checks.check_are_tensors({"seq_offsets": given[1]})
        values, offsets = checked_unpack("x", given)
        if values.dim() == 1 and values.shape[0] == 0:  # the values of JaggedTensor.empty()
            values = values.view(0, table.shape[1])
        if values.shape[1:] != table.shape[1:]:
            raise ValueError(f"x must be [rows, {table.shape[1]}] (embedding_dim), got {list(values.shape)}")
        if not values.is_floating_point():
            raise TypeError(f"x must hold embeddings, of a floating dtype, got {values.dtype}")
        if values.device != table.device:
            raise ValueError(f"x is on {values.device}, but the module is on {table.device}")
        self.values, self.offsets = values, offsets.long().contiguous()
        self.is_malformed = check_offsets("x", values.shape[0], self.offsets)
        self.history_lens = self.offsets.diff()
        if num_targets is not None:
            self.is_malformed = self.is_malformed | check_counts("num_targets", num_targets, self.offsets)
            self.history_lens = self.history_lens - num_targets
        row = torch.arange(values.shape[0], device=values.device)
        self._sequences = torch.searchsorted(self.offsets, row, right=True)
        self.places = row - self.spread(self.offsets[:-1])

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Each row's entry of `[batch]`, or 0 for padding."""
        return F.pad(per_sequence, (1, 1))[self._sequences]

    def plus(self, positions: Tensor, table: Tensor, extra: Tensor | None = None) -> Tensor:
        """The scaled rows plus their embeddings. The mark of malformed input goes on the table, which is smaller."""
        marked = table + nan_where(self.is_malformed, table.new_zeros(()))
        embedded = F.embedding(at_most(positions.clamp(min=0), table.shape[0] - 1), marked)
        embedded = embedded if extra is None else embedded + extra
        return embedded.to(self.values.dtype).add(self.values, alpha=int(table.shape[1]) ** 0.5)


@torch.fx.wrap
def _add_positions(x: Any, num_targets: Any, seq_offsets: Any, first_positions: Any, table: Tensor) -> Any:
    rows = _Rows(x, num_targets, seq_offsets, table)
    positions = rows.places if num_targets is None else rows.places.minimum(rows.spread(rows.history_lens))
    if first_positions is not None:
        check_per_sequence("first_positions", first_positions, rows.offsets)
        is_negative = refuse((first_positions < 0).any(), "first_positions must not be negative")
        rows.is_malformed = rows.is_malformed | is_negative
        positions = positions + rows.spread(at_most(first_positions, table.shape[0]))
    return with_values(x, rows.plus(positions, table))


@torch.fx.wrap
def _add_recency(
    x: Any,
    num_targets: Any,
    seq_offsets: Any,
    timestamps: Any,
    context_lens: Any,
    position_table: Tensor,
    time_table: Tensor | None,
    context_len: int,
    time_unit: int,
) -> Any:
    rows = _Rows(x, num_targets, seq_offsets, position_table)
    positions = (rows.spread(rows.history_lens) - rows.places).clamp(min=0) + context_len
    if context_lens is not None:
        check_per_sequence("context_lens", context_lens, rows.offsets)
        misfits = ((context_lens < 0) | (context_lens > context_len)).any()
        misfits = refuse(misfits, "context_lens must lie between 0 and the module's contextual_seq_len")
        rows.is_malformed = rows.is_malformed | misfits
        positions = torch.where(rows.places < rows.spread(context_lens), rows.places, positions)
    elif context_len:
        positions = torch.where(rows.places < context_len, rows.places, positions)
    if time_table is None:
        return with_values(x, rows.plus(positions, position_table))

    times = times_of("timestamps", timestamps, "x", (rows.values, rows.offsets))
    newest = F.pad(times, (1, 0))[at_most(rows.offsets[1:].clamp(min=0), times.shape[0])]
    # Whole-number edges give the same buckets on every device, which a square root in fp32 does not.
    edges = torch.arange(1, time_table.shape[0], device=times.device).square() * time_unit
    buckets = torch.searchsorted(edges, rows.spread(newest) - times, right=True)
    return with_values(x, rows.plus(positions, position_table, F.embedding(buckets, time_table)))
