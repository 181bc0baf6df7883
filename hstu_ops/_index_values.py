"""Checks of the values inside index tensors. They wait for the tensors' device, so on a GPU they run only if asked."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops._call import MAX_ROWS, Call, dense_terms, has_own_queries, key_rows_of, query_offsets_of
from hstu_ops._checks import name_in

# Which sequences break a requirement, and a message with one {} for each tensor that follows.
_Requirement = tuple[Tensor, str, tuple[Tensor, ...]]


class Extents(NamedTuple):
    """What counts of each sequence, in int64."""

    query_stop: Tensor  # the row of q after its last query
    queries: Tensor
    keys: Tensor
    targets: Tensor
    is_ignored: Tensor  # paged with last_page_lens, and without queries: it has no keys, targets or pages either


def extents_of(call: Call) -> Extents:
    query_offsets = query_offsets_of(call).long()
    queries = query_offsets.diff() if call.used_queries is None else call.used_queries.long()
    keys = call.seq_offsets.long().diff() if call.used_keys is None else call.used_keys.long()
    targets = torch.zeros_like(keys) if call.num_targets is None else call.num_targets.long()
    is_ignored = torch.zeros_like(keys, dtype=torch.bool)
    if call.last_page_lens is not None:
        is_ignored = queries == 0
        keys, targets = keys.masked_fill(is_ignored, 0), targets.masked_fill(is_ignored, 0)
    kept = torch.minimum(queries, keys) if call.trims_to_fit else queries
    return Extents(query_offsets[:-1] + queries, kept, keys, targets, is_ignored)


def validates_everywhere() -> bool:
    return os.environ.get("HSTU_OPS_VALIDATE", "0") not in ("", "0")


def _of_spans(name: str, starts: Tensor, stops: Tensor, rows: int | None) -> _Requirement:
    broken = (starts < 0) | (stops < starts)
    if rows is None:
        return broken, f"{name} must not decrease or be negative, got {{}} to {{}}", (starts, stops)
    message = f"{name} must not decrease and must lie in [0, {rows}], got {{}} to {{}}"
    return broken | (stops > rows), message, (starts, stops)


def _of_count(name: str, count: Tensor, length: Tensor) -> _Requirement:
    return (count < 0) | (count > length), f"{name} must be between 0 and the length, {{}}, got {{}}", (length, count)


def _of_layout(call: Call, extents: Extents) -> Iterator[_Requirement]:
    name = name_in(call, "seq_offsets")
    if call.page_ids is not None and call.last_page_lens is None:
        name += ", which the page_table and any key_times must cover,"
    rows = key_rows_of(call) if call.last_page_lens is None else None
    yield _of_spans(name, call.seq_offsets[:-1], call.seq_offsets[1:], rows)
    if call.used_keys is not None:
        yield _of_count("seqused_k", extents.keys, call.seq_offsets.diff())
    if not has_own_queries(call):
        return
    offsets = query_offsets_of(call)
    yield _of_spans(name_in(call, "delta_offsets"), offsets[:-1], offsets[1:], call.q.shape[0])
    if call.used_queries is not None:
        yield _of_count("seqused_q", call.used_queries, offsets.diff())
    if not call.is_cross:
        message = "delta_q, split evenly or by delta_offsets, must hold at most the sequence's {} rows, got {}"
        yield extents.queries > extents.keys, message, (extents.keys, extents.queries)


def _of_pages(call: Call, page_ids: Tensor, offsets: Tensor, extents: Extents) -> Iterator[_Requirement]:
    """Each may index by what those before it have passed."""
    pages, page_size = call.k.shape[:2]
    decrease = "page_table.page_offsets must not decrease, got {} to {}"
    yield offsets[1:] < offsets[:-1], decrease, (offsets[:-1], offsets[1:])
    starts, stops = (x.long().masked_fill(extents.is_ignored, 0) for x in (offsets[:-1], offsets[1:]))
    yield _of_spans("page_table.page_offsets", starts, stops, page_ids.shape[0])
    given, cached = stops - starts, extents.keys
    if call.target_k is not None:
        message = "num_targets must be at most the {} queries, beside which their keys lie, got {}"
        yield extents.targets > extents.queries, message, (extents.queries, extents.targets)
        cached = cached - extents.targets
    if call.last_page_lens is not None:
        held = torch.where(given > 0, (given - 1) * page_size + call.last_page_lens.long().clamp(0, page_size), 0)
        yield held != cached, "the pages and last_page_lens must hold the {} cached rows, got {}", (cached, held)
    needed = (cached + page_size - 1) // page_size
    yield needed > given, "page_table must hold the {} pages that {} rows need, got {}", (needed, cached, given)
    strays_before = torch.nn.functional.pad(((page_ids < 0) | (page_ids >= pages)).cumsum(0), (1, 0))
    strays = strays_before[stops] - strays_before[starts]
    yield strays > 0, f"page_table.page_ids must lie in [0, {pages}), got {{}} outside it", (strays,)


def _requirements(call: Call) -> Iterator[_Requirement]:
    extents = extents_of(call)
    yield from _of_layout(call, extents)
    if call.num_targets is not None:
        yield _of_count("num_targets", extents.targets, extents.keys)
    if call.page_ids is not None and call.page_offsets is not None:
        yield from _of_pages(call, call.page_ids, call.page_offsets, extents)
    if call.context_lens is not None:
        yield call.context_lens < 0, "contextual_seq_len must be at least 0, got {}", (call.context_lens,)
    sides = [("N at least the length", extents.keys, 3)]
    if call.is_cross:
        sides = [
            ("a row for each of the queries", extents.queries, 2),
            ("a column for each of the keys", extents.keys, 3),
        ]
    for name, dense in dense_terms(call).items():
        for need, counts, dim in sides:
            size = dense.shape[dim]
            yield counts > min(size, MAX_ROWS), f"{name} must have {need}, {{}}, got {size}", (counts,)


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
