"""Errors for bad input. Each names the argument, what it got and what it needs."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Batch, Call, Pages, Score, schedule_shape

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)


def check_are_tensors(arguments: dict[str, object], optional: bool = False) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor) and not (optional and value is None):
            raise TypeError(f"{name} must be a tensor{' or None' if optional else ''}, got {type(value).__name__}")


def as_integer(name: str, value: Any) -> Any:
    """An int or a SymInt. A tensor is refused, because reading it would wait for its device."""
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return int(value)


def as_length(name: str, value: Any) -> Any:
    """Like `as_integer`, and small enough for an op's 64 bits: no sequence can tell the difference."""
    value = as_integer(name, value)
    return value if isinstance(value, torch.SymInt) else min(value, MAX_ROWS)


def as_real(name: str, value: Any) -> float:
    if not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    return float(value)


def as_flag(name: str, value: Any, optional: bool = False) -> Any:
    if value is None and optional:
        return None
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{name} must be a bool{' or None' if optional else ''}, got {type(value).__name__}")
    return bool(value)


def check_at_least(minimum: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_row_count(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"{name} has {rows} rows, and a call takes at most {MAX_ROWS}: split the batch")


def check_dropout(dropout_pr: float) -> None:
    if not 0 <= dropout_pr < 1:
        raise ValueError(f"dropout_pr must be in [0, 1), got {dropout_pr}")


def _check_kind(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], ndim: int, layout: str, device: torch.device
) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must have shape {layout}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the same device as the other inputs, {device}, got {tensor.device}")


def _query_name(is_delta: bool) -> str:
    return "delta_q" if is_delta else "q"


def check_batch_kinds(batch: Batch, device: torch.device) -> None:
    _check_kind("seq_offsets", batch.seq_offsets, _INDICES, 1, "[batch + 1]", device)
    if batch.num_targets is not None:
        _check_kind("num_targets", batch.num_targets, _INDICES, 1, "[batch]", device)
    if batch.context_lens is not None:
        _check_kind("contextual_seq_len", batch.context_lens, _INDICES, 1, "[batch]", device)
    if batch.delta_offsets is not None:
        _check_kind("delta_offsets", batch.delta_offsets, _INDICES, 1, "[batch + 1]", device)


def check_last_page_lens(page_offsets: Tensor, last_page_lens: Tensor) -> None:
    check_are_tensors({"page_table.page_offsets": page_offsets, "page_table.last_page_lens": last_page_lens})
    _check_kind("page_table.page_offsets", page_offsets, _INDICES, 1, "[batch + 1]", page_offsets.device)
    _check_kind("page_table.last_page_lens", last_page_lens, _INDICES, 1, "[batch]", page_offsets.device)
    _check_length("page_table.last_page_lens", last_page_lens, page_offsets.shape[0] - 1, "one entry per sequence")


def _check_paged_kinds(call: Call, pages: Pages, is_delta: bool) -> None:
    dtype, device = call.q.dtype, call.q.device
    if not is_delta:
        raise ValueError("page_ids needs is_delta or delta_offsets: paged keys serve only delta queries")
    _check_kind("delta_q", call.q, _FLOATS, 3, "[rows, heads, qk_dim]", device)
    _check_kind("k", call.k, (dtype,), 4, "[pages, page_size, heads, qk_dim] with a page_table", device)
    _check_kind("v", call.v, (dtype,), 4, "[pages, page_size, heads, v_dim] with a page_table", device)
    _check_kind("page_table.page_ids", pages.page_ids, _INDICES, 1, "[pages in use]", device)
    _check_kind("page_table.page_offsets", pages.page_offsets, _INDICES, 1, "[batch + 1]", device)


def check_kinds(call: Call, is_delta: bool) -> None:
    """Dtypes, devices and numbers of dimensions: what is known even when sizes are symbolic."""
    q, k, v = call.q, call.k, call.v
    dtype, device = q.dtype, q.device
    if call.batch.pages is not None:
        _check_paged_kinds(call, call.batch.pages, is_delta)
    # One test for the usual case, as this runs on every call; the named ones only find what to say.
    elif not (
        dtype in _FLOATS
        and k.dtype is dtype is v.dtype
        and q.ndim == k.ndim == v.ndim == 3
        and k.device == device == v.device
    ):
        _check_kind(_query_name(is_delta), q, _FLOATS, 3, "[rows, heads, qk_dim]", device)
        _check_kind("k", k, (dtype,), 3, "[rows, heads, qk_dim]", device)
        _check_kind("v", v, (dtype,), 3, "[rows, heads, v_dim]", device)
    check_batch_kinds(call.batch, device)
    if call.attn_scale is not None:
        _check_kind("attn_scale", call.attn_scale, _FLOATS, min(call.attn_scale.ndim, 1), "[] or [rows]", device)
    if call.schedule is not None:
        _check_kind("schedule", call.schedule, (torch.int32,), 2, "[tiles, fields]", device)
    if call.score is not None:
        _check_score_kinds(call.score, device)


def _check_score_kinds(score: Score, device: torch.device) -> None:
    dense = "[batch or 1, heads or 1, N, N]"
    for name, tensor, dtypes, ndim, layout in (
        ("relative_bias.position", score.position_bias, _FLOATS, 2, "[heads or 1, 2P - 1]"),
        ("relative_bias.time", score.time_bias, _FLOATS, 2, "[heads or 1, buckets]"),
        ("relative_bias.key_times", score.key_times, (torch.int64,), 1, "[rows]"),
        ("relative_bias.query_times", score.query_times, (torch.int64,), 1, "[rows]"),
        ("attn_bias", score.attn_bias, _FLOATS, 4, dense),
        ("attn_mask", score.attn_mask, (torch.bool,), 4, dense),
        ("dropout_seed", score.dropout_seed, (torch.int32,), 1, "[2]"),
    ):
        if tensor is not None:
            _check_kind(name, tensor, dtypes, ndim, layout, device)
    if score.time_bias is not None and score.key_times is None:
        raise ValueError("relative_bias.time needs relative_bias.key_times, an int64 time for each row of k, got None")
    check_dropout(score.dropout_pr)
    if score.dropout_pr > 0 and score.dropout_seed is None:
        raise ValueError("dropout_pr above 0 needs dropout_seed, two int32 words, got None")


def _check_length(name: str, tensor: Tensor, length: int, meaning: str) -> None:
    if tensor.numel() != length:
        raise ValueError(f"{name} must have shape [{length}], {meaning}, got {list(tensor.shape)}")


def check_batch_sizes(batch: Batch) -> int:
    """Returns the number of sequences."""
    sequences = batch.seq_offsets.numel() - 1
    if sequences < 0:
        raise ValueError("seq_offsets must have shape [batch + 1], so at least one entry, got [0]")
    if batch.num_targets is not None:
        _check_length("num_targets", batch.num_targets, sequences, "one entry per sequence")
    if batch.context_lens is not None:
        _check_length("contextual_seq_len", batch.context_lens, sequences, "one entry per sequence")
    if batch.delta_offsets is not None:
        _check_length("delta_offsets", batch.delta_offsets, sequences + 1, "like seq_offsets")
    if batch.pages is not None:
        _check_length("page_table.page_offsets", batch.pages.page_offsets, sequences + 1, "like seq_offsets")
    if batch.contextual_seq_len < 0:
        check_at_least(0, contextual_seq_len=batch.contextual_seq_len)
    return sequences


def key_rows_of(call: Call) -> int:
    """The rows that `seq_offsets` may span."""
    pages, score = call.batch.pages, call.score
    if pages is None:
        return call.k.shape[0]
    rows = min(pages.page_ids.shape[0] * call.k.shape[1], MAX_ROWS)
    return rows if score is None or score.key_times is None else min(rows, score.key_times.shape[0])


def _check_page_shapes(call: Call) -> None:
    pages, page_size, kv_heads, _ = call.k.shape
    for name, tensor, dim, other in (("k", call.k, call.q.shape[2], "delta_q"), ("v", call.v, call.v.shape[3], "k")):
        needed = [pages, page_size, kv_heads, dim]
        if list(tensor.shape) != needed:
            raise ValueError(f"{name} must have shape {needed} to match {other}, got {list(tensor.shape)}")
    if page_size == 0:
        raise ValueError(f"k and v must have pages of at least 1 row, got {list(call.k.shape)}")


def check_sizes(call: Call, is_delta: bool) -> None:
    """Shapes and length arguments, of a call that passed `check_kinds`."""
    rows, heads, qk_dim = call.q.shape
    if call.batch.pages is None:
        key_rows, kv_heads, key_dim = call.k.shape
        value_rows, value_heads, v_dim = call.v.shape
    else:
        _check_page_shapes(call)
        key_rows = value_rows = key_rows_of(call)
        (kv_heads, key_dim), (value_heads, v_dim) = call.k.shape[2:], call.v.shape[2:]
    if key_dim != qk_dim or (key_rows != rows and not is_delta):
        needed = [key_rows if is_delta else rows, kv_heads, qk_dim]
        raise ValueError(f"k must have shape {needed} to match {_query_name(is_delta)}, got {list(call.k.shape)}")
    if value_rows != key_rows or value_heads != kv_heads:
        raise ValueError(f"v must have shape {[key_rows, kv_heads, v_dim]} to match k, got {list(call.v.shape)}")
    if kv_heads != heads and (not 0 < kv_heads < heads or heads % kv_heads):
        raise ValueError(f"k and v must have a number of heads that divides the {heads} query heads, got {kv_heads}")
    if not qk_dim or not v_dim:
        raise ValueError(f"q, k and v must have head dims of at least 1, got {qk_dim}, {key_dim} and {v_dim}")
    if rows > MAX_ROWS or key_rows > MAX_ROWS:
        check_row_count(_query_name(is_delta), rows)
        check_row_count("k", key_rows)

    _, window, full, prefix, group = call.mask
    if window < 0 or full < 0 or prefix < 0 or group < 1 or call.max_seq_len < 1:
        check_at_least(0, max_attn_len=window, min_full_attn_seq_len=full, global_prefix_len=prefix)
        check_at_least(1, max_seq_len=call.max_seq_len, target_group_size=group)

    sequences = check_batch_sizes(call.batch)
    if is_delta and call.batch.delta_offsets is None and sequences and rows % sequences:
        raise ValueError(
            f"delta_q must have the same number of rows for each of the {sequences} sequences, got {rows} rows: "
            "pass delta_offsets if the numbers differ"
        )
    if call.attn_scale is not None and call.attn_scale.ndim:
        _check_length("attn_scale", call.attn_scale, rows, "one value per query row, or be 0-d")
    if call.schedule is not None and call.schedule.shape != schedule_shape(rows, sequences):
        raise ValueError(
            f"schedule must be built for these {rows} rows and {sequences} sequences, "
            f"got a table of shape {list(call.schedule.shape)}"
        )
    if call.score is not None:
        _check_score_sizes(call.score, sequences, heads, rows, key_rows, call.batch.pages is not None)


def _check_score_sizes(score: Score, sequences: int, heads: int, rows: int, key_rows: int, is_paged: bool) -> None:
    position, time = score.position_bias, score.time_bias
    if position is not None and (position.shape[0] not in (1, heads) or position.shape[1] % 2 == 0):
        raise ValueError(
            f"relative_bias.position must have shape [{heads} or 1, 2P - 1], an odd width, got {list(position.shape)}"
        )
    if time is not None and (time.shape[0] not in (1, heads) or time.shape[1] == 0):
        raise ValueError(
            f"relative_bias.time must have shape [{heads} or 1, buckets], with at least one bucket, "
            f"got {list(time.shape)}"
        )
    if score.key_times is not None and not is_paged:  # there its length bounds seq_offsets
        _check_length("relative_bias.key_times", score.key_times, key_rows, "one time per row of k")
    if score.query_times is not None:
        _check_length("relative_bias.query_times", score.query_times, rows, "one time per query row")
    if score.dropout_seed is not None:
        _check_length("dropout_seed", score.dropout_seed, 2, "two words")
    for name, dense in _dense_terms(score):
        if dense.shape[0] not in (1, sequences) or dense.shape[1] not in (1, heads) or dense.shape[2] != dense.shape[3]:
            raise ValueError(f"{name} must have shape [{sequences} or 1, {heads} or 1, N, N], got {list(dense.shape)}")


def _dense_terms(score: Score | None) -> list[tuple[str, Tensor]]:
    terms = () if score is None else (("attn_bias", score.attn_bias), ("attn_mask", score.attn_mask))
    return [(name, dense) for name, dense in terms if dense is not None]


# Which sequences break a rule, and a message with one {} for each tensor that follows.
_Rule = tuple[Tensor, str, tuple[Tensor, ...]]


def _offset_rule(name: str, offsets: Tensor, rows: int) -> _Rule:
    starts, stops = offsets[:-1], offsets[1:]
    broken = (starts < 0) | (stops < starts) | (stops > rows)
    return broken, f"{name} must not decrease and must lie in [0, {rows}], got {{}} to {{}}", (starts, stops)


def _page_rules(pages: Pages, lengths: Tensor, page_count: int, page_size: int) -> Iterator[_Rule]:
    """Each rule may index by what those before it have passed."""
    page_ids, offsets = pages
    yield _offset_rule("page_table.page_offsets", offsets, page_ids.shape[0])
    needed, given = (lengths + page_size - 1) // page_size, offsets.diff()
    yield needed > given, "page_table must hold the {} pages that {} rows need, got {}", (needed, lengths, given)
    strays_before = torch.nn.functional.pad(((page_ids < 0) | (page_ids >= page_count)).cumsum(0), (1, 0))
    strays = strays_before[offsets].diff()
    yield strays > 0, f"page_table.page_ids must lie in [0, {page_count}), got {{}} outside it", (strays,)


def _rules(call: Call) -> Iterator[_Rule]:
    seq_offsets, targets, _, context_lens, delta_offsets, pages = call.batch
    name = "seq_offsets" if pages is None else "seq_offsets, which the page_table and any key_times must cover,"
    yield _offset_rule(name, seq_offsets, key_rows_of(call))
    lengths = seq_offsets.diff()
    if pages is not None:
        yield from _page_rules(pages, lengths, *call.k.shape[:2])
    if targets is not None:
        broken = (targets < 0) | (targets > lengths)
        yield broken, "num_targets must be between 0 and the length, {}, got {}", (lengths, targets)
    if context_lens is not None:
        yield context_lens < 0, "contextual_seq_len must be at least 0, got {}", (context_lens,)
    if delta_offsets is not None:
        yield _offset_rule("delta_offsets", delta_offsets, call.q.shape[0])
        counts = delta_offsets.diff()
        message = "delta_q, split evenly or by delta_offsets, must hold at most the sequence's {} rows, got {}"
        yield counts > lengths, message, (lengths, counts)
    for name, dense in _dense_terms(call.score):
        size = dense.shape[-1]
        yield lengths > min(size, MAX_ROWS), f"{name} must have N at least the length, {{}}, got {size}", (lengths,)


def malformed_values(call: Call) -> str | None:
    """What is wrong with the values of the index tensors, if anything. Waits for their device."""
    for broken, message, values in _rules(call):
        if broken.any():
            sequence = int(broken.nonzero()[0])
            return f"{message.format(*(int(value[sequence]) for value in values))} for sequence {sequence}"
    return None


def check_values(call: Call) -> None:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("validate (or HSTU_OPS_VALIDATE) reads the index tensors, which a CUDA graph cannot capture")
    fault = malformed_values(call)
    if fault is not None:
        raise ValueError(fault)


def check_output_grad(dout: Tensor, call: Call) -> None:
    q = call.q
    _check_kind("dout", dout, (q.dtype,), 3, "[rows, heads, v_dim]", q.device)
    shape = (*q.shape[:2], call.v.shape[2])
    if dout.shape != shape:
        raise ValueError(f"dout must have the output's shape, {list(shape)}, got {list(dout.shape)}")


def check_grad_buffer(buffer: Tensor, columns: Sequence[int], call: Call) -> None:
    """dq, dk and dv must fit side by side in `buffer`, from `columns` on."""
    _check_kind("buffer", buffer, (call.q.dtype,), 2, "[rows, width]", call.q.device)
    rows, width = buffer.shape
    if not rows == call.q.shape[0] == call.k.shape[0]:
        raise ValueError(f"buffer must have the rows of q and k, {call.q.shape[0]} and {call.k.shape[0]}, got {rows}")
    if (buffer.numel() and buffer.stride(1) != 1) or (rows > 1 and buffer.stride(0) < width):
        raise ValueError(f"buffer must have separate rows and a last stride of 1, got strides {buffer.stride()}")
    widths = [tensor.shape[1] * tensor.shape[2] for tensor in (call.q, call.k, call.v)]
    free = 0
    for start, size in sorted(zip(columns, widths, strict=True)):
        if start < free or start + size > width:
            raise ValueError(f"columns must place widths {widths} side by side in {width} columns, got {columns}")
        free = start + size
