"""Strategies for each property's arguments. None of them changes which kernels are compiled."""

from dataclasses import replace

from hypothesis import strategies as st

from ut.fuzz import properties
from ut.fuzz.cache_machine import cache_follows_its_model, steps
from ut.fuzz.malformed import PAGE_FIELDS, malformed_indices_give_nan
from ut.support.backends import ON_GPU
from ut.support.strategies import JUST_OVER_A_TILE, draw_case, draw_size

# 2**32 leaves the low half of an int64 in range. The largest is clamped to the end of the index dtype's range.
EXCESSES = (1, 2, 129, 2**20, 2**31, 2**32, 2**64)


def attention_draws(variant, page_size, deterministic):
    def counts(rng, case):
        return tuple(draw_size(rng, length) for length in case.lengths)

    def delta(rng, case):
        return case, draw_size(rng, min(case.lengths)) if rng.choice((False, False, True)) else counts(rng, case)

    draws = {
        properties.equals_fp64: lambda rng, case: (case, deterministic),
        properties.sequences_are_isolated: _isolation,
        properties.targets_are_independent: _target,
        properties.order_does_not_matter: _order,
        properties.linear_in_v: lambda rng, case: (case, rng.choice((1, -1, 2, -2))),
        properties.delta_equals_full: delta,
        properties.paged_equals_full: lambda rng, case: (case, counts(rng, case), page_size),
        malformed_indices_give_nan: lambda rng, case: (*_malformation(rng, case), page_size),
    }
    randoms = st.randoms(use_true_random=False)
    return {check: randoms.map(lambda rng, draw=draw: draw(rng, _case(variant, rng))) for check, draw in draws.items()}


def cache_draws(stack_name, page_size, most_steps):
    arguments = st.just(stack_name), st.sampled_from((24, 8, 3, 1)), st.just(page_size), steps(page_size, most_steps)
    return {cache_follows_its_model: st.tuples(*arguments)}


def _case(variant, rng):
    """Most are short, since the fp64 reference takes nearly all of an example's time, and grows with the square."""
    size = rng.choice(range(80)) if ON_GPU else 0
    if size == 79:  # more tiles than the GPU has processors, so that each takes several in turn
        return draw_case(variant, rng, longest=200, most_sequences=64)
    return draw_case(variant, rng) if size >= 60 else draw_case(variant, rng, longest=JUST_OVER_A_TILE)


def _with_rows(rng, case, fewest):
    """One of the sequences, and the case with at least `fewest` rows in it."""
    sequence = rng.randrange(len(case.lengths))
    return sequence, replace(case, lengths=_raised(case.lengths, sequence, fewest))


def _raised(values, index, least):
    return (*values[:index], max(values[index], least), *values[index + 1 :])


def _with_a_neighbour(rng, case):
    if len(case.lengths) > 1:
        return case
    doubled = {name: value * 2 for name in ("targets", "context") if isinstance(value := getattr(case, name), tuple)}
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


def _malformation(rng, case):
    _, case = _with_rows(rng, case, 1)
    names = ["seq_offsets", "seq_offsets", "delta_offsets", *PAGE_FIELDS]
    names += ["num_targets"] * (case.targets is not None) + ["contextual_seq_len"] * isinstance(case.context, tuple)
    name = rng.choice(names)
    sign = -1 if name == "contextual_seq_len" else rng.choice((1, -1))  # a context may be any length
    return case, name, rng.randint(0, 99), sign * rng.choice(EXCESSES)
