"""Samples reach the ranks that `balance` names and come back, and bad input raises on every rank."""

from functools import partial

import pytest
import torch

from hstu_ops.distributed import balance
from ut.support.exchange_ranks import GROUPS, SIZE, as_plain, batch_of, lengths_of
from ut.support.ranks import launch, results_in
from ut.support.shared import folder_filled_once

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module", params=GROUPS)
def ranks(request, tmp_path_factory):
    folder = folder_filled_once(tmp_path_factory, "exchange", partial(launch, "ut.support.exchange_ranks", world=4))
    everyone = results_in(folder, world=4)
    return [everyone[member][request.param] for member in GROUPS[request.param]]


def test_each_rank_gets_its_part_and_then_its_own_samples_again(ranks):
    lengths = torch.cat([lengths_of(rank) for rank in range(len(ranks))])
    parts = balance(lengths, len(ranks))
    for rank, results in enumerate(ranks):
        own = SIZE * rank + torch.arange(SIZE)
        assert torch.equal(results["parts"], parts) and not torch.equal(parts[rank], own)
        assert_equal(results["moved"], as_plain(batch_of(parts[rank], lengths[parts[rank]])))
        assert_equal(results["restored"], as_plain(batch_of(own, lengths[own])))
        assert_equal(results["gradient"], 3.0 * own)
        assert results["nothing"].shape == (0, 3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("size", "equally many sequences"),
        ("negative", "lengths must lie in"),
        ("rows", "batch['labels'] must be a dense tensor with a row for each of the 5 samples"),
        ("dtype", "torch.float32"),
        ("keys", "batch['b']"),
        ("scalar", "batch.task"),
        ("list", "would not follow their samples"),
        ("object", "batch['ids'] is a ndarray"),
        ("lengths", "that sum to its"),
        ("gradient", "with a gradient"),
    ],
)
def test_every_rank_names_one_ranks_fault(ranks, fault, message):
    assert all(message in results["errors"][fault] for results in ranks)
