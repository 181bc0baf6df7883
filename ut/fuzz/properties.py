"""What must hold for every well-formed call of the attention."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from ut.support.delta import assert_is_last_rows, delta_inputs, paged, run_delta
from ut.support.error_bounds import smallest_subnormal, unit_roundoff
from ut.support.harness import run, run_forward
from ut.support.inputs import make_inputs
from ut.support.tolerance import Expected, assert_within_bounds, expect, expect_out


def equals_fp64(backend, case, deterministic):
    inputs = make_inputs(case)
    results = run(backend, inputs, deterministic=deterministic)
    assert_within_bounds(results, expect(inputs))
    if deterministic:
        again = run(backend, inputs, deterministic=True)
        changed = [name for name in results if not torch.equal(results[name], again[name])]
        assert not changed, f"{changed} changed from one deterministic run to the next"


def sequences_are_isolated(backend, case, sequence, poison):
    inputs, poisoned = make_inputs(case), _rows_by_sequence(case)[sequence]
    expected, clean_out = expect(inputs), run_forward(backend, inputs)
    for name in _row_inputs(case):
        inputs[name][poisoned.start : poisoned.stop] = float(poison)
    results = run(backend, inputs)

    others = [row for row in range(len(clean_out)) if row not in poisoned]
    _assert_unchanged(results["out"], clean_out, others)
    names = _row_results(case)
    assert_within_bounds(
        {name: results[name].cpu()[others] for name in names}, {name: expected[name].rows(others) for name in names}
    )


def targets_are_independent(backend, case, sequence, target):
    """A target's values reach only the rest of its group and, unless the mask is causal, the history."""
    inputs, rows = make_inputs(case), _rows_by_sequence(case)[sequence]
    first_target = len(rows) - case.targets[sequence]
    before = run_forward(backend, inputs)
    for name in ("q", "k", "v"):
        inputs[name][rows[first_target + target]].mul_(-2).add_(1)

    group_end = (target // case.group_size + 1) * case.group_size
    reached = {*rows[first_target:][target:group_end], *([] if case.causal else rows[:first_target])}
    _assert_unchanged(run_forward(backend, inputs), before, [row for row in range(len(before)) if row not in reached])


def order_does_not_matter(backend, case, order):
    inputs, order, sequences = make_inputs(case), list(order), _rows_by_sequence(case)
    expected, rows = expect(inputs), list(range(len(inputs["q"])))
    rows[sequences[0].start : sequences[-1].stop] = [row for sequence in order for row in sequences[sequence]]
    moves = dict.fromkeys((*_row_inputs(case), *_row_results(case), "key_times", "query_times"), rows)
    for name in ("num_targets", "contextual_seq_len", "attn_bias", "attn_mask"):
        if torch.is_tensor(inputs.get(name)) and len(inputs[name]) > 1:
            moves[name] = moves[f"d{name}"] = order

    for name in moves.keys() & inputs.keys():
        inputs[name].copy_(inputs[name][moves[name]])  # in place, which keeps the strides
    offsets = accumulate((case.lengths[sequence] for sequence in order), initial=case.padding[0])
    inputs["seq_offsets"] = inputs["seq_offsets"].new_tensor(list(offsets))
    expected |= {name: expected[name].rows(moves[name]) for name in moves.keys() & expected.keys()}
    assert_within_bounds(run(backend, inputs), expected)


def linear_in_v(backend, case, factor):
    """out(factor * a + b) is factor * out(a) + out(b), within the three calls' bounds."""
    inputs, dtype = make_inputs(case), case.variant.dtype
    # Sixteenths up to 4 and a factor up to 2 keep the combination exact even in bf16.
    other = make_inputs(replace(case, seed=case.seed + 1))
    a, b = ((each["v"].clamp(-4, 4) * 16).round() / 16 for each in (inputs, other))

    def attend(v):
        inputs["v"].copy_(v)
        return run_forward(backend, inputs).cpu(), expect_out(inputs)

    whole, expected = attend(factor * a + b)
    combined, bound = 0, expected.bound
    for weight, v in ((factor, a), (1, b)):
        out, part = attend(v)
        last_rounding = (unit_roundoff(dtype) * part.exact.abs()).clamp(min=smallest_subnormal(dtype) / 2)
        combined, bound = combined + weight * out.double(), bound + abs(weight) * (part.bound + last_rounding)
    assert_within_bounds({"out": whole}, {"out": Expected(combined, bound, dtype)})


def delta_equals_full(backend, case, counts):
    """An int is the same count for every sequence, and then the call has no `delta_offsets`."""
    keywords = {"delta_offsets": None} if isinstance(counts, int) else {}
    counts = [counts] * len(case.lengths) if keywords else counts
    assert_is_last_rows(run_delta(backend, delta_inputs(case, counts), **keywords), case, counts)


def paged_equals_full(backend, case, counts, page_size):
    assert_is_last_rows(run_delta(backend, paged(delta_inputs(case, counts), page_size)), case, counts)


def _rows_by_sequence(case):
    return [range(*ends) for ends in pairwise(accumulate(case.lengths, initial=case.padding[0]))]


def _row_inputs(case):
    return ("q", "k", "v", "dout", *(["attn_scale"] if case.variant.scale == "rows" else []))


def _row_results(case):
    return ["out" if name == "dout" else f"d{name}" for name in _row_inputs(case)]


def _assert_unchanged(out, before, rows):
    has_changed = (out != before).flatten(1).any(1).tolist()
    changed = [row for row in rows if has_changed[row]]
    assert not changed, f"out changed or is NaN in {len(changed)} rows, from {changed[0]} to {changed[-1]}"
