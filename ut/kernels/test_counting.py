"""The counting probe: with every score 1 and `v = dout = 1`, each result counts the pairs that the kernel visited."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hstu_ops._reference import reference_mask
from ut.support.backends import on_variants
from ut.support.harness import run
from ut.support.inputs import Case, make_inputs
from ut.support.strategies import LONGEST, cases
from ut.support.variants import HALF_CAUSAL, HALF_GROUPS, HALF_WINDOW

SILU_OF_1 = 0.731059
SILU_SLOPE_AT_1 = 0.927671
LONGEST_COUNTABLE = 300  # fp16's roundings leave a count up to here within a half of the truth


def assert_counts(backend, case, keys_per_row, rows_per_key):
    inputs = make_inputs(replace(case, padding=(0, 0), max_seq_len=256)) | {"alpha": 1.0}
    for name in ("q", "k"):
        inputs[name].zero_()[..., 0] = 1
    for name in ("v", "dout"):
        inputs[name].fill_(1)
    results = run(backend, inputs)

    dscore = SILU_SLOPE_AT_1 * case.variant.v_dim
    for name, values, expected in (
        ("out", results["out"].double() / SILU_OF_1, keys_per_row),
        ("dv", results["dv"].double() / SILU_OF_1, rows_per_key),
        ("dq", results["dq"][..., :1].double() / dscore, keys_per_row),
        ("dk", results["dk"][..., :1].double() / dscore, rows_per_key),
    ):
        counts = (values * 256).round().flatten(1).cpu()
        assert counts.amin(1).tolist() == expected, f"{name} in {case}"
        assert counts.amax(1).tolist() == expected, f"{name} in {case}"


@pytest.mark.parametrize(
    ("case", "keys_per_row", "rows_per_key"),
    [
        (Case(HALF_WINDOW, (8,), (2,), context=2), [6, 6, 3, 4, 5, 6, 7, 7], [8, 8, 8, 7, 6, 5, 1, 1]),
        (Case(HALF_WINDOW, (10,), (2,), context=2, window=2), [8, 8, 3, 4] + [3] * 6, [4, 4, 5, 5, 5, 5, 6, 5, 1, 1]),
        (Case(HALF_WINDOW, (6,), (2,), causal=False), [6, 6, 6, 6, 5, 5], [6, 6, 6, 6, 5, 5]),
        (Case(HALF_CAUSAL, (3, 200), (3, 200)), [1] * 203, [1] * 203),
        (Case(HALF_WINDOW, (5, 70), (3, 40), context=31), [1] * 75, [1] * 75),
    ],
    ids=["context_targets", "context_targets_window", "targets_not_causal", "only_targets", "shorter_than_its_parts"],
)
def test_known_counts(backend, case, keys_per_row, rows_per_key):
    assert_counts(backend, case, keys_per_row, rows_per_key)


@on_variants([HALF_CAUSAL, HALF_WINDOW, HALF_GROUPS])
@given(data=st.data())
def test_counts_follow_the_reference_mask(backend, variant, data):
    case = data.draw(cases(variant, longest=min(LONGEST, LONGEST_COUNTABLE)))
    masks = [
        reference_mask(
            length,
            causal=case.causal,
            num_targets=case.targets[sequence] if case.targets else 0,
            max_attn_len=case.window,
            contextual_seq_len=case.context[sequence] if isinstance(case.context, tuple) else case.context,
            min_full_attn_seq_len=case.full_rows,
            global_prefix_len=case.prefix,
            target_group_size=case.group_size,
        )
        for sequence, length in enumerate(case.lengths)
    ]
    keys_per_row, rows_per_key = (torch.cat([mask.sum(axis) for mask in masks]).tolist() for axis in (1, 0))
    assert_counts(backend, case, keys_per_row, rows_per_key)
