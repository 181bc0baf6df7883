"""One bad entry in an index tensor: named when validated, and otherwise NaN everywhere."""

from unittest import mock

import torch

import hstu_ops
from ut.support.delta import delta_inputs, paged
from ut.support.harness import as_keywords, differentiate, poisoned_allocations
from ut.support.inputs import make_inputs

PAGE_FIELDS = ("page_ids", "page_offsets")


def malformed_indices_give_nan(backend, case, name, entry, excess, page_size):
    """Moves an entry of `name` past the top of its range by `excess`, or past the bottom if that is negative."""
    is_delta = name in ("delta_offsets", *PAGE_FIELDS)
    inputs = delta_inputs(case, [min(length, 3) for length in case.lengths]) if is_delta else make_inputs(case)
    inputs = (paged(inputs, page_size) if name in PAGE_FIELDS else inputs) | backend.keywords
    _corrupt(inputs, case, name, entry, excess)
    attention = hstu_ops.delta_hstu_mha if is_delta else hstu_ops.hstu_mha

    # On a CPU the check would keep the input from the kernels. Ones, since NaN would pass where nothing is written.
    with mock.patch.object(hstu_ops._index_values, "check_values"), poisoned_allocations(fill=1.0):
        results = {"out": attention(**as_keywords(inputs))} if is_delta else differentiate(attention, inputs)
    unmarked = [each for each in ("out", "dq", "dk", "dv") if each in results and not results[each].isnan().all()]
    assert not unmarked, f"{unmarked} are not all NaN"

    try:
        attention(**as_keywords(inputs), validate=True)
    except ValueError as error:
        assert "sequence" in str(error), f"validate names no sequence: {error}"
    else:
        raise AssertionError("validate accepts it")


def _corrupt(inputs, case, name, entry, excess):
    tensor = getattr(inputs["page_table"], name) if name in PAGE_FIELDS else inputs[name]
    values = tensor.tolist()
    entry %= sum(value >= 0 for value in values)  # the unused page ids come last, and are ignored
    lowest = values[entry - 1] if name.endswith("offsets") and entry else 0
    if name == "num_targets":
        highest = case.lengths[entry]
    elif name == "page_ids":
        highest = len(inputs["k"]) - 1
    elif name == "page_offsets":
        highest = len(inputs["page_table"].page_ids)
    else:
        highest = len(inputs["delta_q" if name == "delta_offsets" else "q"])
    limits = torch.iinfo(tensor.dtype)
    tensor[entry] = min(highest + excess, limits.max) if excess > 0 else max(lowest + excess, limits.min)
