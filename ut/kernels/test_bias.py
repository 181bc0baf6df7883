"""Relative and dense biases and the dense mask, with their gradients, under every other mask."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ut.support.backends import (
    DEVICE,
    KERNELS,
    ON_GPU,
    PORTABLE,
    PYTORCH,
    needs_gpu,
    on_backends,
    on_variants,
)
from ut.support.harness import capture, run
from ut.support.inputs import INSTANTS, Case, make_inputs
from ut.support.strategies import any_variant, cases
from ut.support.tolerance import assert_accurate, assert_nearly_equal, assert_within_bounds, check, expect
from ut.support.variants import (
    BUCKET_WIDTH,
    DENSE_BIAS,
    EVERY_TERM,
    RELATIVE,
    WITH_EVERY_TERM,
)


@pytest.mark.compiles
@on_variants([*WITH_EVERY_TERM, RELATIVE, DENSE_BIAS])
@given(data=st.data())
def test_shared_variants(backend, variant, data):
    check(backend, data.draw(cases(variant)))


@on_backends([PYTORCH] if ON_GPU else [PYTORCH, *PORTABLE])  # on a GPU each example would compile new kernels
@given(data=st.data())
def test_any_terms_with_any_options(backend, data):
    variants = any_variant([torch.float32, torch.float16, torch.bfloat16], with_score_terms=True).map(backend.adapt)
    check(backend, data.draw(variants.flatmap(lambda variant: cases(variant, longest=70))))


@on_variants([RELATIVE])
def test_accuracy_with_a_relative_bias(backend, variant):
    inputs = make_inputs(Case(variant, (300, 129) if ON_GPU else (130, 40), targets=(9, 0)))
    assert_accurate(run(backend, inputs), inputs)


def test_drawn_times_stay_clear_of_bucket_edges():
    buckets = (INSTANTS[:, None] - INSTANTS).abs().unique()[1:].double().log() / BUCKET_WIDTH
    assert (buckets - buckets.round()).abs().min() * BUCKET_WIDTH > 5e-5


@on_variants([RELATIVE])
@pytest.mark.parametrize("epoch", [1_700_000_000, 1_700_000_000_000], ids=["seconds", "milliseconds"])
def test_gaps_on_both_sides_of_every_bucket_edge(backend, variant, epoch):
    # The nearest whole gaps that a logarithm in fp32 can tell from the edge, up to 2^39.
    edges = [math.exp(BUCKET_WIDTH * bucket) for bucket in range(1, 91)]
    gaps = [gap for edge in edges for gap in (math.floor(edge * (1 - 5e-5)), math.ceil(edge * (1 + 5e-5)))]
    gaps = torch.tensor([0, *gaps], device=DEVICE)
    gaps[::3] *= -1
    inputs = make_inputs(Case(variant, (len(gaps),), kv_heads=1))
    inputs["time"] = torch.tensor([[1.0, -1.0] * 64 + [1.0]], device=DEVICE)
    inputs |= {"key_times": torch.full_like(gaps, epoch), "query_times": epoch + gaps}
    assert_within_bounds(run(backend, inputs), expect(inputs))


@on_variants([DENSE_BIAS])
@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(DENSE_BIAS.dtype).min])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
def test_lowest_bias_hides_a_pair(backend, variant, lowest):
    inputs = make_inputs(Case(variant, (70, 9)))
    hidden = inputs["attn_bias"] < 0
    hidden[..., 5, :] = True
    inputs["attn_bias"].masked_fill_(hidden, lowest)
    results = run(backend, inputs)
    assert_within_bounds(results, expect(inputs))
    assert not results["out"][5].any()
    assert not results["dattn_bias"][hidden].any()


@on_variants([EVERY_TERM])
def test_fp32_minimum_hides_a_pair(backend, variant):
    inputs = make_inputs(Case(variant, (40, 9), (6, 0), group_size=2))
    inputs["attn_bias"].masked_fill_(inputs["attn_bias"] < 0, torch.finfo(torch.float32).min)
    assert_within_bounds(run(backend, inputs), expect(inputs))


@on_variants([DENSE_BIAS])
def test_bias_outside_a_sequences_corner_affects_nothing(backend, variant):
    inputs = make_inputs(Case(variant, (20, 9)))
    inputs["attn_bias"] = inputs["attn_bias"].expand(2, -1, -1, -1).clone()
    for bias, length in zip(inputs["attn_bias"], (20, 9), strict=True):
        bias[:, length:] = bias[:, :, length:] = torch.nan
    assert_within_bounds(run(backend, inputs), expect(inputs))


def with_small_bias(variant, shape, strides):
    """Sequences shorter than a tile, and a bias that ends where its allocation does."""
    inputs = make_inputs(Case(variant, (shape[-1], 1, 7, 0, 15, 3, 9, shape[-1]), kv_heads=8))
    values = torch.randn(math.prod(shape), generator=torch.Generator().manual_seed(0)).to(DEVICE, variant.dtype)
    return inputs | {"attn_bias": values.as_strided(shape, strides)}


SMALL_BIASES = pytest.mark.parametrize(
    ("shape", "strides"),
    [((1, 8, 32, 32), (8, 1, 256, 8)), ((8, 8, 16, 16), (2048, 256, 16, 1))],
    ids=["heads_last", "packed"],
)


@pytest.mark.slow
@pytest.mark.sanitizer
@on_variants([DENSE_BIAS])
@SMALL_BIASES
def test_bias_smaller_than_a_tile(backend, variant, shape, strides):
    inputs = with_small_bias(variant, shape, strides)
    assert_within_bounds(run(backend, inputs), expect(inputs))


@needs_gpu
@on_variants([DENSE_BIAS], KERNELS)
@SMALL_BIASES
def test_small_bias_in_a_cuda_graph(backend, variant, shape, strides):
    inputs = with_small_bias(variant, shape, strides)
    graph, results = capture(lambda: run(backend, inputs))
    for _ in range(2):  # the second replay must not add to the first one's gradient
        inputs["attn_bias"].neg_()
        graph.replay()
        for name, eager in run(backend, inputs).items():
            assert_nearly_equal(results[name], eager)
