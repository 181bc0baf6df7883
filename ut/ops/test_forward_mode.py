"""Derivatives that the ops cannot give are refused, never zero."""

import pytest
import torch
from torch.autograd import forward_ad

from hstu_ops import HSTUConfig, HSTUStack, hstu_mha
from ut.support.backends import DEVICE, PORTABLE

OFFSETS = torch.tensor([0, 5, 12], device=DEVICE)


def attention(kernel):
    return lambda x: hstu_mha(12, 0.25, *[x[:, None]] * 3, OFFSETS, kernel=kernel)


def stack(kernel):
    module = HSTUStack(HSTUConfig(16, 1, 16, 16, 12), kernel=kernel).to(DEVICE)
    return lambda x: module(x, seq_offsets=OFFSETS)


def by_dual_tensor(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


def by_jvp(function, x):
    torch.func.jvp(function, (x,), (x,))


def by_func_grad(function, x):
    torch.func.grad(lambda x: function(x).sum())(x)


@pytest.mark.parametrize("kernel", ["pytorch", "triton"] if PORTABLE else ["pytorch"])
@pytest.mark.parametrize("build", [attention, stack])
@pytest.mark.parametrize("differentiate", [by_dual_tensor, by_jvp, by_func_grad])
def test_it_is_an_error(differentiate, build, kernel):
    with pytest.raises(RuntimeError, match=r"forward[- ]mode|functorch|torch\.func"):
        differentiate(build(kernel), torch.randn(12, 16, device=DEVICE))
