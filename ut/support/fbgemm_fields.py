"""Lays a delta call out as FBGEMM's calls need, in the fields that only the op has."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from hstu_ops._functional import as_fields
from ut.support.delta import PER_QUERY, delta_inputs, expect_delta, paged
from ut.support.harness import as_keywords, differentiate, poisoned_allocations
from ut.support.tolerance import Expected, assert_within_bounds


@dataclass(frozen=True)
class Gaps:
    """Rows of NaN around each sequence, and a window. None leaves the field out."""

    unused_queries: tuple[int, ...] | None = None
    unused_keys: tuple[int, ...] | None = None
    surplus: tuple[int, ...] | None = None  # queries before the first key, where every key has its query
    keys_before: int = -1
    keys_after: int = -1


def through_op(**keywords):
    """Takes the keywords of a public function, and any field of `Call`."""
    if "delta_q" in keywords:
        keywords["q"] = keywords.pop("delta_q")
    return torch.ops.hstu_ops.mha(**as_fields(keywords, keywords["q"]))


def run_op(backend, inputs):
    """The gradients too, if the inputs have a `dout`."""
    inputs = inputs | backend.keywords
    with poisoned_allocations():
        return differentiate(through_op, inputs) if "dout" in inputs else {"out": through_op(**as_keywords(inputs))}


def window_mask(inputs, length, keys_before, keys_after):
    """The `attn_mask` of these inputs, narrowed to the window."""
    mask = inputs.get("attn_mask", inputs["k"].new_ones(1, 1, length, length, dtype=torch.bool))
    mask = mask if keys_before < 0 else mask.triu(-min(keys_before, length))
    return mask if keys_after < 0 else mask.tril(min(keys_after, length))


def _places(counts, before, after, first):
    """The offsets of sequences with other rows before and after their own, and where their own lie."""
    offsets = list(accumulate(map(sum, zip(before, counts, after, strict=True)), initial=first))
    starts = [offset + skipped for offset, skipped in zip(offsets, before, strict=False)]
    return offsets, [row for start, count in zip(starts, counts, strict=True) for row in range(start, start + count)]


def _spread(values, places, rows, fill):
    spread = values.new_full((rows, *values.shape[1:]), fill)
    spread[places] = values
    return spread


def with_gaps(case, counts, gaps):
    """The inputs, and where the rows of the plain delta call's q, and of its sequences' k, lie in them."""
    inputs, none = delta_inputs(case, counts), (0,) * len(counts)
    indices, own_keys = inputs["seq_offsets"].new_tensor, slice(case.padding[0], case.padding[0] + sum(case.lengths))
    surplus = [
        extra * (n == length) for extra, n, length in zip(gaps.surplus or none, counts, case.lengths, strict=True)
    ]
    query_offsets, queries = _places(counts, surplus, gaps.unused_queries or none, case.padding[1])
    key_offsets, keys = _places(case.lengths, none, gaps.unused_keys or none, case.padding[0])
    for name in ("delta_q", *PER_QUERY):
        if name in inputs and inputs[name].ndim:
            fill = torch.nan if inputs[name].is_floating_point() else 7
            inputs[name] = _spread(inputs[name], queries, query_offsets[-1] + 1, fill)
    for name in ("k", "v"):
        inputs[name] = _spread(inputs[name][own_keys], keys, key_offsets[-1] + 1, torch.nan)
    inputs |= {"delta_offsets": indices(query_offsets), "seq_offsets": indices(key_offsets)}
    if gaps.unused_queries is not None:
        inputs["used_queries"] = indices(counts) + indices(surplus)
    if gaps.unused_keys is not None:
        inputs["used_keys"] = indices(case.lengths)
    inputs |= {"trims_to_fit": gaps.surplus is not None, "keys_before": gaps.keys_before, "keys_after": gaps.keys_after}
    return inputs, queries, keys


def gaps_are_padding(backend, case, counts, gaps):
    """The output and the gradients are those of the delta call without the gaps, and zero in them."""
    inputs, queries, keys = with_gaps(case, counts, gaps)
    if gaps.surplus is not None:
        contexts = case.context if isinstance(case.context, tuple) else (case.context,) * len(counts)
        histories = torch.tensor(case.lengths) - torch.tensor(case.targets or 0)
        case = replace(case, context=tuple(map(min, contexts, histories.tolist())))
    mask = window_mask(inputs, max(case.lengths), gaps.keys_before, gaps.keys_after)
    expected = expect_delta(case, counts, attn_mask=mask)
    per_query = ["out", "dq", *["dattn_scale"] * (case.variant.scale == "rows")]
    for name, places, like in [*((name, queries, "dout") for name in per_query), ("dk", keys, "k"), ("dv", keys, "k")]:
        first = case.padding[0] if like == "k" else 0
        *values, dtype = expected[name].rows(slice(first, first + len(places)))
        expected[name] = Expected(*(_spread(each, places, len(inputs[like]), 0) for each in values), dtype)
    assert_within_bounds(run_op(backend, inputs), expected, (case, counts, gaps))


def paged_fields(case, counts, page_size, has_target_rows, has_last_lens):
    """With last_page_lens, sequences without queries get nonsense for their length, targets and pages."""
    inputs = delta_inputs(case, counts)
    indices, offsets = inputs["seq_offsets"].new_tensor, inputs["seq_offsets"].tolist()
    apart = case.targets if has_target_rows else (0,) * len(counts)
    lengths = indices(case.lengths)
    history = [
        row for start, stop, n in zip(offsets, offsets[1:], apart, strict=False) for row in range(start, stop - n)
    ]
    cached = {name: inputs[name][history] for name in "kv"} | {"seq_offsets": _offsets(lengths - indices(apart))}
    fields = paged(inputs | cached, page_size)
    if has_target_rows:
        sources = [row for stop, n in zip(offsets[1:], apart, strict=True) for row in range(stop - n, stop)]
        places = [row for stop, n in zip(accumulate(counts), apart, strict=True) for row in range(stop - n, stop)]
        fields |= {f"target_{name}": _spread(inputs[name][sources], places, sum(counts), torch.nan) for name in "kv"}
    if has_last_lens:
        table, is_idle = fields["page_table"], indices(counts) == 0
        lengths = lengths + is_idle * 10**6
        fields["last_page_lens"] = table.last_page_lens.masked_fill(is_idle, -3)
        table.page_ids[: table.page_offsets[-1]][is_idle.repeat_interleave(table.page_offsets.diff())] = 2**31 - 1
        if case.targets is not None:
            fields["num_targets"] = fields["num_targets"].masked_fill(is_idle, -5)
    return fields | {"seq_offsets": _offsets(lengths).to(case.variant.index_dtype)}


def _offsets(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
