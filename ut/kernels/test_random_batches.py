"""Many seeded batches, in shards that spread over the cores.

pytest ut/test_random_batches.py -n auto -k hopper --random-batches 1000
"""

import random

from ut.support.strategies import draw_case
from ut.support.tolerance import check
from ut.support.variants import VARIANTS

MOST_SHARDS = 56


def pytest_generate_tests(metafunc):
    batches = range(metafunc.config.getoption("random_batches"))
    shards = [batches[first::MOST_SHARDS] for first in batches[:MOST_SHARDS]]
    metafunc.parametrize("batch_numbers", shards, ids=lambda shard: f"shard{shard[0]}")


def test_random_batch(backend, batch_numbers, request):
    variants = [variant for variant in VARIANTS if backend.serves(variant)]
    variant = backend.adapt(variants[batch_numbers[0] % len(variants)])  # one for each shard, to compile it once
    for number in batch_numbers:
        rng = random.Random(f"{request.config.getoption('random_batches_seed')}/{number}")
        # Now and then, more tiles than the GPU has processors, so that each takes several in turn.
        crowded = number % 23 == 22 and not backend.is_interpreted
        check(backend, draw_case(variant, rng, most_sequences=64) if crowded else draw_case(variant, rng))
