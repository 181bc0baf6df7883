"""Which backend serves a call on a GPU, and what is said when a slower one does. The GPU and kernels are stand-ins."""

import re
import warnings
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from hstu_ops._call import Call, Grads
from hstu_ops._kernels import registry
from hstu_ops._kernels.signature import Regime, Signature, Spec
from ut.support.backends import hopper_import_obstacle
from ut.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error")


def backend(refusal=None, is_faster=True):
    return SimpleNamespace(refusal=lambda signature: refusal, is_preferred=lambda signature: is_faster)


def signature_of(q, backward=False, dbias=None, **fields):
    grads = Grads(q, q, q, q, attn_bias=dbias) if backward else None
    return Signature(Call(None, 1.0, q, q, q, None, **fields), Regime(), grads)


@pytest.fixture
def select(monkeypatch):
    """Selects twice, so that a repeated warning shows. Gives the backend's name and the warnings."""

    def run(kernel="auto", enable_tma=None, dtype=torch.bfloat16, capability=(9, 0), device=None, **backends):
        unusable = backends["triton"] if isinstance(backends.get("triton"), str) else device
        monkeypatch.setattr(registry, "load", lambda name: backends.get(name, backend()))
        monkeypatch.setattr(registry, "device_refusal", lambda device: unusable)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        signature = signature_of(Spec(dtype, torch.device("cuda", 0), ()), backend=kernel, enable_tma=enable_tma)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                name, _ = registry.choose(signature)
        return name, [str(warning.message) for warning in caught]

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(registry, "_warned", set())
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
        ({"device": "the cause"}, "pytorch"),
    ],
)
def test_a_slower_path_warns_once_with_its_cause(select, situation, expected):
    name, (message,) = select(**situation)
    assert name == expected and message.endswith("the cause")


@pytest.mark.parametrize(
    ("situation", "cause"),
    [
        ({"hopper": "too old"}, "too old"),
        ({"hopper": backend("too wide")}, "too wide"),
        ({"device": "no GPU"}, "no GPU"),
    ],
)
def test_a_named_kernel_that_cannot_serve_says_why(select, situation, cause):
    with pytest.raises(ValueError, match=f"kernel='hopper' cannot run this forward pass: .*{cause}"):
        select(kernel="hopper", **situation)


TERMS = {
    "Position": {"position_bias": torch.zeros(1)},
    "Position and time": {"position_bias": torch.zeros(1), "time_bias": torch.zeros(1)},
    "Dropout": {"dropout_pr": 0.1},
    "`attn_bias`": {"attn_bias": torch.zeros(1), "dbias": torch.zeros(1)},
    "Frozen `attn_bias`": {"attn_bias": torch.zeros(1)},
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
    signature = signature_of(Spec(torch.bfloat16, "cuda", (None, 2, width)).packed(), backward, **TERMS[term])
    hopper, portable = measured_times(width, term, backward)
    is_faster = import_module("hstu_ops._kernels.hopper").is_preferred(signature)
    taken, other = (hopper, portable) if is_faster else (portable, hopper)
    assert float(taken.strip("*")) <= 1.02 * float(other.strip("*")), "auto takes the slower kernel"
    assert taken.startswith("**")


def test_the_hopper_kernels_refuse_pointer_loads():
    if obstacle := hopper_import_obstacle():
        pytest.skip(obstacle)
    signature = signature_of(Spec(torch.bfloat16, "cuda", (None, 2, 64)).packed(), enable_tma=False)
    assert "enable_tma is False" in import_module("hstu_ops._kernels.hopper").refusal(signature)
