"""One bad entry in an index tensor: named when validated, and otherwise NaN everywhere."""

import torch

from ut.support.delta import delta_inputs, paged
from ut.support.fbgemm_fields import Gaps, paged_fields, through_op, with_gaps
from ut.support.inputs import make_inputs
from ut.support.malformed import assert_malformed

PAGE_FIELDS = ("page_ids", "page_offsets")
USED_FIELDS = {"used_queries": "delta_offsets", "used_keys": "seq_offsets"}  # and what gives their upper limits


def malformed_indices_give_nan(backend, case, name, entry, excess, page_size):
    """Moves an entry of `name` past the top of its range by `excess`, or past the bottom if that is negative."""
    counts = [min(length, 3) for length in case.lengths]
    if name in USED_FIELDS:
        inputs, _, _ = with_gaps(case, counts, Gaps((2,) * len(counts), (1,) * len(counts)))
    elif name == "last_page_lens":
        inputs = paged_fields(case, counts, page_size, has_target_rows=False, has_last_lens=True)
    elif name in PAGE_FIELDS:
        inputs = paged(delta_inputs(case, counts), page_size)
    else:
        inputs = delta_inputs(case, counts) if name == "delta_offsets" else make_inputs(case)
    _corrupt(inputs, case, name, entry, excess)
    assert_malformed(backend, inputs, attention=through_op if name in (*USED_FIELDS, "last_page_lens") else None)


def _corrupt(inputs, case, name, entry, excess):
    tensor = getattr(inputs["page_table"], name) if name in PAGE_FIELDS else inputs[name]
    values = tensor.tolist()
    # Unused page ids are negative, as are the last page's rows of a sequence without queries. Both are ignored.
    heeded = [index for index, value in enumerate(values) if value >= 0]
    entry = heeded[entry % len(heeded)]
    lowest = values[entry - 1] if name.endswith("offsets") and entry else 0
    if name == "num_targets":
        highest = case.lengths[entry]
    elif name == "page_ids":
        highest = len(inputs["k"]) - 1
    elif name == "page_offsets":
        highest = len(inputs["page_table"].page_ids)
    elif name == "last_page_lens":  # only one value fits, but that of a full page may be exceeded
        lowest = highest = values[entry]
        excess = -abs(excess) if highest == inputs["k"].shape[1] else excess
    elif name in USED_FIELDS:
        highest = int(inputs[USED_FIELDS[name]].diff()[entry])
    else:
        highest = len(inputs[{"delta_offsets": "delta_q", "q_offsets": "q"}.get(name, "k")])
    limits = torch.iinfo(tensor.dtype)
    tensor[entry] = min(highest + excess, limits.max) if excess > 0 else max(lowest + excess, limits.min)
