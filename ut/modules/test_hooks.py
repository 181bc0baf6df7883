"""Hooks, reparametrizations and wrappers on a layer and on its parts, in training and in serving."""

import warnings

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from hstu_ops import HSTUAttention
from ut.support.layer_reference import (
    LAYER_KERNELS,
    assert_close,
    expect,
    make_batch,
    make_stack,
    output_grad,
    run,
    serve,
)

on_kernels = pytest.mark.parametrize("kernel", LAYER_KERNELS)
BIAS = {"position_bias_len": 5, "time_bias_buckets": 12}
unfused = pytest.mark.filterwarnings("ignore:hstu_ops. layer.attention has a hook")


def old_weight_norm(module, name):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.nn.utils.weight_norm(module, name)


REPARAMETRIZATIONS = {
    "prune": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "weight_norm": old_weight_norm,
    "parametrize": parametrizations.weight_norm,
}


def ops_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@unfused
@on_kernels
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
def test_reparametrized_weights_follow_the_optimizer(kernel, method):
    stack, plain, batch = make_stack(kernel=kernel, **BIAS), make_stack(**BIAS), make_batch([7, 4])
    changed = [("projection", "weight"), ("output", "weight"), ("attention", "position_bias")]
    for part, name in changed:
        REPARAMETRIZATIONS[method](stack.layers[0].get_submodule(part), name)
    optimizer = torch.optim.SGD(stack.parameters(), lr=0.1)
    stack(**batch).square().mean().backward()
    assert all(parameter.grad.any() for parameter in stack.parameters())
    stale = [getattr(stack.layers[0].get_submodule(part), name).detach().clone() for part, name in changed]
    optimizer.step()

    results = run(stack, batch)
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            path, _, attribute = name.rpartition(".")
            parameter.copy_(getattr(stack.get_submodule(path), attribute))
    for (part, name), before in zip(changed, stale, strict=True):
        assert not torch.equal(plain.get_parameter(f"layers.0.{part}.{name}"), before)
    expected = expect(plain, batch)
    shared = results.keys() & expected.keys()
    assert_close({name: results[name] for name in shared}, {name: expected[name] for name in shared})


@pytest.mark.skipif("triton" not in LAYER_KERNELS, reason="needs Triton")
def test_only_a_hook_on_the_attention_splits_the_fused_op_and_it_warns():
    stack, batch = make_stack(kernel="triton"), make_batch([3])
    layer = stack.layers[0]
    prune.l1_unstructured(layer.projection, "weight", 0.5)
    layer.register_forward_hook(lambda *_: None)
    with layer.attention.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="slower"):
        assert "hstu_ops::layer" not in ops_of(lambda: stack(**batch))
    assert "hstu_ops::layer" in ops_of(lambda: stack(**batch))


@unfused
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@on_kernels
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_hook_runs_once_and_changes_nothing(kernel, kind):
    stack, batch, calls = make_stack(kernel=kernel, **BIAS), make_batch([7, 4]), []
    for name, part in stack.layers[0].named_children():
        getattr(part, f"register_{kind}_hook")(lambda *_, name=name: calls.append(name))
    assert_close(run(stack, batch), expect(stack, batch))
    assert sorted(calls) == ["attention", "output", "projection"]


def add_v(module, args, out):
    return out + args[2]


class AddsV(HSTUAttention):
    def forward(self, q, k, v, *args, **kwargs):
        return super().forward(q, k, v, *args, **kwargs) + v


@unfused
@on_kernels
def test_a_hook_sees_q_k_and_v_and_replaces_the_attention(kernel):
    stack, batch = make_stack(kernel=kernel, max_seq_len=8), make_batch([7, 4])
    halved, seen = make_stack(max_seq_len=4), []
    stack.layers[0].attention.register_forward_hook(lambda module, args, out: seen.append(args[:3]) or 2 * out)
    assert_close(run(stack, batch), expect(halved, batch))
    assert [list(each.shape) for each in seen[0]] == [[11, 2, 8], [11, 2, 8], [11, 2, 6]]
    stack.layers[0].attention.register_forward_hook(lambda module, args, out: out[1:])
    with pytest.raises(ValueError, match=r"must return v's shape, \[11, 2, 6\], got \[10, 2, 6\]"):
        stack(**batch)


@unfused
@pytest.mark.parametrize("how", ["subclass", "patched", "fx", "compile"])
def test_another_forward_and_tracers_act_as_the_hook_does(how):
    hooked, stack, batch = make_stack(), make_stack(), make_batch([7, 4])
    hooked.layers[0].attention.register_forward_hook(add_v)
    attention, function = stack.layers[0].attention, stack
    if how == "subclass":
        stack.layers[0].attention = AddsV(stack.config)
    elif how == "patched":
        attention.forward = lambda *args, **kwargs: HSTUAttention.forward(attention, *args, **kwargs) + args[2]
    else:
        torch.compiler.reset()
        attention.register_forward_hook(add_v)
        function = (
            torch.fx.symbolic_trace(stack) if how == "fx" else torch.compile(stack, fullgraph=True, backend="eager")
        )
    assert_close(run(stack, batch, function), run(hooked, batch))


@unfused
@on_kernels
def test_serving_runs_the_hooks_that_forward_does(kernel):
    stack = make_stack(kernel=kernel, num_layers=2, **BIAS)
    first, second = stack.layers
    first.register_forward_hook(lambda module, args, out: out.tanh())
    first.attention.register_forward_pre_hook(lambda module, args: (args[0], -args[1], *args[2:]))
    second.attention.register_forward_hook(add_v)
    second.output.register_forward_hook(lambda module, args, out: (*out[:2], 2 * out[2], None))
    assert_close(*serve(stack))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, lambda layer: torch.compile(layer, fullgraph=True)])
def test_serving_passes_through_a_layers_wrapper(wrap):
    stack = make_stack(**BIAS)
    _, expected = serve(stack)
    stack.layers[0] = wrap(stack.layers[0])
    assert_close(serve(stack, forward=make_stack(**BIAS))[0], expected)


@unfused
@on_kernels
@pytest.mark.parametrize("unit", ["layer", "reentrant_layer", "parts"])
def test_checkpoint_wrappers(kernel, unit):
    stack, batch = make_stack(kernel=kernel, **BIAS), make_batch([7, 4])
    state, parameters, expected = stack.state_dict(), dict(stack.named_parameters()), expect(stack, batch)
    parent = stack.layers[0] if unit == "parts" else stack.layers
    implementation = CheckpointImpl.REENTRANT if unit == "reentrant_layer" else CheckpointImpl.NO_REENTRANT
    for name, child in list(parent.named_children()):
        setattr(parent, name, checkpoint_wrapper(child, implementation))
    stack.load_state_dict(state)
    y = stack(**batch)
    y.backward(output_grad(y))
    assert_close({"y": y.detach(), "x": batch["x"].grad} | {n: p.grad for n, p in parameters.items()}, expected)


@pytest.mark.parametrize("part", ["projection", "output"])
def test_a_part_that_is_replaced_is_refused(part):
    stack = make_stack()
    setattr(stack.layers[0], part, torch.nn.Sequential(getattr(stack.layers[0], part)))
    with pytest.raises(TypeError, match=f"layer.{part} .* cannot be a Sequential: HSTULayer is the smallest unit"):
        stack(**make_batch())
