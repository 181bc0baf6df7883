"""The stack under torch.compile, fx, export, activation checkpointing and CUDA graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ut.support.backends import DEVICE, ON_GPU, needs_gpu
from ut.support.layer_reference import LAYER_KERNELS, assert_close, expect, make_batch, make_stack, run

on_kernels = pytest.mark.parametrize("kernel", LAYER_KERNELS)
FEATURES = {"num_layers": 2, "position_bias_len": 5, "time_bias_buckets": 12}


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.compiles
@on_kernels
def test_one_compiled_graph_serves_other_batches(kernel):
    stack = make_stack(kernel="auto" if ON_GPU and kernel == "triton" else kernel, **FEATURES)
    compiler = "aot_eager" if kernel == "pytorch" else "inductor"  # Inductor's C++ for all of a layer is slow to build
    compiled = torch.compile(stack, fullgraph=True, dynamic=True, backend=compiler)
    for index, lengths in enumerate([[9, 0, 14], [3, 2, 8, 4, 1]]):
        batch = make_batch(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(run(stack, batch, compiled), expect(stack, batch))
    assert not any(value.any() for value in run(stack, make_batch([0, 0, 0]), compiled).values())


@on_kernels
def test_compiled_with_dropout_group_norm_and_autocast(kernel):
    stack, batch = make_stack(kernel=kernel, output_dropout_ratio=0.5, use_group_norm=True), make_batch()
    results = []
    for function in stack, torch.compile(stack, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        results.append(run(stack, batch, torch.autocast(DEVICE.type, torch.float16)(function)))
    assert_close(*results, limit=torch.finfo(torch.float16).eps)


@on_kernels
@pytest.mark.parametrize("tracer", ["fx", "export"])
def test_a_traced_stack_serves_other_batches(kernel, tracer):
    stack, batch = make_stack(kernel=kernel, **FEATURES), make_batch([3, 2, 8, 4])
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(stack)
    else:
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in batch}
        traced = torch.export.export(stack, (), make_batch(), dynamic_shapes=shapes).module()
    assert torch.equal(traced(**batch), stack(**batch))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
@on_kernels
def test_a_jit_traced_stack_is_saved_and_serves_other_batches(kernel, tmp_path):
    stack, batch = make_stack(kernel=kernel, **FEATURES), make_batch([3, 2, 8, 4])

    class Positional(torch.nn.Module):
        """`torch.jit.trace` passes no keyword-only argument."""

        def __init__(self):
            super().__init__()
            self.stack = stack

        def forward(self, x, seq_offsets, num_targets, timestamps):
            return self.stack(x, num_targets, seq_offsets=seq_offsets, timestamps=timestamps)

    torch.jit.trace(Positional(), tuple(make_batch([5, 2]).values()), check_trace=False).save(tmp_path / "stack.pt")
    loaded = torch.jit.load(tmp_path / "stack.pt")
    assert_close(run(loaded.stack, batch, loaded), expect(stack, batch))


@on_kernels
def test_activation_checkpointing_repeats_the_dropout(kernel):
    stack, batch = make_stack(kernel=kernel, output_dropout_ratio=0.5), make_batch()
    torch.manual_seed(0)
    expected = run(stack, batch)
    torch.manual_seed(0)
    # PyTorch restores the generators of only those GPUs that hold a positional argument.
    assert_close(run(stack, batch, lambda x, **given: checkpoint(stack, x, use_reentrant=False, **given)), expected)


@pytest.mark.skipif("triton" not in LAYER_KERNELS, reason="needs Triton")
@pytest.mark.parametrize("recompute", [False, True])
def test_the_layers_ops_pass_opcheck(recompute):
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls[op] = args
            return op(*args, **kwargs or {})

    stack = make_stack(kernel="triton", recompute=recompute, output_dropout_ratio=0.5, position_bias_len=3)
    with Recorder():
        run(stack, make_batch([5, 2]))
    for op in torch.ops.hstu_ops.layer.default, torch.ops.hstu_ops.layer_backward.default:
        args = [each.detach() if torch.is_tensor(each) else each for each in calls[op]]
        assert set(torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor")).values()) == {
            "SUCCESS"
        }


@needs_gpu
def test_a_cuda_graph_draws_new_dropout_and_takes_new_offsets():
    stack, batch = make_stack(num_layers=2, output_dropout_ratio=0.5), make_batch()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())

    def step():
        y = stack(**batch)
        return {"y": y.detach(), "x": torch.autograd.grad(y.square().sum(), batch["x"])[0]}

    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = step()
    batch["seq_offsets"][1:3] = torch.tensor([4, 12], device=DEVICE)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_close(captured, step())
