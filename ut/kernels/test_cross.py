"""`cross_hstu_mha` equals its fp64 reference, forward and backward."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ut.support.backends import (
    DEVICE,
    KERNELS,
    ON_GPU,
    POINTERS,
    PORTABLE,
    PYTORCH,
    needs_gpu,
    on_backends,
    on_variants,
)
from ut.support.harness import assert_repeatable, capture, run, run_forward, without_sync
from ut.support.inputs import Case, make_inputs
from ut.support.malformed import assert_malformed
from ut.support.strategies import any_variant, as_cross, cases
from ut.support.tolerance import assert_accurate, assert_within_bounds, check, expect
from ut.support.variants import CROSS, CROSS_WITH_EVERY_TERM, CROSSED

MANY = 4100 if ON_GPU else 530  # enough to split among programs


@pytest.mark.compiles
@on_variants(CROSSED)
@given(data=st.data())
def test_shared_variants(backend, variant, data):
    check(backend, data.draw(cases(variant)))


@pytest.mark.slow
@on_backends([PYTORCH] if ON_GPU else [PYTORCH, *PORTABLE])  # on a GPU each example would compile new kernels
@given(data=st.data())
def test_any_dims_strides_and_terms(backend, data):
    variants = any_variant([torch.float32, torch.float16, torch.bfloat16], with_score_terms=True)
    check(backend, data.draw(variants.map(as_cross).map(backend.adapt).flatmap(lambda each: cases(each, longest=70))))


@pytest.mark.sanitizer
@on_variants(CROSSED)
def test_either_side_longer_or_empty(backend, variant):
    check(backend, Case(variant, (130, 0, 5, 70, 0), queries=(3, 9, 129, 0, 0), padding=(2, 5)))


@on_variants([CROSS])
@pytest.mark.parametrize(("queries", "keys"), [((0, 0), (5, 3)), ((5, 3), (0, 0)), ((4, 0), (0, 4))], ids=str)
@pytest.mark.parametrize("padding", [(0, 0), (1, 2)], ids=["tight", "padded"])
def test_a_batch_without_pairs_gives_zeros(backend, variant, queries, keys, padding):
    results = run(backend, make_inputs(Case(variant, keys, queries=queries, padding=padding)))
    assert [name for name, result in results.items() if result.any()] == []


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.sanitizer
@on_variants(CROSSED)
@pytest.mark.parametrize(("queries", "keys"), [((16, 1), (MANY, 3)), ((MANY, 3), (16, 1))], ids=["keys", "queries"])
def test_work_that_is_split_is_right_and_repeatable(backend, variant, queries, keys):
    inputs = make_inputs(Case(variant, keys, queries=queries, kv_heads=1, padding=(1, 3), max_seq_len=4096))
    results = run(backend, inputs)
    assert_within_bounds(results, expect(inputs))
    assert_repeatable(lambda: run(backend, inputs), {name: results[name] for name in ("out", "dq", "dk", "dv")})


@needs_gpu
@on_variants([CROSS])
@pytest.mark.parametrize("sequences", [3, 150])
def test_accuracy_with_few_queries(backend, variant, sequences):
    keys = (2000, 700, 1300) if sequences == 3 else (130, 65, 200) * 50
    inputs = make_inputs(Case(variant, keys, queries=(64, 17, 130) * (sequences // 3), kv_heads=1))
    assert_accurate(run(backend, inputs), inputs)


@on_variants([CROSS])
def test_k_and_v_may_be_one_tensor(backend, variant):
    inputs = make_inputs(Case(variant, (130, 9), queries=(5, 40)))
    memory = inputs["v"] = inputs["k"]
    results = run(backend, inputs)
    assert_within_bounds(results, expect(inputs))
    memory.requires_grad_()
    (gradient,) = torch.autograd.grad(run_forward(backend, inputs), memory, inputs["dout"])
    assert torch.equal(gradient, results["dk"] + results["dv"])


@on_variants([CROSS])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
def test_nan_stays_in_its_sequence(backend, variant):
    inputs = make_inputs(Case(variant, (5, 100, 9), queries=(7, 3, 4)))
    clean = run(backend, inputs)
    inputs["q"][7:10] = inputs["dout"][7:10] = inputs["k"][5:105] = inputs["v"][5:105] = torch.nan
    for name, result in run(backend, inputs).items():
        first, stop = (7, 10) if name in ("out", "dq") else (5, 105)
        assert torch.equal(result[:first], clean[name][:first]) and torch.equal(result[stop:], clean[name][stop:]), name


@pytest.mark.compiles
@on_variants([CROSS])
def test_dropout_keeps_the_same_pairs_in_both_passes_and_on_every_backend(backend, variant):
    case = Case(variant, (100, 9), queries=(20, 70), padding=(3, 2))
    inputs = make_inputs(case)
    # Equal positive weights, and values that copy each key's weight to the column of its position.
    probe = inputs | {name: torch.ones_like(inputs[name]) for name in "qk"} | {"v": torch.zeros_like(inputs["v"])}
    for start, length in zip(case.key_offsets, case.lengths, strict=False):
        probe["v"][start : start + length] = torch.eye(length, variant.v_dim, device=DEVICE)[:, None]
    torch.manual_seed(1)
    by_row = run_forward(PYTORCH, probe, dropout_pr=0.3)[case.query_offsets[0] : case.query_offsets[-1]] != 0
    kept = torch.nn.utils.rnn.pad_sequence(by_row.split(case.queries), batch_first=True).transpose(1, 2)
    assert 0.6 < kept[0, :, :20, :100].float().mean() < 0.8

    torch.manual_seed(1)
    results = run(backend, inputs, dropout_pr=0.3)
    assert_within_bounds(results, expect(inputs | {"attn_mask": kept, "max_seq_len": case.max_seq_len * 0.7}))


@pytest.mark.slow
@pytest.mark.compiles
@on_variants([CROSS_WITH_EVERY_TERM], [PYTORCH, POINTERS])
def test_deterministic_gradient_of_a_shared_dense_bias(backend, variant):
    inputs = make_inputs(Case(variant, (130, 5, 70), queries=(9, 70, 33)))
    inputs["attn_bias"] = inputs["attn_bias"][:1, :1].float()  # fp32 shows every last bit
    results = run(backend, inputs, deterministic=True)
    assert_within_bounds(results, expect(inputs))
    assert_repeatable(lambda: run(backend, inputs, deterministic=True), results)


@pytest.mark.sanitizer
@on_variants([CROSS])
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets"])
def test_malformed_offsets(backend, variant, name):
    inputs = make_inputs(Case(variant, (30, 10), queries=(4, 36)))
    for offsets in [-1, 4, 40], [0, 9, 8], [0, 4, 41], [0, 2**31 - 1, 40]:
        assert_malformed(backend, inputs | {name: inputs[name].new_tensor(offsets)}, f"{name} must not decrease")


@on_variants([CROSS_WITH_EVERY_TERM])
@pytest.mark.parametrize("name", ["attn_bias", "attn_mask"])
def test_a_sequence_must_fit_the_dense_terms_on_both_sides(backend, variant, name):
    inputs = make_inputs(Case(variant, (9, 40), queries=(20, 3)))
    assert_malformed(backend, inputs | {name: inputs[name][:, :, :16]}, f"{name} must have a row .* 20, got 16")
    assert_malformed(backend, inputs | {name: inputs[name][..., :32]}, f"{name} must have a column .* 40, got 32")


@needs_gpu
@on_variants(CROSSED, KERNELS)
def test_no_sync_and_replay_with_other_lengths(backend, variant):
    case = Case(variant, (150, 100, 50), queries=(8, 140, 8))
    captured = make_inputs(case)
    graph, results = capture(lambda: run(backend, captured))
    with without_sync():
        run(backend, captured)
    inputs = make_inputs(replace(case, lengths=(0, 150, 130), queries=(3, 1, 132), padding=(0, 20)))
    for name in captured.keys() & {"q", "k", "v", "dout", "q_offsets", "k_offsets", "attn_scale", "key_ranges"}:
        captured[name].copy_(inputs[name])
    graph.replay()
    assert_within_bounds(results, expect(captured))
