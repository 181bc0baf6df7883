"""What must hold for every well-formed call of the attention."""

from dataclasses import replace
from itertools import pairwise

import torch

from ut.support.delta import assert_is_last_rows, check_delta, delta_inputs, paged, run_delta
from ut.support.error_bounds import smallest_subnormal, unit_roundoff
from ut.support.fbgemm_fields import paged_fields, run_op
from ut.support.harness import run, run_forward, schedule_of
from ut.support.inputs import make_inputs
from ut.support.tolerance import Expected, assert_within_bounds, expect, expect_out

_OF_KEYS = ("k", "v", "dk", "dv", "key_times")


def equals_fp64(backend, case, deterministic):
    inputs = make_inputs(case)
    results = run(backend, inputs, deterministic=deterministic)
    assert_within_bounds(results, expect(inputs))
    if deterministic:
        again = run(backend, inputs, deterministic=True)
        changed = [name for name in results if not torch.equal(results[name], again[name])]
        assert not changed, f"{changed} changed from one deterministic run to the next"


def sequences_are_isolated(backend, case, sequence, poison):
    inputs = make_inputs(case)
    expected, clean_out = expect(inputs), run_forward(backend, inputs)
    for name in _row_inputs(case):
        poisoned = _rows_by_sequence(case, name)[sequence]
        inputs[name][poisoned.start : poisoned.stop] = float(poison)
    results, others = run(backend, inputs), {}

    for name in _row_results(case):
        poisoned = _rows_by_sequence(case, name)[sequence]
        others[name] = [*range(poisoned.start), *range(poisoned.stop, len(results[name]))]
    _assert_unchanged(results["out"], clean_out, others["out"])
    assert_within_bounds(
        {name: results[name].cpu()[rows] for name, rows in others.items()},
        {name: expected[name].rows(rows) for name, rows in others.items()},
    )


def targets_are_independent(backend, case, sequence, target):
    """A target's values reach only the rest of its group and, unless the mask is causal, the history."""
    inputs, rows = make_inputs(case), _rows_by_sequence(case, "q")[sequence]
    first_target = len(rows) - case.targets[sequence]
    before = run_forward(backend, inputs)
    for name in ("q", "k", "v"):
        inputs[name][rows[first_target + target]].mul_(-2).add_(1)

    group_end = (target // case.group_size + 1) * case.group_size
    reached = {*rows[first_target:][target:group_end], *([] if case.causal else rows[:first_target])}
    _assert_unchanged(run_forward(backend, inputs), before, [row for row in range(len(before)) if row not in reached])


def order_does_not_matter(backend, case, order):
    inputs, order, moves = make_inputs(case), list(order), {}
    expected = expect(inputs)
    for name in (*_row_inputs(case), *_row_results(case), "key_times", "query_times", "key_ranges"):
        sequences = _rows_by_sequence(case, name)
        moves[name] = rows = list(range(len(inputs["k" if name in _OF_KEYS else "q"])))
        rows[sequences[0].start : sequences[-1].stop] = [row for sequence in order for row in sequences[sequence]]
    for name in ("num_targets", "contextual_seq_len", "attn_bias", "attn_mask"):
        if torch.is_tensor(inputs.get(name)) and len(inputs[name]) > 1:
            moves[name] = moves[f"d{name}"] = order

    for name in moves.keys() & inputs.keys():
        inputs[name].copy_(inputs[name][moves[name]])  # in place, which keeps the strides
    for name in inputs.keys() & {"seq_offsets", "q_offsets", "k_offsets"}:
        inputs[name][1:] = inputs[name][0] + inputs[name].diff()[order].cumsum(0)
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


def delta_equals_full(backend, case, counts, with_gradients=True):
    """An int is the same count for every sequence, and then the call has no `delta_offsets`."""
    keywords = {"delta_offsets": None} if isinstance(counts, int) else {}
    counts = [counts] * len(case.lengths) if keywords else counts
    if with_gradients:
        check_delta(backend, case, counts, **keywords)
    else:
        assert_is_last_rows(run_delta(backend, delta_inputs(case, counts), **keywords), case, counts)


def paged_equals_full(backend, case, counts, page_size):
    assert_is_last_rows(run_delta(backend, paged(delta_inputs(case, counts), page_size)), case, counts)


def paged_fields_equal_full(backend, case, counts, page_size, has_target_rows, has_last_lens):
    inputs = paged_fields(case, counts, page_size, has_target_rows, has_last_lens)
    assert_is_last_rows(run_op(backend, inputs)["out"], case, counts)


def a_schedule_changes_nothing(backend, case):
    inputs = make_inputs(case)
    plain, scheduled = run(backend, inputs), run(backend, inputs, schedule=schedule_of(inputs))
    changed = [name for name in ("out", "dq", "dk", "dv") if not torch.equal(plain[name], scheduled[name])]
    assert not changed, f"{changed} changed"


def _rows_by_sequence(case, name):
    """In the input or result of that name."""
    return [range(*ends) for ends in pairwise(case.key_offsets if name in _OF_KEYS else case.query_offsets)]


def _row_inputs(case):
    return ("q", "k", "v", "dout", *(["attn_scale"] if case.variant.scale == "rows" else []))


def _row_results(case):
    return ["out" if name == "dout" else f"d{name}" for name in _row_inputs(case)]


def _assert_unchanged(out, before, rows):
    has_changed = (out != before).flatten(1).any(1).tolist()
    changed = [row for row in rows if has_changed[row]]
    assert not changed, f"out changed or is NaN in {len(changed)} rows, from {changed[0]} to {changed[-1]}"
