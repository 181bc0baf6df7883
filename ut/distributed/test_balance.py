"""`balance` deals every sequence once, in parts of nearly equal work."""

import dataclasses
import itertools

import numpy
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hstu_ops import HSTUConfig, HSTUStack
from hstu_ops._reference import reference_mask
from hstu_ops.distributed import balance
from hstu_ops.distributed._work import visible_pairs, work_of
from ut.support.backends import DEVICE

CONFIG = HSTUConfig(512, 4, 128, 128, 8192, num_layers=4)


def skewed(seed, count=1024):
    return torch.from_numpy(numpy.random.RandomState(seed).lognormal(numpy.log(512), 1.2, count).clip(1, 8192)).long()


def assert_deals_each_once(parts, count, lengths):
    assert parts.dtype == torch.int64 and parts.shape == (count, len(lengths) // count)
    assert sorted(parts.flatten().tolist()) == list(range(len(lengths)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("config", [None, CONFIG, dataclasses.replace(CONFIG, max_attn_len=256)], ids=str)
def test_the_heaviest_of_16_parts_is_within_a_percent_of_the_mean(seed, config):
    lengths = skewed(seed)
    parts, work = balance(lengths, 16, config), work_of(lengths, config, None)
    assert_deals_each_once(parts, 16, lengths)
    assert work[parts].sum(1).max() <= 1.01 * work.sum() / 16 < work.view(16, -1).sum(1).max()


@pytest.mark.parametrize("seed", range(8))
def test_it_is_near_the_best_of_all_splits(seed):
    lengths = torch.randint(100, (10,), generator=torch.Generator().manual_seed(seed))
    work = lengths**2
    halves = work[torch.tensor(list(itertools.combinations(range(10), 5)))].sum(1)
    assert work[balance(lengths, 2)].sum(1).max() <= 1.03 * torch.maximum(halves, work.sum() - halves).min()


@pytest.mark.parametrize(
    ("lengths", "count"),
    [([], 3), ([0, 0, 0, 0], 2), ([5, 1, 9], 1), ([5, 1, 9], 3), ([2**30, 1, 1, 1], 2), (skewed(0, 4100) ** 2, 2)],
    ids=["none", "empty", "one part", "one each", "longest", "large parts"],
)
def test_edge_cases(lengths, count):
    assert_deals_each_once(balance(lengths, count), count, lengths)


def test_any_form_of_lengths_gives_the_same():
    lengths = skewed(0, 24)
    expected = balance(lengths, 4)
    assert balance(lengths.to(DEVICE), 4).device.type == DEVICE.type
    for form in lengths.tolist(), lengths.numpy(), lengths.to(DEVICE, torch.int16):
        assert torch.equal(balance(form, 4).cpu(), expected)


@pytest.mark.parametrize(
    "mask",
    [
        {},
        {"causal": False},
        {"contextual_seq_len": 8},
        {"max_attn_len": 30},
        {"max_attn_len": 30, "causal": False},
        {"max_attn_len": 30, "global_prefix_len": 20},
        {"max_attn_len": 30, "min_full_attn_seq_len": 50, "global_prefix_len": 20, "contextual_seq_len": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize(("history", "targets"), [(300, 0), (200, 150), (1000, 3)])
def test_the_estimate_follows_the_mask(mask, history, targets):
    exact = reference_mask(history + targets, num_targets=targets, **mask).sum()
    estimate = visible_pairs(dataclasses.replace(CONFIG, **mask), *torch.tensor([history, targets]).double())
    assert estimate / exact == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    "changes", [{}, {"gating": "product"}, {"truncate_after_layer": 1, "truncated_history_len": 5}]
)
def test_the_estimate_weighs_rows_and_pairs_as_the_flop_counter_does(changes):
    config = HSTUConfig(24, 2, 4, 8, 64, num_layers=3, causal=False, **changes)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        HSTUStack(config, kernel="pytorch")(torch.randn(40, 24), seq_offsets=torch.tensor([0, 40]))
    assert work_of([40], config, None).item() * 2 * 2 * (4 + 8) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2, 3], 2), ValueError, "3 sequences cannot form 2 parts"),
        (([1, 2], 0), ValueError, "parts must be at least 1"),
        (([1, 2], 2.0), TypeError, "parts"),
        (([1, -2], 2), ValueError, "lengths must lie in .* got -2"),
        (([1.0, 2.0], 2), TypeError, "lengths must be integers"),
        (([[1, 2]], 2), ValueError, "one entry for each sequence"),
        ((None, 2), TypeError, "lengths must be a tensor or a list"),
        (([1, 2], 2, "ml-1m.toml"), TypeError, "config must be an HSTUConfig"),
        (([1, 2], 2, None, [0, 1]), ValueError, "needs a config"),
        (([1, 2], 2, CONFIG, [2, 1]), ValueError, "at most that length"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        balance(*arguments)
