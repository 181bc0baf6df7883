"""Small inputs of the kinds that have broken other HSTU kernels."""

from dataclasses import replace

import pytest
import torch

from hstu_ops import hstu_mha
from ut.support.backends import DEVICE, ON_GPU, TMA, needs_gpu, needs_triton, on_variants
from ut.support.harness import differentiate, poisoned_allocations, run
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_within_bounds, check, expect
from ut.support.variants import CAUSAL, HALF_CAUSAL, HALF_GROUPS, MISALIGNED, NARROW_CAUSAL, NARROW_WINDOW, WINDOW

MALFORMED = {
    "decreasing": {"seq_offsets": [0, 9, 4]},
    "negative": {"seq_offsets": [-3, 5]},
    "past_the_last_row": {"seq_offsets": [0, 5, 10]},
    "far_past_the_last_row": {"seq_offsets": [0, 5, 2**32 + 9]},
    "negative_targets": {"num_targets": [-1, 2]},
    "more_targets_than_rows": {"num_targets": [2, 5]},
}


@on_variants([NARROW_WINDOW])
@pytest.mark.parametrize("window", [1, 2, 3, 4])
def test_narrow_head_with_context_targets_and_a_short_window(backend, variant, window):
    check(backend, Case(variant, (50, 13, 31, 22), targets=(20, 1, 4, 12), context=10, window=window, kv_heads=1))


@on_variants([CAUSAL])
def test_slices_of_one_projection_equal_packed_tensors(backend, variant):
    inputs = make_inputs(Case(variant, (93, 117, 128), kv_heads=4))
    assert inputs["q"].stride(0) == 2048
    sliced = run(backend, inputs)
    packed = run(backend, inputs | {name: inputs[name].contiguous() for name in ("q", "k", "v", "dout")})
    assert_within_bounds(sliced, expect(inputs))
    assert torch.equal(sliced["out"], packed["out"])


@needs_triton
@pytest.mark.filterwarnings("ignore:.*TMA")
def test_asking_for_tma_on_misaligned_tensors():
    check(TMA, Case(MISALIGNED, (70, 3)))


@on_variants([HALF_CAUSAL])
def test_output_gradient_broadcast_from_one_row(backend, variant):
    inputs = make_inputs(Case(variant, (20, 3)))
    inputs["dout"] = inputs["dout"][:1].expand_as(inputs["dout"])
    assert_within_bounds(run(backend, inputs), expect(inputs))


@pytest.mark.sanitizer
@on_variants([CAUSAL])
def test_sequences_of_only_targets(backend, variant):
    check(backend, Case(variant, (3, 200), targets=(3, 200)))


def test_one_row_with_a_score_of_one(backend):
    inputs = make_inputs(Case(HALF_CAUSAL, (1,), max_seq_len=1)) | {"alpha": 1 / 64}
    for name in ("q", "k", "v"):
        inputs[name].fill_(1)
    out = run(backend, inputs)["out"]
    torch.testing.assert_close(out, torch.full_like(out, 0.7311), rtol=2**-10, atol=0)


@pytest.mark.sanitizer
@on_variants([CAUSAL])
@pytest.mark.parametrize("lengths", [(0, 0), ()], ids=["empty_sequences", "no_sequences"])
@pytest.mark.parametrize("padding", [0, 3])
def test_nothing_to_attend_to(backend, variant, lengths, padding):
    results = run(backend, make_inputs(Case(variant, lengths, kv_heads=2, padding=(0, padding))))
    for result in results.values():
        assert torch.equal(result, torch.zeros(padding, 2, 128, dtype=variant.dtype, device=DEVICE))


@on_variants([CAUSAL])
def test_empty_sequences_around_a_full_one(backend, variant):
    check(backend, Case(variant, (0, 5, 0)))


@on_variants([CAUSAL])
def test_sequence_longer_than_max_seq_len(backend, variant):
    check(backend, Case(variant, (40,), max_seq_len=32))


@on_variants([WINDOW])
@pytest.mark.parametrize("argument", ["window", "full_rows", "context"])
def test_length_arguments_past_32_bits(backend, variant, argument):
    check(backend, replace(Case(variant, (40,), (4,), context=2, window=5), **{argument: 2**32 + 1}))


@pytest.mark.sanitizer
@on_variants([WINDOW, HALF_GROUPS])
def test_every_mask_at_once_between_padding(backend, variant):
    case = Case(variant, (133, 0, 1, 65), (20, 0, 1, 33), context=5, window=40, full_rows=9, padding=(3, 2))
    check(backend, replace(case, context=(5, 0, 2, 17), prefix=7, group_size=6) if variant.masks == "groups" else case)


@needs_gpu
@pytest.mark.sanitizer
@on_variants([NARROW_WINDOW, NARROW_CAUSAL])
def test_narrow_heads_on_long_sequences(backend, variant):
    check(backend, Case(variant, (1024, 513), context=3 if variant.masks == "window" else 0))


def malformed_inputs(fault):
    indices = {name: torch.tensor(values, device=DEVICE) for name, values in MALFORMED[fault].items()}
    return make_inputs(Case(HALF_CAUSAL, (5, 4))) | indices


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_indices_are_refused_when_checked(backend, fault):
    (argument,) = MALFORMED[fault]
    with pytest.raises(ValueError, match=argument):
        run(backend, malformed_inputs(fault), validate=ON_GPU)


@needs_gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_indices_give_nan_when_unchecked(backend, fault, monkeypatch):
    monkeypatch.delenv("HSTU_OPS_VALIDATE", raising=False)
    with poisoned_allocations(fill=1.0):  # not NaN, or an output that nothing wrote would pass
        results = differentiate(hstu_mha, malformed_inputs(fault) | backend.keywords)
    assert results["out"].isnan().all()
