"""Small calls, for the tests of how the ops behave inside PyTorch."""

import torch

from hstu_ops import RelativeBias, hstu_mha
from ut.support.backends import DEVICE

HEADS, DIM = 2, 16


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def batch(*lengths, dtype=torch.float32):
    """q, k, v and seq_offsets."""
    return *(leaf(sum(lengths), HEADS, DIM, dtype=dtype) for _ in range(3)), indices(0, *lengths).cumsum(0)


def every_option(rows):
    return {
        "num_targets": indices(2, 3),
        "contextual_seq_len": indices(1, 2),
        "max_attn_len": 3,
        "global_prefix_len": 1,
        "target_group_size": 2,
        "attn_scale": leaf(rows),
        "relative_bias": RelativeBias(leaf(HEADS, 7), leaf(1, 9), torch.arange(rows, device=DEVICE) ** 2),
        "attn_bias": leaf(1, HEADS, 9, 9),
        "attn_mask": torch.rand(2, 1, 9, 9, device=DEVICE) > 0.2,
    }


def with_grads(out, *leaves):
    return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def attend(q, k, v, offsets, **options):
    return hstu_mha(8, 0.5, q, k, v, offsets, deterministic=True, **options)
