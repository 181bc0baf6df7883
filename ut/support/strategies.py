"""Random cases, for hypothesis and for plain seeded runs."""

from dataclasses import replace
from functools import partial

import torch
from hypothesis import strategies as st

from ut.support.backends import ON_GPU
from ut.support.inputs import Case
from ut.support.variants import LAYOUTS, MASKS, SCALES, SCORE_TERMS, Variant

TILE_EDGES = (16, 32, 64, 128, 192, 256, 384)
JUST_OVER_A_TILE = 135
LONGEST = 400 if ON_GPU else JUST_OVER_A_TILE  # the interpreter takes milliseconds for each tile
MOST_SEQUENCES = 6 if ON_GPU else 3


def draw_size(rng, largest, smallest=0):
    """A number of rows that leans to tile edges and to both ends of its range."""
    kind = rng.choice(("any", "edge", "edge", "small", "large"))
    if kind == "any":
        return rng.randint(smallest, largest)
    if kind == "edge":
        edges = [edge for edge in TILE_EDGES if edge <= largest] or [largest // 2]
        size = rng.choice(edges) + rng.choice((0, 1, -1))
    else:
        size = rng.randint(0, 3) if kind == "small" else largest - rng.randint(0, 3)
    return max(smallest, min(size, largest))


def draw_case(variant, rng, longest=LONGEST, most_sequences=MOST_SEQUENCES):
    """Draws only what selects no other kernel. `rng` is a `random.Random`."""
    lengths = tuple(draw_size(rng, longest) for _ in range(rng.randint(1, most_sequences)))
    return Case(
        variant,
        lengths,
        **_draw_mask(variant, lengths, rng, longest),
        # With other dims, the number of heads would change the alignment of the strides.
        kv_heads=rng.choice((1, 2, 3) if ON_GPU else (1, 1, 2))
        if variant.qk_dim % 16 == variant.v_dim % 16 == 0
        else 2,
        padding=(rng.choice((0, 0, 1, 70)), rng.choice((0, 0, 1, 131))),
        max_seq_len=rng.choice((256, 1, 37, 4096)),
        score_spread=rng.choice((1.0, 3.0, 0.2, 8.0)),
        seed=rng.randint(0, 9999),
    )


def _draw_mask(variant, lengths, rng, longest):
    if variant.is_cross:
        return {"queries": tuple(draw_size(rng, longest) for _ in lengths)}
    reach = max(*lengths, 4)

    def sometimes(largest):
        return draw_size(rng, largest) if rng.choice((False, True)) else 0

    def draw_targets():
        return tuple(draw_size(rng, length // rng.choice((2, 1))) for length in lengths)

    mask = {"targets": draw_targets() if rng.choice((False, True, True)) else None}
    if variant.masks == "causal":
        return mask

    mask |= {"causal": rng.choice((True, True, False)), "window": sometimes(reach // 2), "full_rows": sometimes(reach)}
    if variant.context_per_sequence:
        mask["context"] = tuple(sometimes(length // rng.choice((3, 1)) + 1) for length in lengths)
    else:
        mask["context"] = sometimes(reach // rng.choice((3, 1)))
    # Each class of masks always uses a feature of its own, since a simpler mask selects a simpler kernel.
    needs_window = mask["causal"] and not mask["context"]
    if variant.masks == "groups":
        uses = rng.choice(("groups", "prefix", "both"))
        if uses != "prefix":
            mask |= {"targets": draw_targets(), "group_size": draw_size(rng, reach // 2, smallest=2)}
        if uses != "groups":
            mask["prefix"] = draw_size(rng, reach // rng.choice((3, 1)), smallest=1)
        needs_window = uses != "groups"
    if needs_window and not mask["window"]:
        mask["window"] = draw_size(rng, reach // 2, smallest=1)
    return mask


def cases(variant, **limits):
    """Hypothesis makes each of `draw_case`'s choices itself, so a failing case shrinks."""
    return st.randoms(use_true_random=False).map(partial(draw_case, variant, **limits))


def draw_variant(dtypes, with_score_terms, rng):
    def dim():
        return rng.randint(1, 256) if rng.choice((False, True)) else rng.choice((8, 16, 25, 50, 64, 128, 255, 256))

    def score_terms():
        return tuple(term for term in SCORE_TERMS if rng.choice((False, True))) or (rng.choice(SCORE_TERMS),)

    return Variant(
        dtype=rng.choice(dtypes),
        qk_dim=dim(),
        v_dim=dim(),
        masks=rng.choice(MASKS),
        scale=rng.choice(SCALES),
        layout=rng.choice(LAYOUTS),
        index_dtype=rng.choice((torch.int64, torch.int32)),
        queries_per_key=rng.choice((1, 1, 2)),
        context_per_sequence=rng.choice((False, True)),
        score_terms=score_terms() if with_score_terms else (),
    )


def as_cross(variant):
    terms = tuple(term for term in variant.score_terms if term != "position")
    return replace(variant, masks="cross", context_per_sequence=False, score_terms=terms)


def any_variant(dtypes, with_score_terms=False):
    """Every combination, for backends that compile nothing."""
    return st.randoms(use_true_random=False).map(partial(draw_variant, dtypes, with_score_terms))
