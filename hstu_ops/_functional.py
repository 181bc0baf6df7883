"""The public functions. They turn Python values into the arguments of an op, which does the rest.

Each is a thin function around one marked with `torch.fx.wrap`: fx only patches a wrapped name in its own module.
"""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._call import MAX_ROWS
from hstu_ops._dispatch import KERNELS
from hstu_ops._ops import Arguments
from hstu_ops._page_table import PageTable


class Kernel(enum.Enum):
    """Which implementation runs a call."""

    AUTO = "auto"
    PYTORCH = "pytorch"
    TRITON = "triton"
    HOPPER = "hopper"


class RelativeBias(NamedTuple):
    """Learned biases by relative position and by time between events, added to the scores.

    Attributes:
        position: `[heads or 1, 2P - 1]`, read at `clamp(j - i, 1 - P, P - 1) + P - 1`.
        time: `[heads or 1, buckets]`, read at
            `min(floor(ln(max(abs(query_times[i] - key_times[j]), 1)) / 0.301), buckets - 1)`.
        key_times: int64, one per row of k. Needed with `time`.
        query_times: int64, one per query row. By default, the time of the same row as a key.
    """

    position: Tensor | None = None
    time: Tensor | None = None
    key_times: Tensor | None = None
    query_times: Tensor | None = None


class Schedule(NamedTuple):
    """The kernels' tile table for one batch, and what it was built from. Made by `build_schedule`."""

    table: Tensor
    seq_offsets: Tensor
    rows: int
    num_targets: Tensor | None
    contextual_seq_len: int | Tensor
    version: int | None  # in-place changes to the three above so far; None where PyTorch does not count them


# generative-recommenders' other kernels compute the same function, so they mean whichever is fastest here.
_KERNEL_NAMES = {name: name for name in KERNELS} | dict.fromkeys(("cuda", "tlx", "triton_cc"), "auto")

_RARE_FIELDS = Arguments._fields[Arguments._fields.index("causal") : Arguments._fields.index("position_bias")]
_RARE_DEFAULTS = tuple(Arguments._field_defaults[name] for name in _RARE_FIELDS)


def kernel_name(kernel: str | enum.Enum) -> str:
    """One of `KERNELS`, from a string or from a member of any enum."""
    name = kernel.name if isinstance(kernel, enum.Enum) else kernel
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a string or a member of an enum, got {type(kernel).__name__}")
    if name.lower() not in _KERNEL_NAMES:
        raise ValueError(f"kernel must be one of {KERNELS}, got {kernel!r}")
    return _KERNEL_NAMES[name.lower()]


def _split_context(contextual_seq_len: Any) -> tuple[int, Tensor | None]:
    if isinstance(contextual_seq_len, Tensor):
        return 0, contextual_seq_len
    return _checks.as_length("contextual_seq_len", contextual_seq_len), None


def _version(*sources: object) -> int | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    version = 0
    for source in sources:
        if isinstance(source, Tensor) and not source.is_inference():
            version += source._version
    return version


def _is_same(built_from: Any, given: Any) -> bool:
    if not isinstance(built_from, Tensor) or not isinstance(given, Tensor):
        return not isinstance(built_from, Tensor) and not isinstance(given, Tensor) and built_from == given
    # Checkpointing hands a function detached aliases of its inputs.
    return built_from is given or (
        not torch.compiler.is_compiling()
        and built_from.dtype == given.dtype
        and built_from.device == given.device
        and built_from.is_set_to(given)
    )


def schedule_table(
    schedule: Schedule, seq_offsets: Tensor, rows: int, num_targets: Tensor | None, contextual_seq_len: int | Tensor
) -> Tensor | None:
    """The table to hand to the ops, once it is known to be this batch's. None has them build their own."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must come from build_schedule, got {type(schedule).__name__}")
    if schedule.rows != rows:
        raise ValueError(f"schedule must be built for q's {rows} rows, got one for {schedule.rows}")
    for name, built_from, given in (
        ("seq_offsets", schedule.seq_offsets, seq_offsets),
        ("num_targets", schedule.num_targets, num_targets),
        ("contextual_seq_len", schedule.contextual_seq_len, contextual_seq_len),
    ):
        if built_from is not given and not _is_same(built_from, given):
            raise ValueError(f"schedule must be built from this call's {name}, got one built from another")
    if schedule.version is not None:
        version = _version(schedule.seq_offsets, schedule.num_targets, schedule.contextual_seq_len)
        if version is None:
            # Built outside this compiled region, which cannot see whether it has gone stale.
            return None
        if version != schedule.version:
            raise ValueError(
                "schedule is stale: seq_offsets, num_targets or contextual_seq_len was changed in place after "
                "build_schedule; build it again"
            )
    return schedule.table


@torch.fx.wrap
def _build_schedule(
    seq_offsets: Tensor, rows: int, num_targets: Tensor | None, contextual_seq_len: int | Tensor
) -> Schedule:
    _checks.check_are_tensors({"seq_offsets": seq_offsets})
    _checks.check_are_tensors({"num_targets": num_targets}, optional=True)
    rows = _checks.as_integer("rows", rows)
    table = torch.ops.hstu_ops.build_schedule.default(
        seq_offsets, rows, num_targets, *_split_context(contextual_seq_len)
    )
    version = _version(seq_offsets, num_targets, contextual_seq_len)
    return Schedule(table, seq_offsets, rows, num_targets, contextual_seq_len, version)


def build_schedule(
    seq_offsets: Tensor, rows: int, num_targets: Tensor | None = None, contextual_seq_len: int | Tensor = 0
) -> Schedule:
    """Build the kernels' tile table once, for all the layers that attend over one batch.

    Pass the result to `hstu_mha` as `schedule`, with these same tensors and a q of `rows` rows.
    """
    return _build_schedule(seq_offsets, rows, num_targets, contextual_seq_len)


def _score_arguments(
    q: Tensor, relative_bias: RelativeBias | None, attn_bias: Tensor | None, attn_mask: Tensor | None, dropout_pr: float
) -> tuple[Any, ...]:
    if relative_bias is None:
        relative_bias = RelativeBias()
    elif not isinstance(relative_bias, RelativeBias):
        raise TypeError(f"relative_bias must be a RelativeBias or None, got {type(relative_bias).__name__}")
    position, time, key_times, query_times = relative_bias
    _checks.check_are_tensors(
        {
            "attn_bias": attn_bias,
            "attn_mask": attn_mask,
            "relative_bias.position": position,
            "relative_bias.time": time,
            "relative_bias.key_times": key_times,
            "relative_bias.query_times": query_times,
        },
        optional=True,
    )
    # Drawn outside the op, which then is a pure function: its backward and any recomputation see the same draw.
    seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device) if dropout_pr > 0 else None
    return position, time, key_times, query_times, attn_bias, attn_mask, dropout_pr, seed


def _page_arguments(page_table: PageTable) -> tuple[Tensor, Tensor]:
    if not isinstance(page_table, PageTable):
        raise TypeError(f"page_table must be a PageTable or None, got {type(page_table).__name__}")
    page_ids, page_offsets, _ = page_table
    _checks.check_are_tensors({"page_table.page_ids": page_ids, "page_table.page_offsets": page_offsets})
    return page_ids, page_offsets


def op_arguments(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int | Tensor = 0,
    min_full_attn_seq_len: int = 0,
    kernel: str | enum.Enum = "auto",
    enable_tma: bool | None = None,
    deterministic: bool | None = None,
    validate: bool = False,
    relative_bias: RelativeBias | None = None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    global_prefix_len: int = 0,
    target_group_size: int = 1,
    schedule: Schedule | None = None,
    is_delta: bool = False,
    delta_offsets: Tensor | None = None,
    page_table: PageTable | None = None,
) -> tuple[Any, ...]:
    """The leading fields of `Arguments`, for the arguments of `hstu_mha`. Draws the dropout seed.

    This runs on every call, so each conversion hides behind a test that the usual value passes quickly.
    """
    if not type(q) is type(k) is type(v) is type(seq_offsets) is Tensor:
        _checks.check_are_tensors({"delta_q" if is_delta else "q": q, "k": k, "v": v, "seq_offsets": seq_offsets})
    if (num_targets is not None and type(num_targets) is not Tensor) or not attn_scale is delta_offsets is None:
        _checks.check_are_tensors(
            {"num_targets": num_targets, "attn_scale": attn_scale, "delta_offsets": delta_offsets}, optional=True
        )
    if type(max_seq_len) is not int:
        max_seq_len = _checks.as_integer("max_seq_len", max_seq_len)
    if type(alpha) is not float:
        alpha = _checks.as_real("alpha", alpha)
    if type(dropout_pr) is not float or dropout_pr != 0:
        dropout_pr = _checks.as_real("dropout_pr", dropout_pr)
        _checks.check_dropout(dropout_pr)
        dropout_pr = dropout_pr if training else 0.0
    table = None
    if schedule is not None:
        table = schedule_table(schedule, seq_offsets, q.shape[0], num_targets, contextual_seq_len)
    context_lens = None
    if type(contextual_seq_len) is not int or contextual_seq_len > MAX_ROWS:
        contextual_seq_len, context_lens = _split_context(contextual_seq_len)
    if type(max_attn_len) is not int or max_attn_len > MAX_ROWS:
        max_attn_len = _checks.as_length("max_attn_len", max_attn_len)
    if type(min_full_attn_seq_len) is not int or min_full_attn_seq_len > MAX_ROWS:
        min_full_attn_seq_len = _checks.as_length("min_full_attn_seq_len", min_full_attn_seq_len)
    if type(global_prefix_len) is not int or global_prefix_len > MAX_ROWS:
        global_prefix_len = _checks.as_length("global_prefix_len", global_prefix_len)
    if type(target_group_size) is not int or target_group_size > MAX_ROWS:
        target_group_size = _checks.as_length("target_group_size", target_group_size)
    if type(kernel) is not str or kernel not in KERNELS:
        kernel = kernel_name(kernel)
    if not type(causal) is type(validate) is bool:
        causal, validate = _checks.as_flag("causal", causal), _checks.as_flag("validate", validate)
    if not enable_tma is deterministic is None:
        enable_tma = _checks.as_flag("enable_tma", enable_tma, optional=True)
        deterministic = _checks.as_flag("deterministic", deterministic, optional=True)

    common = (max_seq_len, alpha, q, k, v, seq_offsets, num_targets, table, max_attn_len, contextual_seq_len, kernel)
    rare = (
        causal, enable_tma, deterministic, validate, is_delta, delta_offsets, attn_scale, min_full_attn_seq_len,
        global_prefix_len, target_group_size, context_lens,
    )  # fmt: skip
    if not (relative_bias is attn_bias is attn_mask is page_table is None and dropout_pr == 0):
        score = _score_arguments(q, relative_bias, attn_bias, attn_mask, dropout_pr)
        return common + rare + score + (() if page_table is None else _page_arguments(page_table))
    # The dispatcher fills in defaults faster than it converts arguments.
    if delta_offsets is attn_scale is context_lens is None and rare == _RARE_DEFAULTS:
        return common
    return common + rare


@torch.fx.wrap
def _attention(*arguments: Any) -> Tensor:
    return torch.ops.hstu_ops.mha.default(*op_arguments(*arguments))


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int | Tensor = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: str | enum.Enum = "auto",
    enable_tma: bool | None = None,
    *,
    deterministic: bool | None = None,
    validate: bool = False,
    relative_bias: RelativeBias | None = None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    global_prefix_len: int = 0,
    target_group_size: int = 1,
    schedule: Schedule | None = None,
) -> Tensor:
    """HSTU attention over a jagged batch. With `i` and `j` counted inside one sequence:

        out[i] = scale[i] * sum over visible j of silu(alpha * q[i] . k[j] + bias[i, j]) * v[j]

    Args:
        max_seq_len: The divisor: `scale = 1 / max_seq_len`. A longer sequence is computed in full.
        alpha: Multiplies `q . k`.
        q: `[rows, heads, qk_dim]`, any strides.
        k: `[rows, kv_heads, qk_dim]`, where `kv_heads` divides `heads`.
        v: `[rows, kv_heads, v_dim]`.
        seq_offsets: `[batch + 1]`. Sequence `b` is rows `seq_offsets[b]:seq_offsets[b + 1]`; other rows are padding.
        causal: Whether a row sees only earlier rows and itself.
        dropout_pr: Dropout on the attention weights while `training`.
        training: Whether dropout applies.
        num_targets: `[batch]`. The last rows of each sequence, which see the history but not each other.
        attn_scale: Replaces `1 / max_seq_len`: 0-d, or one value per row.
        max_attn_len: How far a row sees; 0 for no limit.
        contextual_seq_len: The first rows of each sequence, which see the whole history: an int, or `[batch]`.
        min_full_attn_seq_len: The last rows of the history, which with the targets ignore `max_attn_len`.
        sort_by_length: Accepted and ignored: the kernels balance their work either way.
        kernel: "auto", "pytorch", "triton" or "hopper", or an enum member of that name.
        enable_tma: Whether the kernels load through TMA; None for whichever is faster.
        deterministic: Bitwise repeatable gradients; None follows `torch.use_deterministic_algorithms`.
        validate: Also check the values of index tensors on a GPU, at the price of a sync.
        relative_bias: Biases by relative position and time.
        attn_bias: A dense bias, `[batch or 1, heads or 1, N, N]`, with `N` at least the longest sequence.
        attn_mask: A dense boolean mask of the same shapes; True is visible.
        global_prefix_len: The first rows, which `max_attn_len` never hides.
        target_group_size: Targets form groups of this size, and see the earlier members of their own.
        schedule: From `build_schedule`, to share that work between layers.

    Returns:
        `[rows, heads, v_dim]`, contiguous, with zeros in padding rows.
    """
    return _attention(
        max_seq_len, alpha, q, k, v, seq_offsets, causal, dropout_pr, training, num_targets, attn_scale, max_attn_len,
        contextual_seq_len, min_full_attn_seq_len, kernel, enable_tma, deterministic, validate, relative_bias,
        attn_bias, attn_mask, global_prefix_len, target_group_size, schedule,
    )  # fmt: skip


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int | Tensor = 0,
    kernel: str | enum.Enum = "auto",
    enable_tma: bool | None = None,
    *,
    delta_offsets: Tensor | None = None,
    causal: bool = True,
    min_full_attn_seq_len: int = 0,
    attn_scale: Tensor | None = None,
    deterministic: bool | None = None,
    validate: bool = False,
    relative_bias: RelativeBias | None = None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    global_prefix_len: int = 0,
    target_group_size: int = 1,
    page_table: PageTable | None = None,
) -> Tensor:
    """The last rows of each sequence of `hstu_mha`, from only their queries.

    `delta_q` holds the same number of rows for each sequence, or those that `delta_offsets`, `[batch + 1]`, marks
    off. `attn_scale` and `relative_bias.query_times` have one value per row of `delta_q`. The other arguments are
    those of `hstu_mha`, and describe the whole sequences.

    With `page_table`, k and v are `[pages, page_size, kv_heads, dim]` and are read in place, and `seq_offsets` gives
    the lengths, as from `page_table.seq_offsets(page_size)`. Such a call has no backward.
    """
    return _attention(
        max_seq_len, alpha, delta_q, k, v, seq_offsets, causal, 0.0, False, num_targets, attn_scale, max_attn_len,
        contextual_seq_len, min_full_attn_seq_len, kernel, enable_tma, deterministic, validate, relative_bias,
        attn_bias, attn_mask, global_prefix_len, target_group_size, None, True, delta_offsets, page_table,
    )  # fmt: skip
