"""Turns a case into a call on its last rows, with contiguous or paged keys."""

from itertools import accumulate, pairwise

import torch

from hstu_ops import PageTable
from ut.support.harness import run, run_forward
from ut.support.inputs import make_inputs
from ut.support.tolerance import assert_within_bounds, expect, expect_out

PER_QUERY = ("q", "attn_scale", "query_times", "key_ranges", "dout")


def last_rows(case, counts):
    ends = case.key_offsets[1:]
    return [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]


def delta_inputs(case, counts):
    inputs, rows = make_inputs(case), last_rows(case, counts)
    inputs |= {name: inputs[name][rows] for name in PER_QUERY if name in inputs and inputs[name].ndim}
    inputs["delta_q"] = inputs.pop("q")
    return inputs | {"delta_offsets": inputs["seq_offsets"].new_tensor(list(accumulate(counts, initial=0)))}


run_delta = run_forward


def expect_delta(case, counts, **changes):
    """What `run` must return: the results of the full call, in which the other rows see nothing."""
    inputs, rows = make_inputs(case) | changes, last_rows(case, counts)
    every_key = inputs["seq_offsets"].new_tensor([0, max(case.lengths)]).expand(len(inputs["q"]), 1, 2)
    for name, given in ("key_ranges", inputs.get("key_ranges", every_key)), ("dout", inputs["dout"]):
        inputs[name] = given.new_zeros(given.shape)
        inputs[name][rows] = given[rows]
    expected = expect(inputs)
    per_query = ["out", "dq", *["dattn_scale"] * (case.variant.scale == "rows")]
    return expected | {name: expected[name].rows(rows) for name in per_query}


def check_delta(backend, case, counts, **keywords):
    """Runs the last rows forward and backward, and compares every result with the reference."""
    results = run(backend, delta_inputs(case, counts), **keywords)
    assert_within_bounds(results, expect_delta(case, counts), f"the last {counts} rows of {case}")


def assert_is_last_rows(out, case, counts):
    expected = expect_out(make_inputs(case)).rows(last_rows(case, counts))
    assert_within_bounds({"out": out}, {"out": expected}, f"the last {counts} rows of {case}")


def paged(inputs, page_size, pages=None):
    """The same call on shuffled pages. Rows that no sequence uses hold NaN, and unused page ids are out of range."""
    offsets = inputs["seq_offsets"].tolist()
    lengths = inputs["seq_offsets"].diff().tolist()
    counts = [-(-length // page_size) for length in lengths]
    pages = pages or sum(counts) + 2
    page_ids = torch.randperm(pages, generator=torch.Generator().manual_seed(sum(lengths)))
    page_ids[sum(counts) :] = -1
    page_offsets = list(accumulate(counts, initial=0))
    k, v = inputs["k"], inputs["v"]
    if k.shape == v.shape:
        caches = k.new_full((pages, 2, page_size, *k.shape[1:]), torch.nan).unbind(1)
    else:
        caches = [each.new_full((pages, page_size, *each.shape[1:]), torch.nan) for each in (k, v)]
    for first_page, (start, stop) in zip(page_offsets, pairwise(offsets), strict=False):
        row = torch.arange(stop - start)
        for cache, rows in zip(caches, (k, v), strict=True):
            cache[page_ids[first_page + row // page_size], row % page_size] = rows[start:stop]
    last_page_lens = [(length - 1) % page_size + 1 if length else 0 for length in lengths]
    table = PageTable(*map(inputs["seq_offsets"].new_tensor, (page_ids.tolist(), page_offsets, last_page_lens)))
    result = inputs | {"k": caches[0], "v": caches[1], "page_table": table, "seq_offsets": table.seq_offsets(page_size)}
    result.pop("dout", None)  # there is no backward
    if "key_times" in inputs:
        result["key_times"] = inputs["key_times"][offsets[0] : offsets[-1]]
    return result
