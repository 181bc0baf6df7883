"""A sequence's results never depend on another's values, not even through NaN or Inf."""

import pytest
import torch

from ut.support.backends import on_variants
from ut.support.harness import run
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_within_bounds, expect
from ut.support.variants import CAUSAL, ROW_SCALED


def assert_unaffected(backend, case, poisoned_names, poisoned_rows, poison):
    inputs = make_inputs(case)
    expected, clean_out = expect(inputs), run(backend, inputs)["out"]
    for name in poisoned_names:
        inputs[name][poisoned_rows] = poison
    results = run(backend, inputs)

    others = [row for row in range(len(clean_out)) if not poisoned_rows.start <= row < poisoned_rows.stop]
    assert not results["out"][poisoned_rows].isfinite().any()
    assert torch.equal(results["out"][others], clean_out[others])
    assert_within_bounds(
        {name: result[others] for name, result in results.items()},
        {name: each.rows(others) for name, each in expected.items()},
    )


@on_variants([CAUSAL])
def test_nan_in_the_next_sequences_keys_and_values(backend, variant):
    assert_unaffected(backend, Case(variant, (5, 100)), ("k", "v"), slice(5, 105), torch.nan)


@pytest.mark.tma
@on_variants([CAUSAL, ROW_SCALED])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
def test_poison_in_every_input_of_a_middle_sequence(backend, variant, poison):
    case = Case(variant, (69, 7, 30), targets=(4, 2, 0), causal=variant.masks == "causal")
    names = ("q", "k", "v", "dout", "attn_scale") if variant.scale else ("q", "k", "v", "dout")
    assert_unaffected(backend, case, names, slice(69, 76), poison)
