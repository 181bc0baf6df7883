"""The fuzzer: its properties hold on a few examples, and a failure comes out shrunk."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hstu_ops._kernels.rowwise import fp8
from ut.fuzz import replay, worker
from ut.fuzz.__main__ import parse
from ut.fuzz.draws import CALLS, attention_draws, cache_draws, fp8_layer_draws
from ut.fuzz.stints import Stint, UnknownChoice, stints
from ut.support import fp8_layers
from ut.support.backends import PYTORCH, on_variants
from ut.support.eight_bit_variants import E4M3_GROUPS
from ut.support.fp8_reference import needs_fp8
from ut.support.layer_reference import make_stack, run
from ut.support.variants import CROSS, HALF_GROUPS, THREE_RANGES

ATTENTION = attention_draws(HALF_GROUPS, page_size=16, deterministic=False)
WITH_RANGES = attention_draws(THREE_RANGES, page_size=16, deterministic=False)
CACHE = cache_draws("window", page_size=4, most_steps=12)


@pytest.mark.parametrize("check", WITH_RANGES, ids=lambda check: check.__name__)
@given(data=st.data())
def test_each_property_holds(backend, check, data):
    check(backend, *data.draw(ATTENTION.get(check, WITH_RANGES[check]) | WITH_RANGES[check]))


@pytest.mark.parametrize("check", attention_draws(CROSS, None, False), ids=lambda check: check.__name__)
@on_variants([CROSS])
@given(data=st.data())
def test_each_property_holds_in_cross_attention(backend, variant, check, data):
    check(backend, *data.draw(attention_draws(variant, None, False)[check]))


@pytest.mark.parametrize("check", attention_draws(E4M3_GROUPS, 16, False), ids=lambda check: check.__name__)
@on_variants([E4M3_GROUPS])
@given(data=st.data())
def test_each_property_holds_in_e4m3(backend, variant, check, data):
    check(backend, *data.draw(attention_draws(variant, 16, False, frozenset())[check]))


@given(data=st.data())
def test_targets_stay_on_the_pages_for_a_backend_that_needs_them_there(data):
    draws = attention_draws(HALF_GROUPS, 16, False, CALLS - {"targets_apart"})
    for check in replay.paged_fields_equal_full, replay.scaled_pages_equal_fp64:
        _, _, _, has_target_rows, *_ = data.draw(draws[check])
        assert not has_target_rows


@settings(max_examples=10)
@given(data=st.data())
def test_the_cache_follows_its_model(data):
    replay.cache_follows_its_model(PYTORCH, *data.draw(CACHE[replay.cache_follows_its_model]))


@needs_fp8
@pytest.mark.parametrize("check", fp8_layer_draws("paper"), ids=lambda check: check.__name__)
@given(data=st.data())
def test_each_property_holds_with_fp8_projections(check, data):
    check(PYTORCH, *data.draw(fp8_layer_draws("paper")[check]))


@needs_fp8
def test_a_tie_in_a_large_row_passes_and_a_missing_rounding_does_not(monkeypatch):
    case = PYTORCH, "padded", (142, 0, 0), 3
    project = fp8.project
    for factor in 1 - 2e-4, 1 + 2e-4:  # as a GPU's sums are off
        monkeypatch.setattr(fp8, "project", lambda *args, factor=factor: project(*args) * factor)
        replay.fp8_layer_rounds_as_specified(*case)
    monkeypatch.setattr(fp8_layers, "run", lambda stack, batch: run(make_stack(), batch))
    with pytest.raises(AssertionError):
        replay.fp8_layer_rounds_as_specified(*case)


def test_a_failure_is_shrunk_to_a_case_that_can_be_pasted():
    def equals_fp64(backend, case, deterministic):
        assert max(case.lengths) < 20

    messages = []
    stint = Stint(PYTORCH, {equals_fp64: ATTENTION[replay.equals_fp64]}, examples=50, seed=0)
    worker._search_stint(lambda *message: messages.append(message), stint, last_start=float("inf"))
    event, example, message = messages[-1]
    assert event == "shrunk" and message.startswith("AssertionError")
    cases = []
    exec(example.call, vars(replay) | {"equals_fp64": lambda backend, case, deterministic: cases.append(case)})
    # Shrinking may stop at a tile edge, which `draw_size` reaches by other choices than the true minimum.
    assert cases[0].lengths in [(20,), (31,), (32,)]
    assert (cases[0].padding, cases[0].seed) == ((0, 0), 0)


def test_the_seed_picks_the_stints():
    def first_seed(seed):
        return next(stints(parse(["--seed", str(seed)]), worker=0)).seed

    assert first_seed(1) == first_seed(1) != first_seed(2)


def test_an_unknown_backend_is_named():
    with pytest.raises(UnknownChoice, match=r"--backends takes .*pytorch.*, got cutlass"):
        next(stints(parse(["--backends", "cutlass"]), worker=0))
