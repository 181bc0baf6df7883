"""What the attention, the layer and the stack compute, on the PyTorch path and on the kernels."""

import dataclasses
import warnings

import pytest
import torch

from hstu_ops import HSTUAttention, HSTUConfig, HSTULayer, HSTUStack, RelativeBias, reference_hstu_mha
from ut.support.backends import DEVICE, ON_GPU, needs_gpu
from ut.support.layer_reference import (
    LAYER_KERNELS,
    SMALL,
    assert_close,
    expect,
    kept_factors,
    make_batch,
    make_stack,
    relative_errors,
    run,
)

on_kernels = pytest.mark.parametrize("kernel", LAYER_KERNELS)
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter gets bf16 wrong
BIAS = {"position_bias_len": 5, "time_bias_buckets": 12}
VARIANTS = {
    "two_layers": {"num_layers": 2},
    "group_norm": {"use_group_norm": True, "causal": False, "attn_alpha": 0.2},
    "masks": {"max_attn_len": 2, "contextual_seq_len": 2, "min_full_attn_seq_len": 2, "target_group_size": 2},
    "prefix": {"max_attn_len": 2, "global_prefix_len": 3},
    "bias": BIAS,
    "position_bias_per_head": {"position_bias_len": 5, "bias_per_head": True},
    "time_bias": {"time_bias_buckets": 12},
}


@on_kernels
@pytest.mark.parametrize("variant", VARIANTS)
def test_result_and_gradients(kernel, variant):
    stack, batch = make_stack(kernel=kernel, **VARIANTS[variant]), make_batch()
    assert_close(run(stack, batch), expect(stack, batch))


@on_kernels
def test_query_times_and_context_lengths(kernel):
    stack, batch = make_stack(kernel=kernel, **BIAS), make_batch()
    batch |= {"query_timestamps": batch["timestamps"] + 5, "context_lens": torch.tensor([3, 0, 1], device=DEVICE)}
    assert_close(run(stack, batch), expect(stack, batch))


@on_kernels
def test_strided_input_and_padding_rows(kernel):
    stack, batch = make_stack(kernel=kernel), make_batch()
    batch["x"] = torch.randn(SMALL.embedding_dim, 27, device=DEVICE).T.requires_grad_()
    batch["seq_offsets"] += 1
    assert_close(run(stack, batch), expect(stack, batch))


@pytest.mark.skipif("triton" not in LAYER_KERNELS, reason="needs Triton")
@pytest.mark.parametrize("group_norm", [False, True])
@pytest.mark.usefixtures("fresh_plans")
def test_a_program_sums_over_several_tiles(monkeypatch, group_norm):
    from hstu_ops._kernels.rowwise.plan import TILINGS

    for name in ("hstu_norm_backward", "hstu_gate_backward"):
        monkeypatch.setitem(TILINGS, name, TILINGS[name]._replace(programs_per_sm=2))
    config = dataclasses.replace(SMALL, embedding_dim=200, hidden_dim=100, use_group_norm=group_norm)
    stack, batch = make_stack(config, kernel="triton"), make_batch([41, 30], config)
    assert_close(run(stack, batch), expect(stack, batch))


@on_kernels
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_rows_keep_every_parameter_in_the_graph(kernel, lengths):
    results = run(make_stack(kernel=kernel, output_dropout_ratio=0.3, use_group_norm=True, **BIAS), make_batch(lengths))
    assert results["y"].shape == (0, SMALL.embedding_dim)
    assert not any(value.any() for value in results.values())


@on_kernels
def test_frozen_parameters_leave_the_other_gradients_unchanged(kernel):
    stack, batch = make_stack(kernel=kernel, **BIAS), make_batch()
    table = stack.layers[0].attention.time_bias
    (expected,) = torch.autograd.grad(stack(**batch).sum(), table)
    stack.requires_grad_(False)
    table.requires_grad_()
    stack(**batch | {"x": batch["x"].detach()}).sum().backward()
    assert_close({"table": table.grad}, {"table": expected})


@on_kernels
@pytest.mark.parametrize("group_norm", [False, True])
def test_dropout_is_independent_and_keeps_the_mean(kernel, group_norm):
    factors = kept_factors(kernel, 0.3, 5, rows=128, hidden_dim=64, use_group_norm=group_norm)
    kept = (factors != 0).float()
    torch.testing.assert_close(factors, kept / 0.7, rtol=1e-4, atol=0)
    five_sigma = 5 * kept.numel() ** -0.5
    assert abs(kept.mean() - 0.7) < five_sigma * kept.std()
    for dim, shifts in (0, [1, 2, 8, 16, 64]), (1, [1, 2, 4, 8, 64, 128]):  # draws of a call, heads, parts, tiles
        for shift in shifts:
            correlation = torch.corrcoef(torch.stack([kept.flatten(), kept.roll(shift, dim).flatten()]))[0, 1]
            assert abs(correlation) < (five_sigma * 2**0.5 if 2 * shift == kept.shape[dim] else five_sigma)


@on_kernels
@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_sees_the_forwards_dropout(kernel, recompute):
    factors = kept_factors(kernel, 0.5, seed=5)
    assert not torch.equal(factors, kept_factors(kernel, 0.5, seed=6))
    stack, batch = make_stack(kernel=kernel, recompute=recompute, output_dropout_ratio=0.5), make_batch()
    torch.manual_seed(5)
    assert_close(run(stack, batch), expect(stack, batch, factors))


@on_kernels
def test_recomputation_keeps_less(kernel):
    def values_kept_per_row(recompute):
        stack, batch, saved = make_stack(kernel=kernel, recompute=recompute), make_batch([23]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            stack(**batch)
        return sum(each[0].numel() for each in saved if each.dim() > 1 and len(each) == 23)

    x_and_attention = SMALL.embedding_dim + SMALL.num_heads * SMALL.hidden_dim
    assert values_kept_per_row(True) <= x_and_attention < values_kept_per_row(False)


@on_kernels
@pytest.mark.parametrize("mode", ["autocast", "half_input", "half_everything"])
def test_mixed_precision(kernel, mode):
    stack = make_stack(kernel=kernel, dtype=HALF if mode == "half_everything" else None, **BIAS)
    batch = make_batch(dtype=torch.float32 if mode == "autocast" else HALF)
    results = run(stack, batch, torch.autocast(DEVICE.type, HALF, enabled=mode == "autocast")(stack.forward))
    assert results["y"].dtype == batch["x"].dtype
    errors = relative_errors(results, expect(stack, batch))
    # A gradient passes about ten roundings of eps / 2; the lower limit shows that the products were in 16 bits.
    assert torch.finfo(HALF).eps / 100 < min(errors.values()) and max(errors.values()) < 5 * torch.finfo(HALF).eps


@needs_gpu
@pytest.mark.parametrize("group_norm", [False, True])
def test_the_kernels_are_as_accurate_as_pytorch_at_full_width(group_norm):
    config = HSTUConfig(512, 4, 128, 128, 2048, output_dropout_ratio=0.0, use_group_norm=group_norm)
    batch = make_batch([2000, 1, 1500, 777, 900], config, torch.bfloat16)
    ours, plain = (make_stack(config, kernel=kernel, dtype=torch.bfloat16) for kernel in ("auto", "pytorch"))
    expected = expect(ours, batch)
    errors, plain_errors = (relative_errors(run(stack, batch), expected) for stack in (ours, plain))
    # The norm's gradients have as few as four values, whose errors vary widely.
    assert all(errors[name] < max(2 * plain_errors[name], 2**-7) for name in errors), (errors, plain_errors)


def test_fp64_runs_on_the_pytorch_path():
    stack, batch = make_stack(dtype=torch.float64, **BIAS), make_batch(dtype=torch.float64)
    assert_close(run(stack, batch), expect(stack, batch), 1e-12)


@on_kernels
def test_a_second_derivative_is_an_error(kernel):
    stack, batch = make_stack(kernel=kernel), make_batch()
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        torch.autograd.grad(stack(**batch).square().sum(), batch["x"], create_graph=True)[0].sum().backward()


def test_a_layer_alone_and_a_pair_as_input():
    stack, batch = make_stack(), make_batch()
    layer = HSTULayer(SMALL, device=DEVICE)
    layer.load_state_dict(stack.layers[0].state_dict())
    values, offsets = layer((batch["x"], batch["seq_offsets"]), batch["num_targets"])
    assert torch.equal(values, stack(**batch)) and offsets is batch["seq_offsets"]


@on_kernels
@pytest.mark.parametrize("tracer", ["eager", "compile"])
def test_a_nested_tensor_goes_in_and_comes_out(kernel, tracer):
    stack, batch = make_stack(kernel=kernel, time_bias_buckets=12), make_batch([7, 0, 4])
    torch.compiler.reset()
    module = stack if tracer == "eager" else torch.compile(stack, fullgraph=True, backend="aot_eager")

    def on_nested(x, seq_offsets, num_targets, timestamps):
        x, timestamps = (torch.nested.nested_tensor_from_jagged(each, seq_offsets) for each in (x, timestamps))
        y = module(x, num_targets, timestamps=timestamps)
        assert y.is_nested and y.shape == x.shape  # the same ragged size, so that `x + y` works
        return y.values()

    assert_close(run(stack, batch, on_nested), expect(stack, batch))


def test_the_attention_takes_nested_tensors_and_names_those_that_it_cannot():
    attention, offsets = HSTUAttention(SMALL), torch.tensor([0, 3, 7], device=DEVICE)
    qkv = [torch.randn(7, 2, dim, device=DEVICE) for dim in (8, 8, 6)]
    q, k, v = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in qkv)
    assert torch.equal(attention(q, k, v).values(), attention(*qkv, seq_offsets=offsets))
    with pytest.raises(ValueError, match=r"q must be \[batch, ragged length"):
        attention(q.transpose(1, 2), k, v)
    with pytest.raises(ValueError, match=r"gaps between its sequences; pass v.contiguous"):
        attention(q, k, torch.nested.nested_tensor_from_jagged(qkv[2], offsets, lengths=offsets.diff() - 1))
    with pytest.raises(TypeError, match=r"layout=torch\.jagged"), warnings.catch_warnings(action="ignore"):
        attention(q, k, torch.nested.nested_tensor(list(v.unbind())))


@pytest.mark.parametrize("flat", [False, True])
def test_the_attention_alone(flat):
    attention, batch = HSTUAttention(dataclasses.replace(SMALL, **BIAS), device=DEVICE), make_batch()
    del batch["x"]
    q, k, v = (torch.randn(23, 2, dim, device=DEVICE) for dim in (8, 8, 6))
    bias = RelativeBias(attention.position_bias, attention.time_bias, batch["timestamps"])
    exact = reference_hstu_mha(
        4, 8**-0.5, q, k, v, batch["seq_offsets"], num_targets=batch["num_targets"], relative_bias=bias
    )
    inputs = [each.flatten(1) if flat else each for each in (q, k, v)]
    for module in attention, torch.fx.symbolic_trace(attention):
        assert_close(
            {"out": module(*inputs, **batch).detach()}, {"out": (exact.flatten(1) if flat else exact).detach()}
        )
    with pytest.raises(ValueError, match=r"q must be \[rows, 2, 8\] or \[rows, 16\], got \[23, 2, 6\]"):
        attention(v, k, v, **batch)


def test_meta_init():
    with torch.device("meta"):
        stack = HSTUStack(dataclasses.replace(SMALL, num_layers=2, **BIAS))
    batch = make_batch()
    assert stack(**{name: value.to("meta") for name, value in batch.items()}).shape == batch["x"].shape
    for parameter in stack.to_empty(device=DEVICE).parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    stack.reset_parameters()
    assert_close(run(stack, batch), expect(stack, batch))


@on_kernels
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(23, 19)}, ValueError, r"x must be \[rows, 20\] \(embedding_dim\), got \[23, 19\]"),
        ({"x": torch.ones(1, 23, 20)}, ValueError, r"x must be \[rows, 20\]"),
        ({"x": torch.ones(23, 20, dtype=torch.int64)}, TypeError, "floating dtype, got torch.int64"),
        ({"x": [1.0]}, TypeError, "x must be a JaggedTensor"),
        ({"x": {"item": torch.ones(23, 20)}}, TypeError, "x holds several features"),
        ({"x": (torch.ones(23, 20), torch.tensor([0, 23]))}, TypeError, "x has its own offsets"),
        ({"seq_offsets": None}, TypeError, "the keyword seq_offsets"),
        ({"num_targets": torch.tensor([1, 1])}, ValueError, "num_targets"),
        ({"timestamps": None}, ValueError, "timestamps are needed"),
        ({"timestamps": torch.ones(23)}, TypeError, "timestamps must be int64"),
        ({"timestamps": torch.arange(22)}, ValueError, r"timestamps must have shape \[23\]"),
    ],
)
def test_bad_input_is_named(kernel, changes, error, message):
    moved = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=message):
        make_stack(kernel=kernel, **BIAS)(**make_batch() | moved)
