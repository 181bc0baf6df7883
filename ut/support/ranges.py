"""Draws `key_ranges` in the shapes that lead the kernels down different paths."""

import random

import torch

PATTERNS = ("scattered", "sessions", "aligned", "near_edges", "sliding", "extreme", "empty")
# 2**32 + 3 leaves the low half of an int64 in range. Each is clamped to the index dtype.
_EXTREMES = (-(2**63), -(2**32) + 3, -(2**31), -1, 0, 5, 2**16, 2**30, 2**31 - 1, 2**31, 2**32 + 3, 2**63 - 1)


def draw_ranges(case, query_offsets, rows):
    """[rows, R, 2], with extreme values in padding rows. Without a pattern in the case, each sequence draws its own."""
    count, dtype = case.variant.ranges, case.variant.index_dtype
    rng, generator = random.Random(case.seed), torch.Generator().manual_seed(case.seed)
    ranges = _draw("extreme", rows * count, 0, 1, rng, generator).view(rows, count, 2)
    for start, stop, keys in zip(query_offsets, query_offsets[1:], case.lengths, strict=False):
        common = case.pattern or rng.choice((None, rng.choice(PATTERNS[:-1])))
        for slot in range(count):
            pattern = common or rng.choice(PATTERNS)
            ranges[start:stop, slot] = _draw(pattern, stop - start, keys, count, rng, generator)
    return ranges.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _draw(pattern, queries, keys, count, rng, generator):
    """One range for each query. More ranges make each narrower, or together they would hide nothing."""

    def below(limit, size=queries):
        return torch.randint(limit, (size,), generator=generator)

    row, width = torch.arange(queries), keys // count + 2
    if pattern == "extreme":
        return torch.tensor(_EXTREMES)[below(len(_EXTREMES), 2 * queries)].view(queries, 2)
    if pattern == "scattered":
        start = below(keys + 16) - 8
        stop = start + below(width + 4) - 4
    elif pattern == "empty":
        start = below(keys + 1)
        stop = start - below(3)
    elif pattern == "sliding":
        start = row - rng.randint(0, width) + rng.choice((0, keys - queries))
        stop = start + rng.randint(1, width)
    elif pattern == "sessions":
        cuts = torch.cat([below(keys + 1, rng.randint(1, 3 * count)), torch.tensor([0, keys + 1])]).sort().values
        session = torch.bucketize(row * keys // max(queries, 1), cuts, right=True)
        start, stop = cuts[session - 1], cuts[session]
    else:  # whole blocks, alike for a block of rows: all are full or hidden, unless an end is off by one
        block = row // rng.choice((64, 128))
        start = 64 * below(keys // 64 + 1)[block]
        stop = start + 64 * below(width // 64 + 3)[block]
        if pattern == "near_edges":
            is_moved = below(rng.choice((1, 100))) == 0
            start, stop = (end + is_moved * (below(3)[block] - 1) for end in (start, stop))
    return torch.stack([start, stop], 1)
