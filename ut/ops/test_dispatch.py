"""Which backend serves a call on a GPU, and what is said when a slower one does. The GPU and kernels are stand-ins."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from hstu_ops import _dispatch, _kernels, record_backends
from hstu_ops._call import Batch, Call, Mask, Score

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


@pytest.mark.parametrize(
    ("term", "forward_widths", "backward_widths"),
    [
        ("position_bias", [128, 256], [64, 128, 256]),
        ("time_bias", [128, 256], [256]),
        ("dropout_pr", [128, 256], [128, 256]),
        ("attn_bias", [256], [128, 256]),
        ("attn_mask", [256], [128, 256]),
    ],
)
def test_terms_go_to_hopper_where_it_was_measured_faster(term, forward_widths, backward_widths):
    hopper = pytest.importorskip("hstu_ops._kernels.hopper", exc_type=ImportError)
    score = Score(**{term: 0.1 if term == "dropout_pr" else torch.zeros(1)})

    def widths(backward):
        inputs = [torch.zeros(4, 2, width, dtype=torch.bfloat16) for width in (64, 128, 256)]
        calls = [Call(x, x, x, 1.0, 4, None, Batch(torch.tensor([0, 4])), Mask(), score) for x in inputs]
        return [call.q.shape[2] for call in calls if hopper.is_faster(call, backward)]

    assert (widths(False), widths(True)) == (forward_widths, backward_widths)
