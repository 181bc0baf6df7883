"""Plans a worker's stints. A stint keeps to one backend and one variant, so that many examples share its compiles."""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import torch

from ut.fuzz.draws import CALLS, attention_draws, cache_draws, fp8_layer_draws
from ut.support import fp8_layers
from ut.support.backends import BACKENDS, HOPPER, KERNELS, ON_GPU, PORTABLE, PYTORCH, TMA, Backend, runnable
from ut.support.eight_bit_variants import E4M3, E4M3_CAUSAL, IN_E4M3, ON_SCALED_PAGES
from ut.support.fp8_reference import HAS_FP8
from ut.support.serving import APPENDABLE
from ut.support.strategies import as_cross, draw_variant
from ut.support.variants import (
    CROSSED,
    DELTA_FORWARD_ONLY,
    DELTA_WITH_BACKWARD,
    DENSE_BIAS,
    EVERY_TERM,
    EVERY_TERM_IN_HALF,
    PAGE_SIZES,
    PAGED,
    RELATIVE,
    THREE_RANGES,
    VARIANTS,
    WITH_RANGES,
)

SHARED_VARIANTS = [*VARIANTS, RELATIVE, DENSE_BIAS, EVERY_TERM, EVERY_TERM_IN_HALF, *IN_E4M3, E4M3_CAUSAL]
SHARED_VARIANTS += 3 * [*WITH_RANGES, *CROSSED, *PAGED]  # which have the most geometry to get wrong
SHARED_CALLS = {
    "delta": [*DELTA_WITH_BACKWARD, *DELTA_FORWARD_ONLY, E4M3_CAUSAL],
    "delta_backward": DELTA_WITH_BACKWARD,
    "paged": [*PAGED, E4M3_CAUSAL],
    "fbgemm": PAGED,
    "scaled_pages": ON_SCALED_PAGES,
    "targets_apart": PAGED,
}
# A stack names only a kernel. Under auto, a GPU serves the production shape, with the Hopper kernels where it has them.
STACK_BACKENDS = [PYTORCH, *[Backend("triton", "triton")] * bool(PORTABLE), *[Backend("auto", "auto")] * ON_GPU]


class Stint(NamedTuple):
    backend: Backend
    draws: dict  # for each property, the strategy of its arguments after the backend
    examples: int
    seed: int


def stints(options, worker):
    """Endless. Workers start at different places of one rota, so that a short run still covers every backend."""
    rota = _rota(options)
    rng = random.Random(f"{options.seed}/{worker}")
    for turn in itertools.count(worker):
        plan, backend = rota[turn % len(rota)]
        draws = plan(backend, rng, options.shared_variants)
        draws = {check: draw for check, draw in draws.items() if _is_wanted(check.__name__, options.properties)}
        compiles = ON_GPU and backend != PYTORCH
        examples = (60 if compiles else 8) if plan is _cache else (400 if compiles else 24)
        if compiles and options.shared_variants:  # their kernels only need loading, so more of them get a turn
            examples //= 5
        if draws:
            yield Stint(backend, draws, examples, rng.getrandbits(64))


def _rota(options):
    rota = [(_attention, backend) for backend in runnable([*BACKENDS, *KERNELS * 3 * ON_GPU])]
    rota += [(_cache, backend) for backend in STACK_BACKENDS]
    rota += [(_fp8_layer, STACK_BACKENDS[-1])] * HAS_FP8
    every_draw = {
        _attention: attention_draws(THREE_RANGES, 16, False) | attention_draws(E4M3_CAUSAL, 16, False),
        _cache: cache_draws("window", 4, 1),
        _fp8_layer: fp8_layer_draws("padded"),
    }
    names = {plan: [check.__name__ for check in draws] for plan, draws in every_draw.items()}
    for option, known in (
        ("backends", sorted({backend.name for _, backend in rota})),
        ("properties", [name for each in names.values() for name in each]),
    ):
        if unknown := [name for name in getattr(options, option) or () if name not in known]:
            raise UnknownChoice(f"--{option} takes {', '.join(known)} on this machine, got {', '.join(unknown)}")
    rota = [
        (plan, backend)
        for plan, backend in rota
        if _is_wanted(backend.name, options.backends) and any(_is_wanted(n, options.properties) for n in names[plan])
    ]
    if not rota:
        raise UnknownChoice("none of those properties runs on those backends")
    return rota


class UnknownChoice(Exception):
    pass


def _is_wanted(name, wanted):
    return wanted is None or name in wanted


def _attention(backend, rng, shared):
    if shared:
        variant = rng.choice([variant for variant in SHARED_VARIANTS if backend.serves(variant)])
        calls = frozenset(call for call, variants in SHARED_CALLS.items() if variant in variants)
        return attention_draws(backend.adapt(variant), PAGE_SIZES.get(variant.masks), deterministic=False, calls=calls)
    page_size = rng.choice((16, 32, 48, 64, 128, 256) if backend == HOPPER else (1, 7, 16, 24, 64, 256))
    variant = backend.adapt(_new_variant(backend, rng))
    may_be_refused = backend == HOPPER and "attn_bias" in variant.score_terms
    refused = {"targets_apart": variant.score_terms, "scaled_pages": (variant.qk_dim | variant.v_dim) % 16}
    calls = frozenset(call for call in CALLS if not (backend == HOPPER and refused.get(call)))
    return attention_draws(variant, page_size, rng.random() < 0.3 and not may_be_refused, calls)


def _cache(backend, rng, shared):
    most_steps = 6 if backend.is_interpreted else 16
    if backend.kernel == "auto":
        return cache_draws("production", 64 if shared else rng.choice((16, 64, 128)), most_steps)
    if shared and backend != PYTORCH:
        return cache_draws("window", 4, most_steps)
    return cache_draws(rng.choice(list(APPENDABLE)), rng.choice((1, 3, 4, 16)), most_steps)


def _fp8_layer(backend, rng, shared):
    return fp8_layer_draws(rng.choice(list(fp8_layers.VARIANTS)))


def _new_variant(backend, rng):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64, E4M3]
    while True:
        variant = draw_variant(dtypes, rng.random() < 0.4, rng)
        variant = as_cross(variant) if rng.random() < 0.25 else variant
        variant = replace(variant, ranges=rng.randint(1, 8) if rng.random() < 0.4 else 0)
        if backend in (TMA, HOPPER):  # they take only whole dims, which few draws have
            unit = 16 if variant.dtype is E4M3 else rng.choice((8, 16))  # as int8 pages need
            variant = replace(variant, qk_dim=-(-variant.qk_dim // unit) * unit, v_dim=-(-variant.v_dim // unit) * unit)
        if backend.serves(variant):
            return variant
