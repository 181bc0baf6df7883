"""The backward pass has no race: dq, dk and dv are bitwise repeatable, with or without `deterministic`."""

import pytest
import torch

from ut.support.backends import ON_GPU, on_variants
from ut.support.harness import run
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_within_bounds, expect
from ut.support.variants import WINDOW

LENGTHS, RUNS = ((2049, 1000), 50) if ON_GPU else ((130, 70), 2)


@pytest.mark.compiles
@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([WINDOW])
@pytest.mark.parametrize("deterministic", [True, False], ids=["deterministic", "fastest"])
def test_repeated_backward(backend, variant, deterministic):
    inputs = make_inputs(Case(variant, LENGTHS, targets=(20, 7), context=10))
    first, *later = (run(backend, inputs, deterministic=deterministic) for _ in range(RUNS))
    assert_within_bounds(first, expect(inputs))
    for results in later:
        assert [name for name in first if not torch.equal(results[name], first[name])] == []
