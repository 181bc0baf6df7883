"""What only the kernels' way of scoring can get wrong: tile shortcuts, exact sums and addressing."""

import math
from dataclasses import replace

import pytest
import torch

import hstu_ops
from ut.support.backends import (
    DEVICE,
    HOPPER,
    KERNELS,
    ON_GPU,
    POINTERS,
    PYTORCH,
    Backend,
    needs_gpu,
    on_backends,
    on_variants,
)
from ut.support.delta import delta_inputs, run_delta
from ut.support.harness import run, run_forward
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_nearly_equal, assert_within_bounds, expect
from ut.support.variants import BUCKET_WIDTH, DENSE_BIAS, EVERY_TERM, RELATIVE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
ONE_BACKEND = KERNELS if ON_GPU else [POINTERS, HOPPER]  # the interpreter is slow, and the terms never use TMA
ORDERED_SUMS = [backend for backend in ONE_BACKEND if backend != HOPPER]
EPOCH = 1_700_000_000_000


def with_times(inputs, times):
    return {name: value for name, value in inputs.items() if name != "query_times"} | {"key_times": times.to(DEVICE)}


@pytest.mark.compiles
@on_variants([RELATIVE, replace(RELATIVE, qk_dim=128, v_dim=128, masks="window", gpu_only=True)], ONE_BACKEND)
@pytest.mark.parametrize("direction", [1, -1], ids=["ascending", "descending"])
@pytest.mark.parametrize("unit", [1, 4001], ids=["narrow", "past_32_bits"])
def test_sorted_times_whose_tiles_span_one_two_or_many_buckets(backend, variant, direction, unit):
    lengths = (700, 333) if ON_GPU else (150,)
    inputs = make_inputs(Case(variant, lengths, causal=variant.masks == "causal", kv_heads=1))
    gaps = torch.randint(1000, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    gaps[64], gaps[112] = 10**7, 4 * 10**6  # two long pauses: on a tile's edge, and inside one
    inputs = with_times(inputs, EPOCH + direction * unit * gaps.cumsum(0))
    inputs["time"] = torch.randn(1, 129, device=DEVICE)
    assert_within_bounds(run(backend, inputs), expect(inputs))


@on_variants([RELATIVE], ONE_BACKEND)
def test_buckets_are_exact_to_the_last_millisecond(backend, variant):
    edges = torch.tensor([math.ceil(math.exp(BUCKET_WIDTH * bucket)) for bucket in range(1, 99)])
    cells = torch.tensor([quarters << bits for bits in range(60) for quarters in range(4, 8)])  # of the look-up table
    sizes = [torch.arange(4), edges - 1, edges, torch.tensor([2**53 + 1, 2**60, 2**62]), cells - 1, cells]
    gaps = torch.cat([sign * part for part in sizes for sign in (1, -1)]).to(DEVICE)
    # Each row is a target, and sees only itself.
    inputs = make_inputs(Case(variant, (len(gaps),), targets=(len(gaps),), kv_heads=1))
    inputs["time"] = torch.tensor([[1.0, -1.0, 3.0] * 50], device=DEVICE)
    inputs |= {"key_times": torch.full_like(gaps, EPOCH), "query_times": EPOCH + gaps}
    assert_within_bounds(run(backend, inputs), expect(inputs))


@pytest.mark.slow
@pytest.mark.compiles
@on_variants([replace(RELATIVE, score_terms=("position", "time", "attn_bias"), queries_per_key=2)], ORDERED_SUMS)
@pytest.mark.parametrize("shared", [(1, 1), (1, 2), (3, 1)], ids=["all", "by_sequences", "by_heads"])
def test_deterministic_gradients_of_every_bias(backend, variant, shared):
    lengths = (400, 150, 399) if ON_GPU else (70, 5, 33)
    inputs = make_inputs(Case(variant, lengths, targets=(3, 0, 9), kv_heads=1, padding=(2, 1)))
    inputs["attn_bias"] = torch.randn(*shared, 400, 400, device=DEVICE).to(variant.dtype)
    inputs["attn_bias"] = inputs["attn_bias"][..., : lengths[0], : lengths[0]].float()  # fp32 shows every last bit
    first = run(backend, inputs, deterministic=True)
    assert_within_bounds(first, expect(inputs))
    for _ in range(20 if ON_GPU else 0):  # the interpreter runs programs in one order
        again = run(backend, inputs, deterministic=True)
        assert [name for name in first if not torch.equal(again[name], first[name])] == []


@needs_gpu
@on_variants([RELATIVE], KERNELS)
def test_deterministic_tables_with_more_tiles_than_processors(backend, variant):
    inputs = make_inputs(Case(variant, (260, 131, 40) * 20, kv_heads=2))
    first = run(backend, inputs, deterministic=True)
    assert_within_bounds(first, expect(inputs))
    for _ in range(20):
        again = run(backend, inputs, deterministic=True)
        assert [name for name in first if not torch.equal(again[name], first[name])] == []


@on_backends([HOPPER])
def test_a_shared_dense_bias_with_a_deterministic_gradient_leaves_hopper(backend):
    inputs = make_inputs(Case(DENSE_BIAS, (70, 9), kv_heads=2))
    inputs["attn_bias"] = inputs["attn_bias"][:1]
    with pytest.raises(ValueError, match="no deterministic gradient for an attn_bias"):
        run(backend, inputs, deterministic=True)
    with hstu_ops.record_backends() as served:
        assert_within_bounds(run(Backend("auto", "auto"), inputs, deterministic=True), expect(inputs))
    assert ("backward", "triton") in served


@pytest.mark.slow
@on_variants([RELATIVE], ONE_BACKEND)
@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_reaches_the_tables_but_no_other_sequence(backend, variant, deterministic):
    inputs = make_inputs(Case(variant, (20, 7, 30), kv_heads=1, padding=(1, 2)))
    clean = run(backend, inputs, deterministic=deterministic)
    for name in ("q", "k", "v", "dout"):
        inputs[name][21:28] = torch.nan
    results = run(backend, inputs, deterministic=deterministic)
    others = [*range(21), *range(28, 60)]
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(results[name][others], clean[name][others])
    assert results["dposition"].isnan().any() and results["dtime"].isnan().any()


@on_variants([DENSE_BIAS], ONE_BACKEND)
def test_nan_in_a_dense_bias_shows_only_where_it_is_seen(backend, variant):
    inputs = make_inputs(Case(variant, (20,), kv_heads=1))
    inputs["attn_bias"][..., 5, 2] = inputs["attn_bias"][..., 7, 12] = torch.nan
    assert run_forward(backend, inputs).isnan().any(2).nonzero().tolist() == [[5, 0]]


@on_variants([replace(RELATIVE, score_terms=("position", "time", "attn_mask"))], ONE_BACKEND)
def test_a_sequence_longer_than_a_dense_term_gives_nan(backend, variant, monkeypatch):
    monkeypatch.setattr(hstu_ops._index_values, "check_values", lambda call: None)  # on the CPU it would raise
    inputs = make_inputs(Case(variant, (9, 40), kv_heads=1))
    inputs["attn_mask"] = inputs["attn_mask"][..., :32, :32].contiguous()
    assert [name for name, result in run(backend, inputs).items() if not result.isnan().all()] == []


@pytest.mark.compiles
@on_variants([EVERY_TERM], ONE_BACKEND)
def test_dropout_with_every_term_matches_the_fallback(backend, variant):
    inputs = make_inputs(Case(variant, (40, 9), (6, 0), group_size=2, kv_heads=1, padding=(3, 0)))
    torch.manual_seed(0)
    expected = run(PYTORCH, inputs, dropout_pr=0.4)
    torch.manual_seed(0)
    for name, result in run(backend, inputs, dropout_pr=0.4).items():
        assert_nearly_equal(result, expected[name])


@on_variants([RELATIVE], ONE_BACKEND)
def test_one_delta_row_after_many_tiles_of_times(backend, variant):
    case = Case(variant, (300, 5), kv_heads=1)
    inputs = delta_inputs(case, [1, 2])
    expected = expect(make_inputs(case))["out"].rows([299, 303, 304])
    assert_within_bounds({"out": run_delta(backend, inputs)}, {"out": expected})


@needs_gpu
@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([DENSE_BIAS], [POINTERS])
def test_dense_bias_past_two_billion_elements(backend, variant):
    inputs = make_inputs(Case(variant, (32, 30), kv_heads=1))
    bias = torch.randn(2, 1, 32, 32, device=DEVICE).to(variant.dtype)
    storage = bias.new_empty(2**31 + 2**27)
    spread = storage.as_strided(bias.shape, (32, 0, 2**26 + 2**22, 1)).copy_(bias)
    expected = run(backend, inputs | {"attn_bias": bias})
    for name, result in run(backend, inputs | {"attn_bias": spread}).items():
        assert torch.equal(result, expected[name])
