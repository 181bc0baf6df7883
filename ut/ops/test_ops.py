"""The ops inside the rest of PyTorch: compile, export, autocast, checkpointing, fx and CUDA graphs."""

import enum
import io

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hstu_ops import Kernel, RelativeBias, build_schedule, delta_hstu_mha, hstu_mha, record_backends
from hstu_ops._call import Call
from ut.support import layer_reference
from ut.support.backends import DEVICE, ON_GPU, needs_gpu, needs_triton
from ut.support.small_calls import DIM, HEADS, assert_equal, attend, batch, every_option, indices, leaf, with_grads

ops = torch.ops.hstu_ops

# Some calls here are ones that only the PyTorch path serves.
pytestmark = pytest.mark.filterwarnings("ignore:hstu_ops. using the much slower")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


class TwoLayers(torch.nn.Module):
    def forward(self, q, k, v, offsets, targets):
        schedule = build_schedule(offsets, q.shape[0], targets, 1)
        for _ in range(2):
            q = attend(q, k, v, offsets, num_targets=targets, contextual_seq_len=1, schedule=schedule)
        return q


def test_the_schema_is_the_fields_of_call():
    schema = ops.mha.default._schema.arguments
    assert tuple(each.name for each in schema) == Call._fields
    assert {each.name: each.default_value for each in schema if each.has_default_value()} == Call._field_defaults


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_batch():
    def layer(max_seq_len, window, q, k, v, offsets, targets):
        schedule = build_schedule(offsets, q.shape[0], targets)
        options = {"num_targets": targets, "max_attn_len": window, "schedule": schedule, "deterministic": True}
        return hstu_mha(max_seq_len, 0.5, q, k, v, offsets, kernel=Kernel.AUTO, **options)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for window, lengths in [(4, (5, 9, 3)), (6, (40, 2, 2, 7)), (50, (150, 3, 8, 8, 2))]:
        inputs = (max(lengths), window, *batch(*lengths), indices(*[1] * len(lengths)))
        assert_equal(with_grads(compiled(*inputs), *inputs[2:5]), with_grads(layer(*inputs), *inputs[2:5]))


def test_compile_with_every_option():
    q, k, v, offsets = batch(5, 9)
    options = every_option(14)
    leaves = (q, k, v, options["attn_scale"], options["attn_bias"], *options["relative_bias"][:2])
    results = []
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)):
        torch.manual_seed(1)
        results.append(with_grads(function(q, k, v, offsets, dropout_pr=0.25, **options), *leaves))
    assert_equal(*results)


def test_compile_delta():
    _, k, v, offsets = batch(5, 9, 4)
    inputs = (8, 0.5, leaf(6, HEADS, DIM), k, v, offsets)
    compiled = torch.compile(delta_hstu_mha, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_equal(compiled(*inputs), delta_hstu_mha(*inputs))


def test_a_compiled_call_still_checks_its_input():
    q, k, v, offsets = batch(5, 9)
    with pytest.raises(ValueError, match="v must have shape"):
        torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k, v[:-1], offsets)


def backward_into_one_buffer(uvqk, weight, offsets, dout):
    _, v, q, k = uvqk.unflatten(1, (4, HEADS, DIM)).unbind(1)
    width = HEADS * DIM
    buffer = uvqk @ weight  # stands for du, and needs no generated kernel
    columns = [2 * width, 3 * width, width]
    ops.mha_backward_into(buffer, columns, dout, [False] * 3, 8, 0.5, q, k, v, offsets, deterministic=True)
    return buffer


def test_gradients_land_in_one_buffer_and_compile_copies_none():
    uvqk, offsets = leaf(14, 4 * HEADS * DIM), indices(0, 5, 14)
    u, v, q, k = uvqk.unflatten(1, (4, HEADS, DIM)).unbind(1)
    dout = torch.randn_like(q)
    (expected,) = torch.autograd.grad([attend(q, k, v, offsets), u.square().sum()], uvqk, [dout, None])
    inputs = (uvqk.detach(), 2 * torch.eye(4 * HEADS * DIM, device=DEVICE), offsets, dout)
    assert_equal(backward_into_one_buffer(*inputs), expected)

    compiled = torch.compile(backward_into_one_buffer, fullgraph=True, dynamic=True)
    actual, (code,) = run_and_get_code(compiled, *inputs)
    assert_equal(actual, expected)
    assert code.count(f"= empty_strided_{DEVICE.type}(") == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_takes_other_batches(strict):
    rows, sequences = torch.export.Dim("rows"), torch.export.Dim("sequences")
    shapes = [{0: rows}] * 3 + [{0: sequences + 1}, {0: sequences}]
    program = torch.export.export(
        TwoLayers(), (*batch(5, 9, 4), indices(1, 2, 0)), dynamic_shapes=shapes, strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    inputs = (*batch(140, 3, 7, 2), indices(5, 1, 0, 1))
    assert_equal(torch.export.load(file).module()(*inputs), TwoLayers()(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
def test_a_jit_trace_that_builds_a_schedule_serves_other_batches():
    file = io.BytesIO()
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(TwoLayers(), (*batch(5, 9), indices(1, 2)), check_trace=False), file)
        file.seek(0)
        inputs = (*batch(140, 3, 7, 2), indices(5, 1, 0, 1))
        assert_equal(torch.jit.load(file)(*inputs), TwoLayers()(*inputs))


def test_fx_traces_through_the_public_functions():
    def model(q, k, v, offsets, targets, table):
        out = TwoLayers().forward(q, k, v, offsets, targets)
        return delta_hstu_mha(8, 0.5, out[:2], k, v, offsets, kernel=Kernel.AUTO, relative_bias=RelativeBias(table))

    inputs = (*batch(5, 9), indices(1, 2), leaf(1, 5))
    assert_equal(torch.fx.symbolic_trace(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("how", ["eager", "inference", "compiled"])
def test_autocast_casts_q_k_and_v(how):
    q, k, v, offsets = batch(5, 9)
    expected = with_grads(attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), offsets), q, k, v)
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if how == "compiled" else attend
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode(how == "inference"):
        out = function(q, k.bfloat16(), v, offsets)
        assert_equal(out, expected[0])
        if how != "inference":
            assert_equal(with_grads(out, q, k, v), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_draw_and_keeps_the_schedule(reentrant):
    *qkv, offsets = batch(5, 9)
    schedule = build_schedule(offsets, 14)

    def layer(q, k, v, offsets):
        return attend(q, k, v, offsets, dropout_pr=0.5, schedule=schedule).square()

    torch.manual_seed(1)
    expected = with_grads(layer(*qkv, offsets), *qkv)
    torch.manual_seed(1)
    out = checkpoint(layer, *qkv, offsets, use_reentrant=reentrant)
    out.sum().backward()
    assert_equal((out, *(each.grad for each in qkv)), expected)


@needs_gpu
def test_a_cuda_graph_draws_new_dropout_on_each_replay():
    inputs = [each.detach() for each in batch(50, 90, dtype=torch.bfloat16)]
    attend(*inputs, dropout_pr=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*inputs, dropout_pr=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, out)


@needs_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "error"), [({"kernel": "pytorch"}, ValueError), ({"validate": True}, RuntimeError)]
)
def test_what_needs_a_sync_refuses_capture(options, error):
    inputs = batch(5, 9)
    with pytest.raises(error, match="CUDA graph cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        attend(*inputs, **options)


def test_meta_tensors():
    q, k, v, offsets = (each.to("meta") for each in batch(5, 9))
    results = with_grads(attend(q, k, v[..., :4], offsets, schedule=build_schedule(offsets, 14)), q, k, v)
    assert [(each.is_meta, each.shape[2]) for each in results] == [(True, 4)] + [(True, DIM)] * 3
    with pytest.raises(ValueError, match="k must have shape"):
        attend(q, k[1:], v, offsets)


def test_flops_count_the_pairs_inside_each_sequence():
    q, k, v, offsets = batch(5, 9)
    with FlopCounterMode(display=False) as counter:
        with_grads(attend(q, k, v, offsets), q)
    one_product = 2 * (5 * 5 + 9 * 9) * HEADS * DIM
    assert counter.get_flop_counts()["Global"] == {ops.mha: 2 * one_product, ops.mha_backward: 5 * one_product}


@needs_triton
@pytest.mark.parametrize("recompute", [False, True])
def test_a_stack_counts_the_same_flops_on_the_kernels(recompute):
    def flops(kernel, backward):
        stack = layer_reference.make_stack(kernel=kernel, recompute=recompute, num_layers=2)
        with FlopCounterMode(display=False) as counter:
            y = stack(**layer_reference.make_batch())
            if backward:
                y.sum().backward()
        return counter.get_total_flops()

    for backward in False, True:
        assert flops("triton", backward) == flops("pytorch", backward) > 0


def test_double_backward_is_an_error():
    q, k, v, offsets = batch(5, 9)
    (dq,) = torch.autograd.grad(attend(q, k, v, offsets).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (dq.square().sum() + k.sum()).backward()


@pytest.mark.parametrize("shape", [(), (14,)])
def test_the_gradient_of_attn_scale_ignores_padding(shape):
    q, k, v, _ = batch(14, dtype=torch.float64)
    scale, offsets = leaf(*shape, dtype=torch.float64), indices(2, 5, 11)
    assert torch.autograd.gradcheck(lambda scale: attend(q, k, v, offsets, attn_scale=scale), scale, fast_mode=True)
    dout = torch.randn_like(v)
    expected = torch.autograd.grad(attend(q, k, v, offsets, attn_scale=scale), scale, dout)
    for tensor in (q, k, v, dout):
        tensor.detach()[[0, 1, 11, 12, 13]] = torch.nan
    assert_equal(torch.autograd.grad(attend(q, k, v, offsets, attn_scale=scale), scale, dout), expected)


HammerKernel = enum.Enum("HammerKernel", ["PYTORCH", "CUDA", "TLX", "TRITON_CC", "CUTEDSL", "CUTLASS"])


@pytest.mark.parametrize("kernel", ["auto", "pytorch", Kernel.AUTO, Kernel.PYTORCH, *HammerKernel])
def test_kernels_go_by_name(kernel):
    q, k, v, offsets = batch(5, 9)
    with record_backends() as served:
        with_grads(attend(q, k, v, offsets, kernel=kernel), q)
    backend = "triton" if ON_GPU and kernel not in ("pytorch", Kernel.PYTORCH, HammerKernel.PYTORCH) else "pytorch"
    assert served == [("forward", backend), ("backward", backend)]
