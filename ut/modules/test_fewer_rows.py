"""The targets alone, and histories cut between layers, equal the long way round."""

import dataclasses
import warnings
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hstu_ops import HSTUConfig, PagedKVCache, take_targets
from ut.support.backends import DEVICE, ON_GPU, needs_gpu
from ut.support.harness import capture, without_sync
from ut.support.layer_reference import (
    LAYER_KERNELS,
    SMALL,
    assert_close,
    draw_ranges,
    expect,
    kept_factors,
    make_batch,
    make_stack,
    output_grad,
    relative_errors,
    run,
)

pytestmark = pytest.mark.filterwarnings("error:hstu_ops")
BIASED = {"position_bias_len": 5, "time_bias_buckets": 12}
CUT = {"num_layers": 2, "truncate_after_layer": 1, "truncated_history_len": 3}
ALL_SILU = {"silu_on": "uvqk", "gating": "product", "norm_eps": 0.1, "residual": False}
TARGETS = 7  # in make_batch()


def with_everything(batch):
    rows = len(batch["x"])
    return batch | {
        "context_lens": torch.arange(len(batch["num_targets"]), device=DEVICE),
        "key_ranges": draw_ranges(rows),
        "query_timestamps": batch["timestamps"] + 40,
        "attn_scale": torch.linspace(0.05, 0.4, rows, device=DEVICE),
    }


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize(
    ("changes", "recompute", "spare"), [({}, True, 0), (ALL_SILU, False, 2), (CUT | {"contextual_seq_len": 2}, True, 0)]
)
def test_the_targets_alone(changes, recompute, spare, kernel):
    stack, batch = make_stack(kernel=kernel, recompute=recompute, **changes), make_batch()
    batch["target_rows"] = TARGETS + spare
    assert_close(run(stack, batch), expect(stack, batch))


@pytest.mark.parametrize(
    ("kernel", "bounds"),
    [("pytorch", {}), ("pytorch", {"kept_rows": 15}), ("pytorch", {"target_rows": 30})]
    + [(kernel, {"target_rows": 8, "kept_rows": 17}) for kernel in LAYER_KERNELS],
)
def test_a_cut_with_biases_contexts_and_ranges(kernel, bounds):
    stack, batch = make_stack(kernel=kernel, **CUT, **BIASED), with_everything(make_batch()) | bounds
    assert_close(run(stack, batch), expect(stack, batch))


@pytest.mark.parametrize(
    "changes",
    [
        {"causal": False},
        {"max_attn_len": 2, "global_prefix_len": 1, "target_group_size": 2},
        {"contextual_seq_len": 12},
    ],
)
@pytest.mark.parametrize("keywords", [{"target_rows": TARGETS}, {"num_targets": None}])
def test_a_cut_under_other_masks_between_padding_rows(changes, keywords):
    stack, batch = make_stack(kernel="pytorch", **CUT | {"num_layers": 3}, **changes), make_batch() | keywords
    batch["seq_offsets"] = batch["seq_offsets"].clamp(1, 21)
    assert_close(run(stack, batch), expect(stack, batch))


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_the_backward_sees_the_targets_dropout(kernel):
    stack, batch = make_stack(kernel=kernel, output_dropout_ratio=0.5), make_batch([9]) | {"target_rows": 3}
    factors = torch.nn.functional.pad(kept_factors(kernel, 0.5, seed=5, rows=3), (0, 0, 6, 0))
    torch.manual_seed(5)
    assert_close(run(stack, batch), expect(stack, batch, factors))


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize("lengths", [[], [0, 0], [2, 1]])
def test_without_targets_all_is_zero(lengths, kernel):
    results = run(make_stack(kernel=kernel, **CUT), make_batch(lengths) | {"target_rows": 2 * (lengths != [2, 1])})
    assert not any(each.any() for each in results.values())


def test_a_layer_returns_jagged_targets_also_through_a_hook():
    warnings.filterwarnings("ignore", "hstu_ops: layer.attention has a hook")  # until this test ends
    layer, batch = make_stack().layers[0], make_batch()
    x, num_targets = (batch["x"], batch["seq_offsets"]), batch["num_targets"]
    expected, offsets = take_targets(layer(x, num_targets), num_targets, 9)
    for _ in range(2):
        y, y_offsets = layer(x, num_targets, target_rows=9)
        assert_close({"y": y.detach()}, {"y": expected.detach()})
        assert torch.equal(y_offsets, offsets)
        layer.attention.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_the_other_rows_cost_only_their_keys_and_values(kernel):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        make_stack(kernel=kernel)(**make_batch(), target_rows=TARGETS)
    projections, pairs = (23 + TARGETS) * 20 * 28 + TARGETS * 36 * 20, 3 * 9 + 4 * 14
    assert counter.get_total_flops() == 2 * (projections + pairs * 28)


@pytest.mark.parametrize(("changes", "name"), [({}, "target_rows"), (CUT, "target_rows"), (CUT, "kept_rows")])
def test_a_bound_that_is_too_low_is_refused(changes, name):
    call = partial(make_stack(**changes), **make_batch(), **{name: TARGETS - 1})
    if ON_GPU:
        assert call().isnan().all()
    else:
        with pytest.raises(ValueError, match=f"{name} must be at least"):
            call()


@pytest.mark.parametrize("bounds", [{"target_rows": 8}, {"kept_rows": 17}], ids=str)
@pytest.mark.parametrize(
    ("offsets", "counts"),
    [([0, 9, 5, 23], [3, 0, 4]), ([-4, 9, 9, 99], [3, 0, 4]), ([0, 9, 9, 23], [3, -1, 4]), ([0, 9, 9, 23], [9, 0, 14])],
)
def test_on_a_gpu_malformed_input_gives_nan_and_indexes_nothing_out_of_bounds(offsets, counts, bounds, monkeypatch):
    monkeypatch.setattr("hstu_ops.modules._jagged.assert_in_graph", lambda *_: None)
    monkeypatch.setattr("hstu_ops._index_values.check_values", lambda *_: None)
    stack, batch = make_stack(**CUT), make_batch()
    if not ON_GPU:  # the PyTorch path always reads the offsets
        monkeypatch.setattr("hstu_ops._functional.attend", lambda call: call["v"][: len(call["q"])])
    offsets, counts = torch.tensor(offsets, device=DEVICE), torch.tensor(counts, device=DEVICE)
    y, y_offsets = stack((batch["x"], offsets), counts, **bounds)
    assert y.isnan().all()
    if "target_rows" in bounds:
        assert (y_offsets.diff() >= 0).all() and y_offsets[-1] <= len(y)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="num_targets must say"):
        make_stack()(**make_batch() | {"num_targets": None}, target_rows=3)
    with pytest.raises(ValueError, match="attn_scale must have an entry for each of x's 23 rows"):
        make_stack()(**make_batch(), target_rows=TARGETS, attn_scale=torch.ones(TARGETS, device=DEVICE))
    skipping = make_stack()
    skipping.layers[0].register_forward_hook(lambda layer, inputs, y: inputs[0])
    with pytest.raises(ValueError, match="the last layer must return that many rows, got 23"):
        skipping(**make_batch(), target_rows=TARGETS)
    for change in {"num_layers": 1}, {"truncate_after_layer": 0}, {"truncated_history_len": 0}:
        with pytest.raises(ValueError, match="truncate_after_layer must be"):
            dataclasses.replace(SMALL, **CUT | change)
    with pytest.raises(ValueError, match="cannot be cached"):
        PagedKVCache(dataclasses.replace(SMALL, **CUT), 4)


@pytest.mark.parametrize("tracer", ["fx", "export", "compile"])
def test_a_traced_stack_serves_other_batches(tracer):
    stack = make_stack(kernel="pytorch" if tracer == "fx" else LAYER_KERNELS[-1], **CUT)
    first, second = (make_batch(lengths) | {"target_rows": 4} for lengths in ([9, 4], [3, 2, 5]))
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(stack)
    elif tracer == "export":
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in first} | {"target_rows": None}
        traced = torch.export.export(stack, (), first, dynamic_shapes=shapes).module()
    else:
        torch.compiler.reset()
        traced = torch.compile(stack, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "eager")
        traced(**first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(stack, second, traced), expect(stack, second))


@pytest.mark.parametrize("bounds", [{"target_rows": 8}, {"kept_rows": 17}], ids=str)
def test_no_step_reads_a_value_on_the_host(bounds):
    stack = make_stack(**CUT, **BIASED).to("meta")
    batch = {name: each.detach().to("meta") for name, each in with_everything(make_batch()).items()} | bounds
    y = stack(**batch)
    y.sum().backward()
    assert y.shape == (bounds.get("target_rows", 23), SMALL.embedding_dim)


@needs_gpu
@pytest.mark.parametrize("bounds", [{"target_rows": 8}, {"kept_rows": 20}], ids=str)
def test_a_cuda_graph_takes_new_offsets_and_targets(bounds):
    stack, batch = make_stack(**CUT, **BIASED), with_everything(make_batch()) | bounds
    dy = output_grad(stack(**batch))
    leaves = {"x": batch["x"], **dict(stack.named_parameters())}

    def step():
        y = stack(**batch)
        return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}

    graph, captured = capture(step)
    with without_sync():
        step()
    batch["seq_offsets"].copy_(torch.tensor([0, 4, 12, 21]))
    batch["num_targets"].copy_(torch.tensor([0, 5, 1]))
    graph.replay()
    assert_close(captured, expect(stack, batch))


@needs_gpu
@pytest.mark.parametrize("changes", [{}, ALL_SILU], ids=["default", "all_silu"])
def test_in_bf16_the_fastest_kernels_are_as_accurate_as_pytorch(changes):
    config = HSTUConfig(512, 4, 128, 128, 2048, output_dropout_ratio=0.0, **CUT | {"truncated_history_len": 300})
    batch = make_batch([2000, 1, 1500, 0, 777], config, torch.bfloat16)
    batch |= {"num_targets": torch.tensor([10, 1, 200, 0, 0], device=DEVICE), "target_rows": 256}
    ours, plain = (make_stack(config, kernel=each, dtype=torch.bfloat16, **changes) for each in ("auto", "pytorch"))
    expected = expect(ours, batch)
    errors, plain_errors = (relative_errors(run(stack, batch), expected) for stack in (ours, plain))
    assert all(errors[name] < max(2 * plain_errors[name], 2**-7) for name in errors), (errors, plain_errors)
