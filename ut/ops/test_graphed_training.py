"""The recipe of docs/training.md trains as eager steps on unpadded batches do."""

import copy
import re
from types import SimpleNamespace

import pytest
import torch

from hstu_ops import HSTUConfig
from ut.support.backends import DEVICE, ON_GPU, needs_gpu
from ut.support.paths import ROOT

DIM = 128 if ON_GPU else 8
CONFIG = HSTUConfig(2 * DIM, 2, DIM, DIM, max_seq_len=512, num_layers=2, output_dropout_ratio=0.0)
# Each size is first seen, and then replayed after another.
LENGTHS = [[90, 30], [200, 5, 170], [7, 0, 7, 100], [600, 1], [300], [32] * 8, [400, 400, 9], [1, 1]]


@pytest.fixture(scope="module")
def recipe():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL | re.MULTILINE)
    names = {"__name__": "recipe"}
    exec("\n".join(block for block in blocks if "cuda()" not in block), names)
    return SimpleNamespace(**names)


def batch_of(lengths):
    x, labels = torch.randn(sum(lengths), 2 * DIM), torch.randint(100, (sum(lengths),))
    return x.to(DEVICE), labels.to(DEVICE), torch.tensor([0, *lengths], device=DEVICE).cumsum(0)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def assert_trains_like_eager_steps(recipe, make_optimizer, make_step, batches):
    torch.manual_seed(0)
    model = recipe.Model(CONFIG, 100).to(DEVICE)
    eager, initial = copy.deepcopy(model), weights_of(model)
    step, optimizer = make_step(model, make_optimizer(model.parameters())), make_optimizer(eager.parameters())
    batches = list(map(batch_of, batches))
    losses = [step(*batch) for batch in batches]
    expected = [recipe.train_step(eager, optimizer, batch) for batch in batches]
    # Padding changes the order of the sums over rows, whose results are rounded to bf16.
    torch.testing.assert_close(losses, expected, rtol=5e-3, atol=0)
    assert (weights_of(model) - weights_of(eager)).norm() < 0.03 * (weights_of(eager) - initial).norm()
    return step


def test_padding_changes_no_step(recipe):
    def padded(model, optimizer):
        return lambda *batch: recipe.train_step(model, optimizer, recipe.pad(*batch))

    assert_trains_like_eager_steps(recipe, lambda weights: torch.optim.SGD(weights, 0.1), padded, LENGTHS[:2])
    with pytest.raises(ValueError, match="at most 1024 rows and 8 sequences"):
        recipe.pad(*batch_of([1] * 9))


@needs_gpu
@pytest.mark.compiles
def test_replays_train_like_eager_steps(recipe):
    def adam(weights):
        # With a smaller eps, rounding would decide the sign of whole steps where a gradient is near 0.
        return torch.optim.AdamW(weights, eps=1e-3, fused=True, capturable=True)

    step = assert_trains_like_eager_steps(recipe, adam, recipe.GraphedSteps, LENGTHS)
    assert sorted(step.graphs) == list(recipe.ROWS)
