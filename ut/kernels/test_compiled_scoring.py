"""Biases, dense masks and grouped heads inside functions that `torch.compile` takes whole."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from hstu_ops import hstu_mha
from ut.support.backends import DEVICE, ON_GPU, PYTORCH, on_variants
from ut.support.harness import differentiate
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_nearly_equal
from ut.support.variants import HALF_CAUSAL, WINDOW

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def forget_compiled_functions():
    yield
    torch.compiler.reset()


def assert_same_results(compiled, eager, inputs):
    expected = differentiate(eager, inputs)
    for name, result in differentiate(compiled, inputs).items():
        assert_nearly_equal(result, expected[name])


@pytest.mark.usefixtures("release_gpu_memory")
@on_variants([replace(HALF_CAUSAL, dtype=torch.bfloat16)])
@pytest.mark.parametrize("mode", ["default", "max-autotune"] if ON_GPU else ["default"])
def test_bias_computed_with_its_heads_last(backend, variant, mode):
    def attend(attn_bias, **keywords):
        return hstu_mha(attn_bias=(attn_bias * 2).permute(0, 3, 1, 2), **keywords)

    batch, heads, length = (100, 12, 128) if ON_GPU else (2, 3, 16)
    inputs = make_inputs(Case(variant, (length,) * batch, kv_heads=heads)) | backend.keywords
    torch.manual_seed(0)
    inputs["attn_bias"] = torch.randn(batch, length, length, heads, dtype=variant.dtype, device=DEVICE)
    if backend == PYTORCH and mode == "max-autotune":
        mode = "max-autotune-no-cudagraphs"  # it reads the lengths on the host
    # On the CPU, Inductor would need a C++ compiler.
    compiled = torch.compile(attend, fullgraph=True, **({"mode": mode} if ON_GPU else {"backend": "aot_eager"}))
    for _ in range(3 if mode == "max-autotune" else 1):  # a warm-up, a capture and a replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_results(compiled, attend, inputs)


@on_variants([HALF_CAUSAL])
def test_mask_computed_from_the_input_needs_no_recompile(backend, variant):
    def attend(topics, **keywords):
        return hstu_mha(attn_mask=(topics[:, :, None] == topics[:, None, :])[:, None], **keywords)

    length = 2048 if ON_GPU else 32
    inputs = make_inputs(Case(variant, (length, length - 5, 17, length), kv_heads=1)) | backend.keywords
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.manual_seed(0)
    for call in range(2):
        topics = torch.randint(3, (4, length), device=DEVICE)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            assert_same_results(compiled, attend, inputs | {"topics": topics})


class Block(nn.Module):
    """RMS norm, rotary embedding, 16 query heads on 2 key heads of 128, and SwiGLU."""

    WIDTH = 64

    def __init__(self, keywords):
        super().__init__()
        self.keywords = keywords
        self.attention_norm, self.mlp_norm = nn.RMSNorm(self.WIDTH), nn.RMSNorm(self.WIDTH)
        self.qkv, self.out = nn.Linear(self.WIDTH, 20 * 128), nn.Linear(16 * 128, self.WIDTH)
        self.up, self.down = nn.Linear(self.WIDTH, 4 * self.WIDTH), nn.Linear(2 * self.WIDTH, self.WIDTH)

    def forward(self, x, offsets, cos, sin):
        def rotate(heads):
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)

        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (20, 128)).split([16, 2, 2], dim=1)
        attended = hstu_mha(5, 128**-0.5, rotate(q), rotate(k), v, offsets, causal=False, **self.keywords)
        x = x + self.out(attended.flatten(1))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * value)


@pytest.mark.slow
@on_variants([replace(WINDOW, gpu_only=True), *[replace(WINDOW, dtype=torch.float32)] * (not ON_GPU)])
def test_four_blocks_with_grouped_heads_on_five_rows(backend, variant):
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block(backend.keywords) for _ in range(4)).to(DEVICE, variant.dtype)
    token, rows, dout = (torch.randn(count, Block.WIDTH).to(DEVICE, variant.dtype) for count in (1, 4, 5))
    angles = torch.arange(5.0)[:, None, None] * 10000 ** -torch.linspace(0, 1, 64)
    cos, sin = (each.to(DEVICE, variant.dtype) for each in (angles.cos(), angles.sin()))
    offsets = torch.tensor([0, 5], device=DEVICE)
    leaves = [token.requires_grad_(), blocks[0].qkv.weight]

    def model(rows):
        x = torch.cat([token, rows])
        for block in blocks:
            x = block(x, offsets, cos, sin)
        return x

    def output_and_gradients(function):
        out = function(rows)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(output_and_gradients(compiled), output_and_gradients(model), strict=True):
        # Tracing decomposes the norm, which moves a few roundings in each block.
        assert (actual - expected).float().norm() <= 8 * torch.finfo(variant.dtype).eps * expected.float().norm()
