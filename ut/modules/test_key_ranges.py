"""`key_ranges` on the stack, the layer and the attention, and through all that wraps or traces them."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

from hstu_ops import HSTUAttention, HSTULayer, masks
from hstu_ops._kernels import dispatch
from ut.support.layer_reference import (
    LAYER_KERNELS,
    assert_close,
    draw_ranges,
    expect,
    make_batch,
    make_stack,
    output_grad,
    run,
    serve,
)

# Every case has one mask and two ranges, so that a GPU compiles them once.
CONFIG = {"num_layers": 2, "max_attn_len": 5}
on_kernels = pytest.mark.parametrize("kernel", LAYER_KERNELS)
pytestmark = pytest.mark.filterwarnings("ignore:hstu_ops. layer.attention has a hook")


def ranged_batch(lengths=(9, 0, 14)):
    return make_batch(lengths) | {"key_ranges": draw_ranges(sum(lengths))}


@on_kernels
@pytest.mark.parametrize("how", ["plain", "keep", "hooked", "pair", "nested"])
def test_the_stack_follows_its_ranges_and_lists_their_blocks_once(kernel, how, monkeypatch):
    stack, batch = make_stack(kernel=kernel, recompute=how != "keep", **CONFIG), ranged_batch()
    expected, built, used = expect(stack, batch), [], []
    if how == "hooked":
        stack.layers[0].attention.register_forward_hook(lambda *_: None)
    elif how == "pair":
        batch["key_ranges"] = batch["key_ranges"], batch["seq_offsets"]
    elif how == "nested":
        batch["key_ranges"] = torch.nested.nested_tensor_from_jagged(batch["key_ranges"], batch["seq_offsets"])
    monkeypatch.setattr("hstu_ops._ops.replay.is_due", lambda misses: False)  # a replay would pass the next two by
    build, forward = dispatch.build_block_lists, dispatch.forward
    monkeypatch.setattr(dispatch, "build_block_lists", lambda *args: built.append(build(*args)) or built[-1])
    monkeypatch.setattr(dispatch, "forward", lambda call: used.append(call.block_lists) or forward(call))
    assert_close(run(stack, batch), expected)
    assert len(built) == 1 and len(used) >= 2
    assert all(lists.data_ptr() == built[0].data_ptr() for lists in used)


@on_kernels
def test_a_layer_alone(kernel):
    stack, batch = make_stack(kernel=kernel, **CONFIG | {"num_layers": 1}), ranged_batch()
    assert_close(run(stack, batch, stack.layers[0]), expect(stack, batch))


def test_the_semi_local_mask_needs_neither_causal_nor_num_targets():
    batch = make_batch()
    batch["key_ranges"] = masks.semi_local(batch["seq_offsets"], 23, 3, 2, batch["num_targets"])
    expected = run(make_stack(kernel="pytorch", num_layers=2), batch)
    assert_close(run(make_stack(kernel="pytorch", num_layers=2, causal=False), batch | {"num_targets": None}), expected)


class Positional(torch.nn.Module):
    """`torch.jit.trace` passes no keyword-only argument."""

    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x, seq_offsets, num_targets, timestamps, key_ranges):
        return self.stack(x, num_targets, seq_offsets=seq_offsets, key_ranges=key_ranges)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
@on_kernels
@pytest.mark.parametrize("tracer", ["fx", "compile", "export", "jit"])
def test_a_traced_stack_takes_other_ranges(kernel, tracer):
    stack, first, batch = make_stack(kernel=kernel, **CONFIG), ranged_batch([5, 0, 2]), ranged_batch([3, 2, 8, 4])
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(stack)
    elif tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(stack, fullgraph=True, dynamic=True, backend="aot_eager")
    elif tracer == "export":
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in batch}
        traced = torch.export.export(stack, (), first, dynamic_shapes=shapes).module()
    else:
        traced = torch.jit.trace(Positional(stack), tuple(first.values()), check_trace=False)
    assert_close(run(stack, batch, traced), expect(stack, batch))


@on_kernels
@pytest.mark.parametrize("implementation", CheckpointImpl)
def test_checkpointed_layers(kernel, implementation):
    stack, batch = make_stack(kernel=kernel, **CONFIG), ranged_batch()
    parameters, expected = dict(stack.named_parameters()), expect(stack, batch)
    for index, layer in enumerate(stack.layers):
        stack.layers[index] = checkpoint_wrapper(layer, implementation)
    y = stack(**batch)
    y.backward(output_grad(y))
    assert_close({"y": y.detach(), "x": batch["x"].grad} | {n: p.grad for n, p in parameters.items()}, expected)


class LayerWithoutRanges(HSTULayer):
    def forward(self, x, num_targets, *, seq_offsets, timestamps, query_timestamps, context_lens, schedule):
        return super().forward(x, num_targets, seq_offsets=seq_offsets, schedule=schedule)


class AttentionWithoutRanges(HSTUAttention):
    def forward(self, q, k, v, num_targets, *, seq_offsets, timestamps, query_timestamps, context_lens, schedule):
        return super().forward(q, k, v, num_targets, seq_offsets=seq_offsets, schedule=schedule)


@pytest.mark.parametrize("part", ["layer", "attention"])
def test_a_forward_that_lacks_the_keyword_works_until_ranges_are_given(part):
    stack, batch = make_stack(kernel="pytorch"), make_batch()
    if part == "layer":
        stack.layers[0].__class__ = LayerWithoutRanges
    else:
        stack.layers[0].attention.__class__ = AttentionWithoutRanges
    assert_close(*serve(stack))
    for function in stack, torch.fx.symbolic_trace(stack):
        assert_close(run(stack, batch, function), expect(stack, batch))
        with pytest.raises(TypeError, match="key_ranges"):
            function(**ranged_batch())


@on_kernels
def test_bad_ranges_are_named(kernel):
    stack = make_stack(kernel=kernel, **CONFIG)
    ranges = draw_ranges(23)
    for wrong in ranges[1:], ranges[:, 0], ranges.repeat(1, 5, 1), ranges.float(), ranges.tolist():
        with pytest.raises((TypeError, ValueError), match="key_ranges must"):
            stack(**make_batch(), key_ranges=wrong)
