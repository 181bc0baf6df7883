"""The tiles that the kernels visit, against the reference's mask. Each lane of one small kernel takes a case."""

import random

import pytest
import torch

from hstu_ops._reference import reference_mask
from ut.support.backends import DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from hstu_ops._kernels.masks.hstu import GENERAL, MaskParams, mask_of  # noqa: E402
from hstu_ops._kernels.masks.runs import block_at, count_steps, key_blocks, needs_mask, query_blocks  # noqa: E402
from hstu_ops._kernels.schedule.table import Tile  # noqa: E402

CASES = 2048
LONGEST = 48
SKIPPED, MASKED, CLEAR = 0, 1, 2


@triton.jit
def _mark_visits(cases, marks, KEYS: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, TILES: tl.constexpr):
    lane = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    at = cases + lane * 9
    length = tl.load(at)
    tile = Tile(0, length, length - tl.load(at + 1), tl.load(at + 2), 0, length, 0, 0, 0)
    params = MaskParams(tl.load(at + 3), tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7))
    mask = mask_of(tile, params, GENERAL)
    row = tl.load(at + 8)
    blocks = key_blocks(mask, row, ROWS, BLOCK_N) if KEYS else query_blocks(mask, row, 0, ROWS, BLOCK_N)
    for step in range(TILES):
        visited = block_at(blocks, step)
        tl.atomic_add(
            marks + lane * TILES + visited, tl.where(needs_mask(blocks, visited), 1, 2), step < count_steps(blocks)
        )


def draw(rng, rows):
    length = rng.randint(1, LONGEST)
    targets, context, window, full_rows, prefix = (
        rng.choice([0, rng.randint(0, most)]) for most in (length, 14, 20, 30, 14)
    )
    row = rng.randrange(0, length, rows)
    return (
        length,
        targets,
        context,
        rng.randint(0, 1),
        window,
        full_rows,
        prefix,
        rng.choice([1, rng.randint(1, 14)]),
        row,
    )


@pytest.mark.parametrize("keys", [True, False], ids=["keys", "queries"])
@pytest.mark.parametrize(("rows", "step"), [(4, 4), (8, 4), (4, 8)])
def test_runs_cover_the_visible_blocks_and_mask_the_edges(keys, rows, step):
    rng = random.Random(rows * step + keys)
    cases = [draw(rng, rows) for _ in range(CASES)]
    marks = torch.zeros(CASES, LONGEST // step, dtype=torch.int32, device=DEVICE)
    table = torch.tensor(cases, dtype=torch.int32, device=DEVICE)
    _mark_visits[(CASES // 1024,)](table, marks, keys, rows, step, LONGEST // step)

    for case, marked in zip(cases, marks.tolist(), strict=True):
        length, targets, context, causal, window, full_rows, prefix, group, row = case
        mask = reference_mask(
            length,
            num_targets=targets,
            contextual_seq_len=context,
            causal=bool(causal),
            max_attn_len=window,
            min_full_attn_seq_len=full_rows,
            global_prefix_len=prefix,
            target_group_size=group,
        )
        tiles = (mask if keys else mask.T)[row : row + rows].split(step, dim=1)
        assert not any(marked[len(tiles) :]), case
        for tile, mark in zip(tiles, marked, strict=False):
            assert (mark != SKIPPED) == bool(tile.any()), (case, marked)
            assert mark != CLEAR or tile.all(), (case, marked)
        if causal and not (window or context or prefix or targets) and group == 1:
            assert marked.count(MASKED) <= max(rows // step, 1), (case, marked)
