"""The backward pass has no race: it is right on every run, and bitwise repeatable where that is promised."""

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
    expected = expect(inputs)
    first, *later = (run(backend, inputs, deterministic=deterministic) for _ in range(RUNS))
    assert_within_bounds(first, expected)
    for results in later:
        same = all(torch.equal(results[name], first[name]) for name in first)
        if deterministic or backend.kernel == "triton":  # the portable kernels never add in a varying order
            assert same
        elif not same:
            assert_within_bounds(results, expected)
