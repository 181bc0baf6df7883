"""The STU modules against what generative-recommenders' own gave, and in the ways that DLRMv3 uses them."""

import copy
import enum
import io

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

from hstu_ops import record_backends
from hstu_ops.compat import STULayer, STULayerConfig, STUStack
from ut.support.backends import DEVICE, ON_GPU
from ut.support.layer_reference import LAYER_KERNELS, assert_close
from ut.support.published import load_case

HammerKernel = enum.Enum("HammerKernel", ["TRITON", "PYTORCH", "TRITON_CC"])
CASES = [("stu", kernel) for kernel in LAYER_KERNELS] + [("stu_masked", "pytorch")]


def stack_for(case, kernel="pytorch", **changes):
    fields = {name: value for name, value in case["config"].items() if name not in ("num_layers", "max_seq_len")}
    stack = STUStack([STULayer(STULayerConfig(**fields | changes)) for _ in range(2)]).to(DEVICE).eval()
    stack.load_state_dict(case["state"])
    stack.set_hammer_kernel(kernel)
    return stack


def batch_of(case, sequences=4):
    x, offsets, targets = (case["inputs"][name] for name in ("x", "seq_offsets", "num_targets"))
    offsets = offsets[: sequences + 1]
    x = x if sequences == 4 else x[: int(offsets[-1])].detach()
    return x, offsets.diff(), offsets, case["inputs"]["max_seq_len"], targets[:sequences]


@pytest.mark.parametrize(("name", "kernel"), CASES)
def test_it_has_their_parameters_outputs_and_gradients(name, kernel):
    case = load_case(name)
    stack, batch = stack_for(case, kernel), batch_of(case)
    assert list(stack.state_dict()) == [key for key, _ in stack.named_parameters()] == list(case["state"])
    y = stack(*batch)
    assert ("HSTULayer" in y.grad_fn.name()) == (kernel == "triton")
    y.backward(case["dy"])
    results = {"y": y.detach(), "dx": batch[0].grad} | {key: each.grad for key, each in stack.named_parameters()}
    assert_close(results, {"y": case["y"], "dx": case["dx"]} | case["grads"])


@pytest.mark.parametrize(("name", "kernel"), CASES)
@torch.no_grad()
def test_it_serves_as_they_do(name, kernel):
    case = load_case(name)
    stack, batch = stack_for(case, kernel), batch_of(case)
    assert_close({"y": stack(*batch, kv_caching_lengths=batch[1] - batch[4])}, {"y": case["y"]})
    for step in case["cached"]:  # the second adds a row to the cache
        assert_close({"y": stack.cached_forward(**step["inputs"])}, {"y": step["y"]})


def test_the_cache_carries_gradients():
    case = load_case("stu")
    stack, x = stack_for(case), case["inputs"]["x"]
    lengths, offsets, targets = torch.tensor([[14, 14], [0, 14], [2, 2]], device=DEVICE)
    offsets, is_target = torch.cat([offsets, offsets[1:] * 2]), torch.arange(28, device=DEVICE) % 14 >= 12
    whole = stack(x, lengths, offsets, 14, targets, 12, lengths - targets)[is_target]
    leaves = {"x": x, **dict(stack.named_parameters())}
    grads = [
        dict(zip(leaves, torch.autograd.grad(y.square().sum(), list(leaves.values()), retain_graph=True), strict=True))
        for y in (stack.cached_forward(x[is_target], targets), whole)
    ]
    assert_close(*grads)


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_stochastic_depth_may_pass_no_rows_with_the_targets(kernel):
    case = load_case("stu")
    stack, (x, lengths, offsets, _, targets) = stack_for(case, kernel).train(), batch_of(case)
    y = stack(x=x.new_empty(0, 12), x_lengths=0 * lengths, x_offsets=0 * offsets, max_seq_len=1, num_targets=targets)
    y.sum().backward()
    assert y.shape == (0, 12)
    assert not any(each.grad.any() for each in stack.parameters())


def test_the_config_and_the_mode_count():
    case = load_case("stu")
    stack, batch = stack_for(case), batch_of(case)
    assert torch.equal(stack_for(case, target_aware=False)(*batch), stack(*batch[:4], None))
    assert torch.equal(stack_for(case, output_dropout_ratio=0.0).train()(*batch), stack(*batch))
    assert not torch.equal(copy.deepcopy(stack).train()(*batch), stack(*batch))
    stack.set_is_inference(True)
    assert all(layer.is_inference and not layer.is_eval for layer in stack._stu_layers)


@pytest.mark.parametrize("kernel", list(HammerKernel))
def test_their_fast_kernels_mean_our_fastest(kernel):
    case = load_case("stu")
    with record_backends() as backends:
        stack_for(case, kernel)(*batch_of(case))
    assert len(backends) == 2
    assert all(("pytorch" in each) == (kernel is HammerKernel.PYTORCH or not ON_GPU) for each in backends)


class Model(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x, lengths, offsets, targets, delta_x):
        y = self.stack(x, lengths, offsets, lengths.max(), targets)
        self.stack(x, lengths, offsets, 14, targets, 12, lengths - targets)
        return y, self.stack.cached_forward(delta_x, None)


def saved_trace(model, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.*deprecated")
@pytest.mark.parametrize(
    ("kernel", "capture"),
    [
        *((kernel, saved_trace) for kernel in LAYER_KERNELS),
        ("pytorch", lambda model, inputs: torch.fx.symbolic_trace(model)),
        ("pytorch", lambda model, inputs: torch.compile(model, fullgraph=True, backend="eager")),
    ],
)
@torch.no_grad()
def test_a_captured_model_serves_other_batches(kernel, capture):
    case = load_case("stu")
    model, delta_x = Model(stack_for(case, kernel)), case["cached"][0]["inputs"]["delta_x"]
    first, second = (
        (*batch[:3], batch[4], delta_x[: 2 * len(batch[1])]) for batch in (batch_of(case, 2), batch_of(case))
    )
    y, served = capture(model, first)(*second)
    assert_close({"y": y, "served": served}, {"y": case["y"], "served": model(*second)[1]})


def test_a_mistake_is_named_and_keeps_the_cache():
    case = load_case("stu")
    stack, batch, step = stack_for(case).cpu(), batch_of(case), case["cached"][0]
    batch = [each.cpu() if torch.is_tensor(each) else each for each in batch]
    delta_x, targets = step["inputs"]["delta_x"].cpu(), step["inputs"]["num_targets"].cpu()
    with pytest.raises(ValueError, match="call forward with kv_caching_lengths first"):
        stack.cached_forward(delta_x, targets)
    stack(*batch, kv_caching_lengths=batch[1] - batch[4])
    for call, message in [
        (lambda: stack.cached_forward(delta_x[1:], targets), "equally many rows for each of the 4 cached"),
        (lambda: stack(*batch, kv_caching_lengths=batch[1] + 1), "kv_caching_lengths must lie between 0 and"),
        (lambda: stack(*batch, 5, batch[1]), "max_kv_caching_len must be 0, or at least the longest"),
        (lambda: stack(batch[0][:, 1:], *batch[1:]), r"x must be \[rows, 12\]"),
        (lambda: stack.set_hammer_kernel("fast"), "kernel must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_close({"y": stack.cached_forward(delta_x, targets).detach()}, {"y": step["y"].cpu()})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "1._output_norm_weight",
            torch.ones(2),
            r"size mismatch for _stu_layers\.1\._output_norm.*use_group_norm=False",
        ),
        ("1._uvqk_weight", torch.ones(12, 48), r"size mismatch for _stu_layers\.1\._uvqk_weight.*attention_dim=8"),
        ("1._output_weight", None, r"Missing key _stu_layers\.1\._output_weight"),
        ("1.", None, r"Missing key _stu_layers\.1\..*stu_list has 2"),
        ("2._uvqk_beta", torch.ones(56), r"Unexpected key _stu_layers\.2\._uvqk_beta: stu_list has 2"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(key, value, message):
    case, key = load_case("stu"), f"_stu_layers.{key}"
    stack, state = stack_for(case), {name: 2 * each for name, each in case["state"].items() if key not in name}
    with pytest.raises(RuntimeError, match=message):
        stack.load_state_dict(state if value is None else state | {key: value})
    torch.testing.assert_close(dict(stack.state_dict()), dict(case["state"]), rtol=0, atol=0)


def test_wrapped_and_pruned_layers_load_their_own_state():
    def changed():
        first, second = (STULayer(STULayerConfig(4, 1, 2, 2)) for _ in range(2))
        prune.random_unstructured(second, "_uvqk_weight", 0.5)
        return STUStack([checkpoint_wrapper(first), torch.nn.Identity(), second])

    saved, stack = changed().state_dict(), changed()
    stack.load_state_dict(saved)
    torch.testing.assert_close(stack.state_dict(), saved, rtol=0, atol=0)


def test_torcheasyrecs_set_kernel_finds_nothing_to_overwrite():
    assert not any(hasattr(each, "_kernel") for each in stack_for(load_case("stu")).modules())
