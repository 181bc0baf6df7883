"""Checks of the values inside index tensors. They wait for the tensors' device, so on a GPU they run only if asked."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call, dense_terms, has_own_queries, key_rows_of, query_offsets_of

# Which sequences break a requirement, and a message with one {} for each tensor that follows.
_Requirement = tuple[Tensor, str, tuple[Tensor, ...]]


def validates_everywhere() -> bool:
    return os.environ.get("HSTU_OPS_VALIDATE", "0") not in ("", "0")


def _of_offsets(name: str, offsets: Tensor, rows: int) -> _Requirement:
    starts, stops = offsets[:-1], offsets[1:]
    broken = (starts < 0) | (stops < starts) | (stops > rows)
    return broken, f"{name} must not decrease and must lie in [0, {rows}], got {{}} to {{}}", (starts, stops)


def _of_pages(page_ids: Tensor, offsets: Tensor, lengths: Tensor, pages: int, page_size: int) -> Iterator[_Requirement]:
    """Each may index by what those before it have passed."""
    yield _of_offsets("page_table.page_offsets", offsets, page_ids.shape[0])
    needed, given = (lengths + page_size - 1) // page_size, offsets.diff()
    yield needed > given, "page_table must hold the {} pages that {} rows need, got {}", (needed, lengths, given)
    strays_before = torch.nn.functional.pad(((page_ids < 0) | (page_ids >= pages)).cumsum(0), (1, 0))
    strays = strays_before[offsets].diff()
    yield strays > 0, f"page_table.page_ids must lie in [0, {pages}), got {{}} outside it", (strays,)


def _requirements(call: Call) -> Iterator[_Requirement]:
    name = "seq_offsets" if call.page_ids is None else "seq_offsets, which the page_table and any key_times must cover,"
    yield _of_offsets(name, call.seq_offsets, key_rows_of(call))
    lengths = call.seq_offsets.diff()
    if call.page_ids is not None and call.page_offsets is not None:
        yield from _of_pages(call.page_ids, call.page_offsets, lengths, *call.k.shape[:2])
    if (targets := call.num_targets) is not None:
        broken = (targets < 0) | (targets > lengths)
        yield broken, "num_targets must be between 0 and the length, {}, got {}", (lengths, targets)
    if call.context_lens is not None:
        yield call.context_lens < 0, "contextual_seq_len must be at least 0, got {}", (call.context_lens,)
    if has_own_queries(call):
        query_offsets = query_offsets_of(call)
        yield _of_offsets("delta_offsets", query_offsets, call.q.shape[0])
        counts = query_offsets.diff()
        message = "delta_q, split evenly or by delta_offsets, must hold at most the sequence's {} rows, got {}"
        yield counts > lengths, message, (lengths, counts)
    for name, dense in dense_terms(call).items():
        size = dense.shape[-1]
        yield lengths > min(size, MAX_ROWS), f"{name} must have N at least the length, {{}}, got {size}", (lengths,)


def malformed_values(call: Call) -> str | None:
    """What is wrong with the values of the index tensors, if anything."""
    for broken, message, values in _requirements(call):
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
