"""Every entry of the shipped tables of tile sizes gives the right results."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from ut.support.backends import HOPPER, ON_GPU, POINTERS, TMA, needs_gpu, on_backends
from ut.support.inputs import Case
from ut.support.tolerance import check
from ut.support.variants import RELATIVE, Variant

triton = pytest.importorskip("triton")
tuning = import_module("hstu_ops._kernels.portable.tuning")
pytestmark = [pytest.mark.compiles, pytest.mark.sanitizer]


def shared_memory_bytes():
    """As Triton sees it, which `--as-gpu` changes."""
    return triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())["max_shared_mem"]


def check_width(backend, variant, width, **options):
    variant = backend.adapt(replace(variant, qk_dim=width, v_dim=width))
    check(backend, Case(variant, (600, 257) if ON_GPU else (131, 9), targets=(20, 1), padding=(0, 3), **options))


@pytest.mark.parametrize("forward_key", [key for key in tuning.TUNED if "forward" in key])
@pytest.mark.usefixtures("fresh_plans")
def test_tuned_portable_configs(forward_key, monkeypatch):
    """Forced, so that any GPU with the shared memory for them, and the interpreter, runs another GPU's entries."""
    gpu, _, _, width, loads = forward_key.split()
    if ON_GPU and torch.cuda.get_device_capability() < divmod(int(gpu.removeprefix("sm_")), 10):
        pytest.skip(f"tuned for {gpu}")
    if ON_GPU and width == "256" and shared_memory_bytes() < 208 << 10:
        pytest.skip("needs more shared memory")
    if loads == "tma" and TMA.obstacle:
        pytest.skip(TMA.obstacle)
    keys = [forward_key, forward_key.replace("forward", "backward")]
    monkeypatch.setattr(tuning, "config_for", lambda *_: tuning.Config(*tuning.TUNED[keys.pop(0)]))
    check_width(TMA if loads == "tma" else POINTERS, Variant(torch.bfloat16, 0, 0), int(width))
    assert not keys


def test_every_tuned_backward_has_its_forward():
    assert {key.replace("backward", "forward") for key in tuning.TUNED} <= tuning.TUNED.keys()


@needs_gpu
@on_backends([TMA, HOPPER])
@pytest.mark.parametrize("terms", [("position",), ("position", "time")], ids="-".join)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_scoring_configs(backend, terms, width):
    check_width(backend, replace(RELATIVE, score_terms=terms), width)


@on_backends([HOPPER])
@pytest.mark.parametrize("max_seq_len", [1, 2**20], ids=["short", "long"])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_hopper_configs(backend, width, max_seq_len):
    check_width(backend, Variant(torch.bfloat16, 0, 0), width, max_seq_len=max_seq_len)
