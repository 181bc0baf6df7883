"""On each backend, the ops agree with their schemas, their fakes and their compiled forms."""

import pytest
import torch

from hstu_ops import record_backends
from ut.support.backends import DEVICE, PYTORCH
from ut.support.small_calls import DIM, HEADS, batch, indices, leaf

ops = torch.ops.hstu_ops
pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore:.*TMA")]


def arguments(backend, kind):
    """The ops' arguments: the leading ones by position, and the others by name."""
    torch.manual_seed(0)
    dtype = torch.float32 if backend == PYTORCH else torch.float16
    q, k, v, offsets = batch(5, 9, dtype=dtype)
    named = {"backend": backend.kernel, "enable_tma": backend.enable_tma, "deterministic": True}
    if kind == "every_option":
        named |= {
            "num_targets": indices(2, 3),
            "context_lens": indices(1, 2),
            "max_attn_len": 3,
            "global_prefix_len": 1,
            "target_group_size": 2,
            "attn_scale": leaf(14),
            "position_bias": leaf(HEADS, 7),
            "time_bias": leaf(1, 9),
            "key_times": torch.arange(14, device=DEVICE) ** 2,
            "attn_bias": leaf(2, HEADS, 16, 16, dtype=dtype),
            "attn_mask": torch.rand(2, 1, 16, 16, device=DEVICE) > 0.2,
            "dropout_pr": 0.25,
            "dropout_seed": indices(3, 4).int(),
        }
    elif kind in ("delta", "paged"):
        q, named["is_delta"] = leaf(4, HEADS, DIM, dtype=dtype), True
    if kind == "paged":
        k, v = (leaf(2, 16, HEADS, DIM, dtype=dtype) for _ in range(2))
        named |= {"page_ids": indices(1, 0), "page_offsets": indices(0, 1, 2)}
    return (8, 0.5, q, k, v, offsets), named


def detached(leading, named):
    def detach(value):
        return value.detach() if torch.is_tensor(value) else value

    return tuple(map(detach, leading)), {name: detach(value) for name, value in named.items()}


def assert_passes_on(backend, op, leading, named):
    with record_backends() as served:
        assert set(torch.library.opcheck(op, leading, named).values()) == {"SUCCESS"}
    # In fp16, a scale's gradient needs an fp32 output, which only the portable kernels write.
    scale = named.get("attn_scale")
    is_widened = backend.kernel == "hopper" and op is ops.mha.default and scale is not None and scale.requires_grad
    assert {kernel for _, kernel in served} == {backend.kernel, *["triton"] * is_widened}


@pytest.mark.parametrize("kind", ["plain", "every_option", "delta", "paged"])
def test_forward(backend, kind):
    if backend.is_interpreted and backend.enable_tma and kind != "plain":
        pytest.skip("slow in the interpreter, where the pointer loads cover it")
    given = arguments(backend, kind)
    assert_passes_on(backend, ops.mha.default, *(detached(*given) if kind == "paged" else given))


@pytest.mark.parametrize("into_buffer", [False, True])
def test_backward(backend, into_buffer):
    kind = "plain" if backend.is_interpreted else "every_option"  # the interpreter is slow
    leading, named = detached(*arguments(backend, kind))
    q = leading[2]
    leading = (torch.randn_like(q), [kind != "plain"] * 3, *leading)
    if into_buffer:
        leading = (q.new_zeros(14, 3 * HEADS * DIM), [64, 0, 32], *leading)
    assert_passes_on(backend, (ops.mha_backward_into if into_buffer else ops.mha_backward).default, leading, named)


def test_build_schedule():
    # A table has entries that nothing writes or reads, so two of them cannot be compared.
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(ops.build_schedule.default, (indices(0, 5, 14), 14), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
