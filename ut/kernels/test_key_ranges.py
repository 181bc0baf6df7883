"""`key_ranges` narrow every other mask, whatever their values, and the blocks that they hide are never read."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ut.support.backends import DEVICE, KERNELS, ON_GPU, PORTABLE, PYTORCH, needs_gpu, on_backends, on_variants
from ut.support.delta import assert_is_last_rows, check_delta, delta_inputs, paged
from ut.support.harness import assert_repeatable, capture, run, run_forward, schedule_of, without_sync
from ut.support.inputs import Case, make_inputs
from ut.support.malformed import assert_malformed
from ut.support.ranges import PATTERNS
from ut.support.strategies import any_variant, as_cross, cases, draw_size
from ut.support.tolerance import assert_accurate, assert_nearly_equal, assert_within_bounds, check, expect
from ut.support.variants import CROSS_WITH_EVERY_TERM, ONE_RANGE, PAGE_SIZES, THREE_RANGES, WITH_RANGES

LENGTHS = (700, 1, 0, 257) if ON_GPU else (200, 1, 0)
ANY_VARIANT = [PYTORCH] if ON_GPU else [PYTORCH, *PORTABLE[:1]]  # on a GPU each would compile new kernels


def unmasked(variant, lengths, **fields):
    """A case that only its ranges mask, and that still takes the variant's kernels."""
    none = (0,) * len(lengths)
    groups = {"targets": none, "context": none, "group_size": 2} if variant.masks == "groups" else {}
    return Case(variant, lengths, causal=False, **groups, **fields)


def masked(variant, **fields):
    return Case(variant, (200, 33), (12, 5), (3, 0), window=70, full_rows=2, prefix=5, group_size=4, **fields)


@pytest.mark.compiles
@on_variants(WITH_RANGES)
@given(data=st.data())
def test_with_every_mask(backend, variant, data):
    check(backend, data.draw(cases(variant)))


@pytest.mark.slow
@on_backends(ANY_VARIANT)
@pytest.mark.parametrize("count", range(1, 9))
@given(data=st.data())
def test_any_number_of_ranges_with_any_options(backend, count, data):
    variant = data.draw(any_variant([torch.float32, torch.float16], with_score_terms=count % 2))
    variant = replace(as_cross(variant) if count % 3 == 0 else variant, ranges=count)
    check(backend, data.draw(cases(variant, longest=70, most_sequences=2)))


@on_variants([ONE_RANGE, THREE_RANGES])
@pytest.mark.parametrize(
    "pattern", [pytest.param(p, marks=[pytest.mark.sanitizer] * (p in ("extreme", "near_edges"))) for p in PATTERNS]
)
def test_ranges_as_the_whole_mask(backend, variant, pattern):
    check(backend, unmasked(variant, LENGTHS, pattern=pattern, padding=(3, 2)))


@on_variants([CROSS_WITH_EVERY_TERM])
@pytest.mark.parametrize("pattern", ["near_edges", "extreme"])
def test_in_cross_attention(backend, variant, pattern):
    check(backend, Case(variant, (260, 9), queries=(20, 130), pattern=pattern, kv_heads=1))


@pytest.mark.compiles
@on_variants([THREE_RANGES])
@given(data=st.data())
def test_in_delta_and_paged_calls(backend, variant, data):
    case = data.draw(cases(variant))
    rng = data.draw(st.randoms(use_true_random=False))
    counts = [draw_size(rng, length) for length in case.lengths]
    check_delta(backend, case, counts)
    assert_is_last_rows(
        run_forward(backend, paged(delta_inputs(case, counts), PAGE_SIZES[variant.masks])), case, counts
    )


@pytest.mark.compiles
@on_variants([THREE_RANGES])
def test_few_rows_after_a_long_history(backend, variant):
    check_delta(backend, unmasked(variant, (2100 if ON_GPU else 530, 3), kv_heads=1, pattern="scattered"), (16, 1))


@on_variants([ONE_RANGE])
def test_the_causal_mask_as_ranges_is_accurate_and_repeatable(backend, variant):
    inputs = make_inputs(unmasked(variant, (1000, 257) if ON_GPU else (130, 40)))
    position = torch.cat([torch.arange(length) for length in inputs["seq_offsets"].diff().tolist()])
    inputs["key_ranges"].copy_(torch.stack([0 * position, position + 1], 1)[:, None])
    results = run(backend, inputs)
    assert_accurate(results, inputs)
    assert_within_bounds(
        results, expect({name: inputs[name] for name in inputs if name != "key_ranges"} | {"causal": True})
    )
    assert_repeatable(lambda: run(backend, inputs), results)


LAYOUTS = {
    "int32": lambda ranges: ranges.int(),
    "rows_last": lambda ranges: ranges.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "misaligned_slice": lambda ranges: torch.nn.functional.pad(ranges, (1, 2, 1, 0), value=99)[:, 1:, 1:3],
    "one_for_all_rows": lambda ranges: ranges[150:151].expand(ranges.shape),
    "one_range_repeated": lambda ranges: ranges[:, :1].expand(ranges.shape),
}


@pytest.mark.slow
@on_variants([THREE_RANGES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_either_dtype(backend, variant, layout):
    inputs = make_inputs(masked(variant, pattern="sliding"))
    inputs["key_ranges"] = LAYOUTS[layout](inputs["key_ranges"])
    assert_within_bounds(run(backend, inputs), expect(inputs))


@pytest.mark.sanitizer
@on_variants([THREE_RANGES])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter
def test_hidden_blocks_are_read_in_neither_direction(backend, variant):
    """The middle rows see only each other, and the rest see the keys on both sides of them."""
    inputs, middle = make_inputs(unmasked(variant, (300,))), slice(128, 256)
    inputs["key_ranges"][:] = torch.tensor([[256, 999], [200, 100], [0, 128]])
    inputs["key_ranges"][middle] = torch.tensor([128, 256])
    expected, others = expect(inputs), [*range(128), *range(256, 300)]
    for name in ("q", "k", "v", "dout"):
        inputs[name][middle] = torch.nan
    results = {name: result[others] for name, result in run(backend, inputs).items()}
    assert_within_bounds(results, {name: each.rows(others) for name, each in expected.items()})


@on_variants([THREE_RANGES])
def test_the_forward_skips_single_blocks_of_64_keys(backend, variant):
    inputs = make_inputs(unmasked(variant, (330,)))
    inputs["key_ranges"][:] = torch.tensor([[260, 300], [0, 64], [130, 192]])
    expected = expect(inputs)["out"]
    for name in ("k", "v"):
        inputs[name][64:128] = inputs[name][192:256] = inputs[name][320:] = torch.nan
    assert_within_bounds({"out": run_forward(backend, inputs)}, {"out": expected})


@needs_gpu
@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([ONE_RANGE])
def test_sessions_in_a_sequence_so_long_that_the_lists_are_coarser(backend, variant):
    sessions = torch.randint(1, 512, (560,), generator=torch.Generator().manual_seed(0))
    cuts = list(accumulate(sessions.tolist(), initial=0))
    assert cuts[-1] > 2**17
    inputs = make_inputs(unmasked(variant, (cuts[-1],), kv_heads=1))
    del inputs["key_ranges"]
    ranges = torch.tensor(list(pairwise(cuts))).repeat_interleave(sessions, 0)[:, None].to(DEVICE)
    results = run(backend, inputs, key_ranges=ranges)

    for name, as_sequences in run(backend, inputs, seq_offsets=torch.tensor(cuts, device=DEVICE)).items():
        assert_nearly_equal(results[name], as_sequences)
    for start, stop in list(pairwise(cuts))[::-13]:
        session = inputs | {name: inputs[name][start:stop] for name in ("q", "k", "v", "dout")}
        expected = expect(session | {"seq_offsets": torch.tensor([0, stop - start])})
        assert_within_bounds({name: result[start:stop] for name, result in results.items()}, expected, (start, stop))


@pytest.mark.sanitizer
@on_variants([THREE_RANGES])
def test_a_schedule_changes_no_result_however_often_it_is_used(backend, variant):
    inputs = make_inputs(masked(variant, padding=(3, 2)))
    schedule, expected = schedule_of(inputs), run(backend, inputs)
    assert_repeatable(lambda: run(backend, inputs, schedule=schedule), expected)
    without_lists = schedule_of(inputs | {"key_ranges": None})
    assert_repeatable(lambda: run(backend, inputs, schedule=without_lists), expected)


@pytest.mark.sanitizer
@on_variants([THREE_RANGES])
def test_malformed_offsets_with_ranges(backend, variant):
    inputs = make_inputs(masked(variant))
    for offsets in [0, 234, 233], [-(2**40), 200, 233], [0, 200, 2**32 + 233]:
        malformed = inputs | {"seq_offsets": inputs["seq_offsets"].new_tensor(offsets)}
        assert_malformed(backend, malformed, "seq_offsets must not decrease")
        assert_malformed(backend, malformed | {"schedule": schedule_of(malformed)}, "seq_offsets must not decrease")


@needs_gpu
@on_variants([THREE_RANGES], KERNELS)
@pytest.mark.parametrize("has_schedule", [False, True])
def test_no_sync_and_replay_with_other_ranges(backend, variant, has_schedule):
    def step():
        return run(backend, captured, schedule=schedule_of(captured) if has_schedule else None)

    captured = make_inputs(unmasked(variant, (300, 300), pattern="empty"))
    graph, results = capture(step)
    with without_sync():
        step()
    for lengths, pattern in ((550, 50), "scattered"), ((1, 500), "sessions"):
        inputs = make_inputs(unmasked(variant, lengths, pattern=pattern, padding=(0, 600 - sum(lengths))))
        for name in ("q", "k", "v", "dout", "seq_offsets", "key_ranges"):
            captured[name].copy_(inputs[name])
        graph.replay()
        assert_within_bounds(results, expect(inputs), lengths)
