"""`delta_hstu_mha` equals the last rows of each sequence of `hstu_mha`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hstu_ops import delta_hstu_mha
from ut.support.backends import DEVICE, KERNELS, ON_GPU, needs_gpu, on_variants
from ut.support.delta import assert_is_last_rows, delta_inputs, last_rows, run_delta
from ut.support.harness import as_keywords, capture, poisoned_allocations, run_forward
from ut.support.inputs import Case, make_inputs
from ut.support.strategies import cases, draw_size
from ut.support.tolerance import assert_nearly_equal
from ut.support.variants import CAUSAL, HALF_GROUPS, ROW_SCALED, WIDEST, WINDOW, WITH_EVERY_TERM


def check_drawn_case(backend, variant, data):
    case = data.draw(cases(variant))
    rng = data.draw(st.randoms(use_true_random=False))
    counts = [draw_size(rng, length) for length in case.lengths]
    assert_is_last_rows(run_delta(backend, delta_inputs(case, counts)), case, counts)


@on_variants([CAUSAL, ROW_SCALED, HALF_GROUPS, WIDEST])
@given(data=st.data())
def test_any_number_of_rows_for_each_sequence(backend, variant, data):
    check_drawn_case(backend, variant, data)


@on_variants(WITH_EVERY_TERM)
@given(data=st.data())
def test_with_every_bias_and_a_dense_mask(backend, variant, data):
    check_drawn_case(backend, variant, data)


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
    assert_is_last_rows(run_delta(backend, delta_inputs(case, (16, 1))), case, (16, 1))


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
    inputs["delta_q"] = torch.nn.functional.pad(inputs["delta_q"], (0, 0, 0, 0, 3, 2), value=torch.nan)
    out = run_delta(backend, inputs, delta_offsets=inputs["delta_offsets"] + 3)
    assert_is_last_rows(out[3:-2], case, (7, 2))
    assert not out[:3].any()
    assert not out[-2:].any()


@needs_gpu
@pytest.mark.sanitizer
@on_variants([CAUSAL])
@pytest.mark.parametrize("offsets", [[0, 2, 9], [0, 7, 3], [0, 9, 10]], ids=["too_many", "decreasing", "past_the_end"])
def test_malformed_delta_offsets_give_nan(backend, variant, offsets, monkeypatch):
    monkeypatch.delenv("HSTU_OPS_VALIDATE", raising=False)
    inputs = delta_inputs(Case(variant, (40, 3)), (7, 2))
    inputs["delta_offsets"] = torch.tensor(offsets, dtype=variant.index_dtype, device=DEVICE)
    with poisoned_allocations(fill=1.0):
        assert delta_hstu_mha(**as_keywords(inputs | backend.keywords)).isnan().all()


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_replay_with_other_lengths(backend, variant):
    captured = delta_inputs(Case(variant, (150, 150), targets=(8, 8)), (8, 8))
    graph, out = capture(lambda: run_delta(backend, captured))
    case = Case(variant, (3, 260), targets=(1, 5), padding=(0, 37), seed=1)
    inputs = delta_inputs(case, (2, 14))
    for name in ("delta_q", "k", "v", "seq_offsets", "delta_offsets", "num_targets"):
        captured[name].copy_(inputs[name])
    graph.replay()
    assert_is_last_rows(out, case, (2, 14))
