"""Strategies for each property's arguments. None of them changes which kernels are compiled."""

from dataclasses import replace

from hypothesis import strategies as st

from ut.fuzz import properties
from ut.fuzz.cache_machine import HOST_PAGES, cache_follows_its_model, steps
from ut.fuzz.malformed import PAGE_FIELDS, USED_FIELDS, malformed_indices_give_nan
from ut.support.backends import ON_GPU
from ut.support.eight_bits import e4m3_equals_fp64, e4m3_nan_stays_in_its_sequence, scaled_pages_equal_fp64
from ut.support.fbgemm_fields import Gaps, gaps_are_padding
from ut.support.fp8_layers import fp8_layer_rounds_as_specified, fp8_sequences_are_isolated
from ut.support.strategies import JUST_OVER_A_TILE, draw_case, draw_size

# 2**32 leaves the low half of an int64 in range. The largest is clamped to the end of the index dtype's range.
EXCESSES = (1, 2, 129, 2**20, 2**31, 2**32, 2**64)


# Beside self attention, each of these compiles kernels of its own.
CALLS = frozenset({"delta", "delta_backward", "paged", "fbgemm", "scaled_pages", "targets_apart"})


def attention_draws(variant, page_size, deterministic, calls=CALLS):
    """Those of the properties that apply to the variant, and that make only these `calls`."""
    if variant.dtype.itemsize == 1:
        return _on_cases(variant, _e4m3_draws(variant, page_size, calls))
    if "time" in variant.score_terms:
        calls -= {"fbgemm"}

    def delta(rng, case):
        counts = draw_size(rng, min(case.lengths)) if rng.choice((False, False, True)) else _counts(rng, case)
        return case, counts, "delta_backward" in calls

    draws = {
        properties.equals_fp64: lambda rng, case: (case, deterministic),
        properties.sequences_are_isolated: _isolation,
        properties.order_does_not_matter: _order,
        properties.linear_in_v: lambda rng, case: (case, rng.choice((1, -1, 2, -2))),
        malformed_indices_give_nan: lambda rng, case: (*_malformation(rng, case, calls), page_size),
    }
    if not variant.is_cross:
        draws |= {properties.targets_are_independent: _target}
        if variant.ranges:
            draws[properties.a_schedule_changes_nothing] = lambda rng, case: (case,)
        if "delta" in calls:
            draws[properties.delta_equals_full] = delta
        if "paged" in calls:
            draws[properties.paged_equals_full] = lambda rng, case: (case, _counts(rng, case), page_size)
        if "fbgemm" in calls:
            draws[gaps_are_padding] = _gaps
            draws[properties.paged_fields_equal_full] = lambda rng, case: _paged_fields(rng, case, page_size, calls)
        if "scaled_pages" in calls:
            draws[scaled_pages_equal_fp64] = lambda rng, case: (
                *_on_pages(rng, case, page_size, calls),
                rng.choice((1, 0, 3)),
                rng.choice((1, 0, 20)),
            )
    return _on_cases(variant, draws)


def _e4m3_draws(variant, page_size, calls):
    def any_call(rng, case):
        # Weights far outside e4m3's range, on both sides.
        case = replace(case, score_spread=case.score_spread * rng.choice((1, 1, 1, 2.0**-14, 2.0**14)))
        call = "whole" if variant.is_cross else rng.choice(("whole", "whole", *sorted(calls & {"delta", "paged"})))
        if call == "paged":
            return _on_pages(rng, case, page_size, calls)
        return (case,) if call == "whole" else (case, _counts(rng, case))

    def poison(rng, case):
        sequence, case = _with_rows(rng, _with_a_neighbour(rng, case), 1)
        return case, sequence, rng.choice("qkv")

    return {e4m3_equals_fp64: any_call, e4m3_nan_stays_in_its_sequence: poison}


def _on_cases(variant, draws):
    randoms = st.randoms(use_true_random=False)
    return {check: randoms.map(lambda rng, draw=draw: draw(rng, _case(variant, rng))) for check, draw in draws.items()}


def cache_draws(stack_name, page_size, most_steps):
    arguments = st.just(stack_name), st.sampled_from((24, 8, 5, 3, 1)), st.just(page_size), steps(page_size, most_steps)
    return {cache_follows_its_model: st.tuples(*arguments, st.sampled_from(HOST_PAGES), st.booleans())}


def fp8_layer_draws(variant):
    """The first sequence has rows enough for a relative error to mean something."""
    lengths = st.tuples(st.integers(48, 200 if ON_GPU else 64), *[st.integers(0, 70 if ON_GPU else 9)] * 2)
    poisons = st.sampled_from(("nan", "inf", "-inf", "1e15"))
    return {
        fp8_layer_rounds_as_specified: st.tuples(st.just(variant), lengths, st.sampled_from((0, 3))),
        fp8_sequences_are_isolated: st.tuples(st.just(variant), lengths, st.integers(0, 2), poisons),
    }


def _case(variant, rng):
    """Most are short, since the fp64 reference takes nearly all of an example's time, and grows with the square."""
    size = rng.choice(range(80)) if ON_GPU else 0
    if size == 79:  # more tiles than the GPU has processors, so that each takes several in turn
        return draw_case(variant, rng, longest=200, most_sequences=64)
    if size >= 72 and variant.is_cross:  # one side so much the longer that programs split it
        case = draw_case(variant, rng, longest=40, most_sequences=2)
        long = tuple(draw_size(rng, 1300, smallest=512) for _ in case.lengths)
        return replace(case, **{rng.choice(("lengths", "queries")): long})
    return draw_case(variant, rng) if size >= 60 else draw_case(variant, rng, longest=JUST_OVER_A_TILE)


def _counts(rng, case):
    return tuple(draw_size(rng, length) for length in case.lengths)


def _gaps(rng, case):
    def rows():
        return rng.choice((None, tuple(draw_size(rng, JUST_OVER_A_TILE) for _ in case.lengths)))

    def side():  # without other ranges, a window would take other kernels
        return rng.choice((-1, draw_size(rng, max(case.lengths)))) if case.variant.ranges else -1

    return case, _counts(rng, case), Gaps(rows(), rows(), rows(), side(), side())


def _may_be_apart(case, calls):
    """Whether the targets' keys may lie apart from the pages."""
    return "targets_apart" in calls and case.causal and case.targets is not None


def _paged_fields(rng, case, page_size, calls):
    counts, has_last_lens = _counts(rng, case), rng.choice((True, False))
    if has_target_rows := _may_be_apart(case, calls) and rng.choice((True, True, False)):
        case = replace(case, targets=tuple(map(min, case.targets, counts)))
    return case, counts, page_size, has_target_rows, has_last_lens or not has_target_rows


def _on_pages(rng, case, page_size, calls):
    """Half of these have queries so few that they take thin tiles."""
    most = rng.choice((max(case.lengths), 3))
    counts = tuple(draw_size(rng, min(length, most)) for length in case.lengths)
    if has_target_rows := _may_be_apart(case, calls) and rng.choice((False, True)):
        case = replace(case, targets=tuple(map(min, case.targets, counts)))
    return case, counts, page_size, has_target_rows


def _with_rows(rng, case, fewest):
    """One of the sequences, and the case with at least `fewest` rows in it."""
    sequence = rng.randrange(len(case.lengths))
    queries = case.queries and _raised(case.queries, sequence, fewest)
    return sequence, replace(case, lengths=_raised(case.lengths, sequence, fewest), queries=queries)


def _raised(values, index, least):
    return (*values[:index], max(values[index], least), *values[index + 1 :])


def _with_a_neighbour(rng, case):
    if len(case.lengths) > 1:
        return case
    doubled = {
        name: value * 2 for name in ("targets", "context", "queries") if isinstance(value := getattr(case, name), tuple)
    }
    return replace(case, lengths=(*case.lengths, case.lengths[0] + rng.randint(1, 3)), **doubled)


def _isolation(rng, case):
    sequence, case = _with_rows(rng, _with_a_neighbour(rng, case), 1)
    return case, sequence, rng.choice(("nan", "inf", "-inf"))


def _target(rng, case):
    sequence, case = _with_rows(rng, case, 2)
    case = replace(case, targets=_raised(case.targets or (0,) * len(case.lengths), sequence, 2))
    return case, sequence, rng.randrange(case.targets[sequence])


def _order(rng, case):
    case = _with_a_neighbour(rng, case)
    order = list(range(len(case.lengths)))
    rng.shuffle(order)
    return case, tuple(order[::-1] if order == sorted(order) else order)


def _malformation(rng, case, calls):
    _, case = _with_rows(rng, case, 1)
    names = ["seq_offsets", "seq_offsets", *["delta_offsets"] * ("delta_backward" in calls)]
    names += [*PAGE_FIELDS] * ("paged" in calls) + [*USED_FIELDS, "last_page_lens"] * ("fbgemm" in calls)
    names += ["num_targets"] * (case.targets is not None) + ["contextual_seq_len"] * isinstance(case.context, tuple)
    name = rng.choice(("q_offsets", "k_offsets") if case.variant.is_cross else names)
    sign = -1 if name == "contextual_seq_len" else rng.choice((1, -1))  # a context may be any length
    return case, name, rng.randint(0, 99), sign * rng.choice(EXCESSES)
