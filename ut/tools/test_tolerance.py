"""The checker accepts what a correct kernel computes, and rejects the usual faults."""

import random
from dataclasses import replace

import pytest
import torch

from hstu_ops._reference import reference_hstu_mha
from ut.support.harness import differentiate, poisoned_allocations
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_accurate, assert_within_bounds, expect
from ut.support.variants import ROW_SCALED, WINDOW, Variant

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
RESULTS = ["out", "dq", "dk", "dv"]


def rounded(expected):
    return {name: each.exact.to(each.dtype) for name, each in expected.items()}


def imitate_causal_kernel(inputs):
    """One sequence, with a kernel's roundings and, in 16 bits, a tanh that errs as far as its documentation allows."""
    dtype = inputs["q"].dtype
    q, k, v, dout = (inputs[name].cpu().float().transpose(0, 1) for name in ("q", "k", "v", "dout"))
    alpha, scale = inputs["alpha"], 1 / inputs["max_seq_len"]
    score = alpha * (q @ k.mT)
    approximate = inputs["q"].is_cuda and dtype.itemsize == 2
    sigmoid = (1 + (score / 2).tanh() * (1 - 2**-11)) / 2 if approximate else score.sigmoid()
    weights = (score * sigmoid).tril().to(dtype).float()
    dscores = (dout @ v.mT * sigmoid * (1 + score * (1 - sigmoid))).tril().to(dtype).float()
    sums = {"out": weights @ v, "dq": alpha * (dscores @ k), "dk": alpha * (dscores.mT @ q), "dv": weights.mT @ dout}
    return {name: (scale * total).to(dtype).transpose(0, 1) for name, total in sums.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accepts_a_kernels_roundings_where_sums_are_short_and_cancel(dtype):
    rng = random.Random(0)
    for seed in range(100):
        variant = Variant(dtype, rng.choice((1, 2, 256)), rng.choice((1, 2, 256)))
        case = Case(variant, (rng.choice((1, 2, 3, 40)),), score_spread=rng.choice((0.2, 1, 8)), seed=seed)
        inputs = make_inputs(case)
        assert_within_bounds(imitate_causal_kernel(inputs), expect(inputs), case)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*RESULTS, "dattn_scale"])
@pytest.mark.parametrize("fault", [0.0, 0.9, torch.nan])
def test_rejects_zeros_a_wrong_factor_and_nan_however_small_the_results(dtype, name, fault):
    max_seq_len = 4096 if dtype == torch.float16 else 10**12
    expected = expect(make_inputs(Case(replace(ROW_SCALED, dtype=dtype), (40,), max_seq_len=max_seq_len)))
    results = rounded(expected)
    assert_within_bounds(results, expected)
    with pytest.raises(AssertionError, match=f"{name}: "):
        assert_within_bounds(results | {name: results[name] * fault}, expected)


@pytest.mark.parametrize("change", [{"window": 201}, {"context": 9}, {"targets": (21,)}, {"full_rows": 31}], ids=str)
def test_rejects_a_mask_that_is_off_by_one_in_each_result(change):
    case = Case(WINDOW, (300,), targets=(20,), context=10, window=200, full_rows=30, kv_heads=1)
    expected = expect(make_inputs(case))
    wrong = rounded(expect(make_inputs(replace(case, **change))))
    for name in RESULTS:
        with pytest.raises(AssertionError, match=f"{name}: "):
            assert_within_bounds(rounded(expected) | {name: wrong[name]}, expected)


def test_rejects_anything_but_zero_in_padding():
    expected = expect(make_inputs(Case(WINDOW, (5,), padding=(0, 1))))
    results = rounded(expected)
    results["dk"][-1, 0, 0] = 1e-30
    with pytest.raises(AssertionError, match="dk: 1 of"):
        assert_within_bounds(results, expected)


def test_accuracy_takes_a_kernels_roundings_but_not_the_many_of_plain_bf16():
    inputs = make_inputs(Case(WINDOW, (100,), max_seq_len=100))
    assert_accurate(imitate_causal_kernel(inputs), inputs)
    with pytest.raises(AssertionError):
        assert_accurate(differentiate(reference_hstu_mha, inputs), inputs)


def test_fresh_allocations_are_poisoned():
    with poisoned_allocations():
        floats = [torch.empty(3), torch.empty_like(torch.ones(3)), torch.ones(1).new_empty(3)]
        integers = torch.empty(3, dtype=torch.int32)
    assert all(each.isnan().all() for each in floats)
    assert (integers > 2**30).all()
