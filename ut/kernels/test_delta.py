"""`delta_hstu_mha` equals the last rows of each sequence of `hstu_mha`, and has their gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ut.support.backends import KERNELS, ON_GPU, POINTERS, PYTORCH, needs_gpu, on_variants
from ut.support.delta import assert_is_last_rows, check_delta, delta_inputs, expect_delta, last_rows, run_delta
from ut.support.harness import assert_repeatable, capture, run, run_forward, without_sync
from ut.support.inputs import Case, make_inputs
from ut.support.malformed import assert_malformed
from ut.support.strategies import cases, draw_size
from ut.support.tolerance import assert_nearly_equal, assert_within_bounds
from ut.support.variants import CAUSAL, DELTA_FORWARD_ONLY, DELTA_WITH_BACKWARD, DENSE_BIAS, WINDOW


def draw_case_and_counts(variant, data):
    case = data.draw(cases(variant))
    rng = data.draw(st.randoms(use_true_random=False))
    return case, [draw_size(rng, length) for length in case.lengths]


@pytest.mark.compiles
@on_variants(DELTA_FORWARD_ONLY)
@given(data=st.data())
def test_any_number_of_rows_for_each_sequence(backend, variant, data):
    case, counts = draw_case_and_counts(variant, data)
    assert_is_last_rows(run_delta(backend, delta_inputs(case, counts)), case, counts)


@pytest.mark.slow
@pytest.mark.compiles
@on_variants(DELTA_WITH_BACKWARD)
@given(data=st.data())
def test_gradients_with_every_mask_and_term(backend, variant, data):
    check_delta(backend, *draw_case_and_counts(variant, data))


@pytest.mark.sanitizer
@on_variants([CAUSAL])
def test_gradients_with_the_same_number_of_rows_for_all(backend, variant):
    check_delta(backend, Case(variant, (133, 20, 64), (12, 0, 30), padding=(3, 2)), (20,) * 3, delta_offsets=None)


@pytest.mark.slow
@pytest.mark.compiles
@on_variants([DENSE_BIAS], [PYTORCH, POINTERS])
@pytest.mark.parametrize("heads", [1, 2])
def test_deterministic_gradient_of_a_shared_dense_bias(backend, variant, heads):
    case, counts = Case(variant, (133, 20, 70), (12, 0, 30), kv_heads=2), (70, 20, 1)
    inputs = delta_inputs(case, counts)
    bias = inputs["attn_bias"] = inputs["attn_bias"].expand(-1, 2, -1, -1)[:1, :heads].float()  # fp32 shows every bit
    results = run(backend, inputs, deterministic=True)
    assert_within_bounds(results, expect_delta(case, counts, attn_bias=bias))
    assert_repeatable(lambda: run(backend, inputs, deterministic=True), results)


@pytest.mark.sanitizer
@on_variants([WINDOW])
@pytest.mark.parametrize("count", [1, 20])
def test_the_same_number_of_rows_for_all(backend, variant, count):
    case = Case(variant, (133, 20, 64), targets=(12, 0, 30), context=3, window=70)
    out = run_delta(backend, delta_inputs(case, [count] * 3), delta_offsets=None)
    assert_is_last_rows(out, case, [count] * 3)
    assert_nearly_equal(out, run_forward(backend, make_inputs(case))[last_rows(case, [count] * 3)])


@on_variants([CAUSAL])
def test_few_rows_after_a_long_history(backend, variant):
    case = Case(variant, (4100 if ON_GPU else 520, 3), targets=(9, 1), kv_heads=1, max_seq_len=4096)
    inputs = delta_inputs(case, (16, 1))
    results = run(backend, inputs)
    assert_within_bounds(results, expect_delta(case, (16, 1)))
    assert_repeatable(lambda: run(backend, inputs), results)


@on_variants([CAUSAL])
def test_nan_stays_in_its_sequence(backend, variant):
    case = Case(variant, (5, 100, 9))
    inputs = delta_inputs(case, (2, 3, 4))
    inputs["delta_q"][2:5] = inputs["k"][5:105] = inputs["v"][5:105] = torch.nan
    assert_is_last_rows(run_delta(backend, inputs)[[0, 1, 5, 6, 7, 8]], case, (2, 0, 4))


@on_variants([CAUSAL])
def test_query_rows_outside_delta_offsets_are_padding(backend, variant):
    case = Case(variant, (40, 9))
    inputs = delta_inputs(case, (7, 2))
    for name in ("delta_q", "dout"):
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, 0, 0, 0, 3, 2), value=torch.nan)
    results = run(backend, inputs, delta_offsets=inputs["delta_offsets"] + 3)
    for name in ("out", "dq"):
        assert not results[name][:3].any() and not results[name][-2:].any()
        results[name] = results[name][3:-2]
    assert_within_bounds(results, expect_delta(case, (7, 2)))


@pytest.mark.sanitizer
@on_variants([CAUSAL])
@pytest.mark.parametrize("offsets", [[0, 2, 9], [0, 7, 3], [0, 9, 10]], ids=["too_many", "decreasing", "past_the_end"])
def test_malformed_delta_offsets_give_nan(backend, variant, offsets):
    inputs = delta_inputs(Case(variant, (40, 3)), (7, 2))
    assert_malformed(backend, inputs | {"delta_offsets": inputs["delta_offsets"].new_tensor(offsets)}, "delta_offsets")


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_replay_with_other_lengths(backend, variant):
    captured = delta_inputs(Case(variant, (150, 150), targets=(8, 8)), (8, 8))
    graph, results = capture(lambda: run(backend, captured))
    with without_sync():
        run(backend, captured)
    case = Case(variant, (3, 260), targets=(1, 5), padding=(0, 37), seed=1)
    inputs = delta_inputs(case, (2, 14))
    for name in ("delta_q", "k", "v", "dout", "seq_offsets", "delta_offsets", "num_targets"):
        captured[name].copy_(inputs[name])
    graph.replay()
    assert_within_bounds(results, expect_delta(case, (2, 14)))
