"""Which backend serves a call on a GPU, and what is said when a slower one does. The GPU and kernels are stand-ins."""

import re
import warnings
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from hstu_ops import _dispatch, _kernels, record_backends
from hstu_ops._call import Batch, Call, Mask, Score
from ut.support.backends import hopper_import_obstacle
from ut.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error")


def backend(refusal=None, is_faster=True):
    return SimpleNamespace(refusal=lambda call, backward: refusal, is_faster=lambda call, backward: is_faster)


@pytest.fixture
def select(monkeypatch):
    """Selects twice, so that a repeated warning shows. Gives the backend's name and the warnings."""

    def run(kernel="auto", enable_tma=None, dtype=torch.bfloat16, capability=(9, 0), **backends):
        monkeypatch.setattr(_kernels, "load", lambda name: backends.get(name, backend()))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        call = SimpleNamespace(q=SimpleNamespace(is_cuda=True, dtype=dtype, get_device=int), enable_tma=enable_tma)
        with record_backends() as served, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                _dispatch._select(call, kernel, False)
        return served[0][1], [str(warning.message) for warning in caught]

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(_dispatch, "_warned", set())
    monkeypatch.setattr(_dispatch, "_hopper_for", _dispatch._hopper_for.__wrapped__)
    return run


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({}, "hopper"),
        ({"capability": (8, 0)}, "triton"),
        ({"enable_tma": False}, "triton"),
        ({"hopper": backend("no")}, "triton"),
        ({"hopper": backend(is_faster=False)}, "triton"),
        ({"hopper": backend(is_faster=False), "kernel": "hopper"}, "hopper"),
        ({"hopper": backend("no"), "triton": backend("no"), "dtype": torch.float64}, "pytorch"),
    ],
)
def test_silent_choices(select, situation, expected):
    assert select(**situation) == (expected, [])


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({"hopper": "the cause"}, "triton"),
        ({"hopper": backend("no"), "triton": backend("the cause")}, "pytorch"),
        ({"hopper": "the cause", "triton": "the cause"}, "pytorch"),
    ],
)
def test_a_slower_path_warns_once_with_its_cause(select, situation, expected):
    name, (message,) = select(**situation)
    assert name == expected and message.endswith("the cause")


@pytest.mark.parametrize(
    ("situation", "cause"),
    [({"hopper": "too old"}, "too old"), ({"hopper": backend("too wide")}, "too wide"), ({"enable_tma": False}, "TMA")],
)
def test_a_named_kernel_that_cannot_serve_says_why(select, situation, cause):
    with pytest.raises(ValueError, match=f"kernel='hopper' cannot run this forward pass: .*{cause}"):
        select(kernel="hopper", **situation)


TERMS = {
    "Position": {"position_bias": torch.zeros(1)},
    "Position and time": {"position_bias": torch.zeros(1), "time_bias": torch.zeros(1)},
    "Dropout": {"dropout_pr": 0.1},
    "`attn_bias`": {"attn_bias": torch.zeros(1)},
    "`attn_mask`": {"attn_mask": torch.zeros(1)},
}


def measured_times(width, term, backward):
    """The Hopper and the portable cell of the table in docs/scoring.md. The one that auto takes is bold."""
    (cells,) = re.findall(rf"^\| {width} \| {term} \|(.*)\|$", (ROOT / "docs" / "scoring.md").read_text(), re.MULTILINE)
    return [cell.strip() for cell in cells.split("|")][2 * backward :][:2]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_terms_go_to_hopper_where_it_was_measured_faster(width, term, backward):
    if obstacle := hopper_import_obstacle():
        pytest.skip(obstacle)
    x = torch.zeros(4, 2, width, dtype=torch.bfloat16)
    call = Call(x, x, x, 1.0, 4, None, Batch(torch.tensor([0, 4])), Mask(), Score(**TERMS[term]))
    hopper, portable = measured_times(width, term, backward)
    is_faster = import_module("hstu_ops._kernels.hopper").is_faster(call, backward)
    taken, other = (hopper, portable) if is_faster else (portable, hopper)
    assert float(taken.strip("*")) <= 1.02 * float(other.strip("*")), "auto takes the slower kernel"
    assert taken.startswith("**")
