"""Long sums keep their value, and fp16 is rounded only where that can neither overflow nor underflow."""

import math
from dataclasses import replace

import pytest
import torch

from hstu_ops import build_schedule, reference_hstu_mha
from hstu_ops._kernels import dispatch
from ut.support.backends import (
    BACKENDS,
    DEVICE,
    HOPPER,
    KERNELS,
    ON_GPU,
    POINTERS,
    PYTORCH,
    needs_gpu,
    needs_triton,
    on_variants,
)
from ut.support.harness import differentiate, run
from ut.support.inputs import Case, make_inputs
from ut.support.launches import watching
from ut.support.tolerance import assert_within_bounds, expect
from ut.support.variants import DENSE_BIAS, HALF_CAUSAL, HALF_WINDOW, MISALIGNED, RELATIVE, ROW_SCALED

DOUT, DIVISOR = 0.30078125, 256  # exact in both 16-bit dtypes; sums of a power of two would round too kindly
BUCKETS = 129 if ON_GPU else 6  # the interpreter's time follows them
QUICK = BACKENDS if ON_GPU else [PYTORCH, POINTERS]
either_order = pytest.mark.parametrize("deterministic", [False, True], ids=["fastest", "deterministic"])


def alike_pairs(variant, length, sequences, heads=1):
    """Every score is 0, where SiLU's slope is a half. Gives the inputs, and each visible pair's gradient."""
    zeros = torch.zeros(length * sequences, heads, variant.v_dim, dtype=variant.dtype, device=DEVICE)
    inputs = {"q": zeros, "k": zeros, "v": zeros + 1, "dout": zeros + DOUT, "max_seq_len": DIVISOR, "alpha": 0.125}
    inputs["seq_offsets"] = torch.arange(sequences + 1, device=DEVICE) * length
    return inputs, variant.v_dim * DOUT / 2 / DIVISOR


def check_tables(backend, variant, length, sequences, deterministic):
    inputs, each = alike_pairs(variant, length, sequences)
    inputs |= {"position": torch.zeros(1, 255, device=DEVICE), "time": torch.zeros(1, BUCKETS, device=DEVICE)}
    inputs["key_times"] = torch.arange(length * sequences, device=DEVICE)
    results = run(backend, inputs, deterministic=deterministic)
    distance = torch.arange(length)
    pairs = (length - distance).double() * sequences * each
    buckets = (distance.clamp(min=1).double().log() / 0.301).long().clamp(max=BUCKETS - 1)
    for name, entries in ("dposition", 127 - distance.clamp(max=127)), ("dtime", buckets):
        expected = torch.zeros(results[name].shape[1], dtype=torch.float64).index_add_(0, entries, pairs)
        torch.testing.assert_close(results[name][0].double().cpu(), expected, rtol=0.01, atol=0)


@needs_gpu
@pytest.mark.compiles
@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([RELATIVE], KERNELS)
@either_order
@pytest.mark.parametrize(("length", "sequences"), [(2**18, 1), (2**16, 40)])
def test_a_tables_gradient_over_billions_of_pairs(backend, variant, length, sequences, deterministic):
    check_tables(backend, variant, length, sequences, deterministic)


@either_order
def test_a_tables_gradient_past_the_reach_of_fp32_in_pytorch(deterministic):
    check_tables(PYTORCH, replace(RELATIVE, dtype=torch.float32, v_dim=1), 6500, 1, deterministic)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter lets a kernel's constants change")
@on_variants([RELATIVE], [POINTERS])
def test_a_tables_gradient_with_headroom(backend, variant, monkeypatch):
    """As if four blocks were already too many for an exact sum."""
    from hstu_ops._kernels.score import accumulators, gradients

    constant = type(gradients.MOST_EXACT_BLOCKS)
    monkeypatch.setattr(gradients, "MOST_EXACT_BLOCKS", constant(1))
    monkeypatch.setattr(accumulators, "_EXACT_EXPONENT", constant(127 - 2))
    with watching() as work:
        check_tables(backend, variant, 130, 1, deterministic=True)
    assert "hstu_count_blocks" in work.kernels


@needs_triton
@pytest.mark.parametrize("addends", [1, 2**24, 2**24 + 2**23, 2**31 - 1, 2**36])
def test_integer_sums_cannot_wrap(addends):
    """That many alike addends leave that multiple of what one does, whether or not it wraps."""
    from ut.support.integer_sums import sums_of

    # The largest value of each run of exponents comes closest to wrapping.
    values = torch.tensor([1.9999999, -1.9999999, 2.0**-15 * 0.9999999, 131071.99, 1.0, -0.3, 3e4, 0.0], device=DEVICE)
    torch.testing.assert_close(sums_of(values, addends), values.double() * addends, rtol=1e-6, atol=0)


@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([DENSE_BIAS], QUICK)
@either_order
def test_the_gradient_of_a_much_shared_attn_bias(backend, variant, deterministic, monkeypatch):
    if backend == HOPPER and deterministic:
        pytest.skip("the Hopper kernels refuse it")
    sequences = 2**17 if deterministic else 2**19  # in order, one program adds them all
    if backend.is_interpreted:
        sequences = 2
        monkeypatch.setattr(dispatch, "_MOST_FP32_ADDENDS", 1)
    variant = replace(variant, v_dim=1) if backend == PYTORCH else variant
    inputs, each = alike_pairs(variant, 1, sequences, heads=2)
    inputs |= {"attn_bias": torch.zeros(1, 1, 16, 16, dtype=variant.dtype, device=DEVICE), "max_seq_len": 3 * DIVISOR}
    grad = run(backend, inputs, deterministic=deterministic)["dattn_bias"].flatten()
    assert float(grad[0]) == pytest.approx(2 * sequences * each / 3, rel=2e-3) and not grad[1:].any()


def in_fp64(inputs):
    return {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}


def assert_as_good_as_fp16_allows(result, exact, name):
    """Results of subnormal size have few digits, whoever computes them."""
    rounding = (exact.to(result.dtype).double() - exact).norm()
    assert rounding < 0.1 * exact.norm(), f"{name} is out of fp16's range, so this tests nothing"
    assert (result.double() - exact).norm() <= 2e-3 * exact.norm() + 2 * rounding, name


@on_variants([HALF_CAUSAL, HALF_WINDOW, ROW_SCALED, MISALIGNED], QUICK)
@pytest.mark.parametrize("loss_scale", [1024, 2**-8], ids=["scaled", "tiny"])
def test_fp16_gradients_of_a_scaled_or_tiny_loss(backend, variant, loss_scale):
    window = 50 if variant.masks == "window" else 0
    inputs = make_inputs(Case(variant, (300, 9) if ON_GPU else (60,), window=window, max_seq_len=2048))
    inputs["v"] *= 4  # so that dout . v passes 65504
    inputs["dout"] *= loss_scale
    inputs["dropout_pr"] = 0.3 if variant == HALF_WINDOW else 0.0
    torch.manual_seed(0)
    results = run(backend, inputs)
    torch.manual_seed(0)
    for name, exact in run(PYTORCH, in_fp64(inputs)).items():
        if name != "dattn_scale" or exact.ndim:  # a sum of random signs over everything has no relative error
            assert_as_good_as_fp16_allows(results[name], exact, name)


@on_variants([ROW_SCALED], QUICK)
def test_attn_scales_gradient_is_independent_of_max_seq_len(backend, variant):
    inputs = make_inputs(Case(variant, (60, 9), window=50))
    exact = differentiate(reference_hstu_mha, in_fp64(inputs))["dattn_scale"]
    small, large = (run(backend, inputs, max_seq_len=divisor)["dattn_scale"] for divisor in (1, 2**20))
    assert torch.equal(small, large)
    assert_as_good_as_fp16_allows(large, exact, "dattn_scale")


@on_variants([RELATIVE], QUICK)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
@pytest.mark.parametrize("table", ["position", "time"])
def test_minus_infinity_in_a_table_hides_its_pairs(backend, variant, table):
    inputs = make_inputs(Case(variant, (70, 9)))
    inputs |= {"position": torch.randn(1, 41, device=DEVICE), "time": torch.randn(1, BUCKETS, device=DEVICE)}
    inputs[table][:, ::2] = -math.inf
    results = run(backend, inputs)
    # Far enough down that its weight and slope are 0 in fp64, and finite for the bounds.
    assert_within_bounds(results, expect(inputs | {table: inputs[table].clamp(min=-1000)}))
    assert not results[f"d{table}"][:, ::2].any()


def test_the_reference_takes_minus_infinity_and_a_schedule():
    inputs = in_fp64(make_inputs(Case(HALF_CAUSAL, (7, 9))))
    inputs["position"] = torch.tensor([[-math.inf, 0.0, 0.0]], dtype=torch.float64, device=DEVICE)
    inputs["schedule"] = build_schedule(inputs["seq_offsets"], 16)
    results = differentiate(reference_hstu_mha, inputs)
    q, k, v = (inputs[name] for name in "qkv")
    own = torch.nn.functional.silu(inputs["alpha"] * (q * k).sum(2, keepdim=True)) * v / inputs["max_seq_len"]
    torch.testing.assert_close(results["out"], own)
    torch.testing.assert_close(results, run(PYTORCH, inputs))
