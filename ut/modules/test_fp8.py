"""Layers with `fp8_projections`."""

import dataclasses
import io

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from bench.one_process import run_together
from hstu_ops import HSTUConfig, HSTUStack, PagedKVCache
from hstu_ops.compat import STULayer, STULayerConfig, STUStack
from hstu_ops.deploy import compile_package
from hstu_ops.distributed import ContextParallel
from ut.support.backends import DEVICE, ON_GPU, Backend, needs_gpu
from ut.support.context_cases import sharded
from ut.support.fp8_layers import LIMIT, VARIANTS, fp8_sequences_are_isolated, fp8_stack
from ut.support.fp8_reference import needs_fp8
from ut.support.launches import watching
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
    serve,
)

pytestmark = [needs_fp8, pytest.mark.filterwarnings("error:hstu_ops")]
on_kernels = pytest.mark.parametrize("kernel", LAYER_KERNELS)


@on_kernels
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_rounds_as_specified_and_serves(variant, kernel):
    stack = fp8_stack(kernel=kernel, **VARIANTS[variant])
    batch = make_batch(config=stack.config)
    expected = expect(stack, batch)
    for _ in range(3 if ON_GPU or variant == "padded" else 1):  # the third is a replay
        assert_close(run(stack, batch), expected, LIMIT)
    assert_close(*serve(stack), LIMIT)


@on_kernels
@pytest.mark.parametrize("recompute", [False, True])
def test_only_the_targets(kernel, recompute):
    stack, batch = fp8_stack(kernel=kernel, recompute=recompute), make_batch() | {"target_rows": 8}
    assert_close(run(stack, batch), expect(stack, batch), LIMIT)


@on_kernels
def test_the_backward_sees_the_forwards_dropout(kernel):
    factors = kept_factors(kernel, 0.5, seed=5)
    stack, batch = fp8_stack(kernel=kernel, output_dropout_ratio=0.5), make_batch()
    torch.manual_seed(5)
    assert_close(run(stack, batch), expect(stack, batch, factors), LIMIT)


@on_kernels
def test_no_rows_keep_every_parameter_in_the_graph(kernel):
    results = run(fp8_stack(kernel=kernel), make_batch([0, 0]))
    assert results["y"].shape == (0, SMALL.embedding_dim) and not any(value.any() for value in results.values())


@on_kernels
@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * ON_GPU], ids=str)
def test_under_autocast_it_is_as_near_to_fp64_as_the_docs_say(kernel, dtype):
    config = HSTUConfig(64, 2, 32, 32, 40, output_dropout_ratio=0.0, residual=False)
    stack, batch = fp8_stack(config, kernel=kernel), make_batch([30, 11], config)
    results = run(stack, batch, torch.autocast(DEVICE.type, dtype)(stack.forward))
    errors = relative_errors(results, expect(make_stack(config), batch))
    assert results["y"].dtype == torch.float32 and 0.02 < min(errors.values()) and max(errors.values()) < 0.12


@on_kernels
def test_a_loss_scale_changes_no_digit(kernel):
    stack, batch = fp8_stack(kernel=kernel), make_batch([6])
    y, leaves = stack(**batch), [batch["x"], *stack.parameters()]
    dy = torch.randn_like(y)
    plain = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    for scale in 2.0**-60, 2.0**60:
        scaled = torch.autograd.grad(y, leaves, dy * scale, retain_graph=True)
        assert all(torch.equal(first * scale, second) for first, second in zip(plain, scaled, strict=True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@on_kernels
@pytest.mark.parametrize("poison", ["1e15", "inf", "nan"])
def test_one_sequence_changes_no_bit_of_another(kernel, poison):
    fp8_sequences_are_isolated(Backend(kernel, kernel), "padded", (5, 4), 1, poison)


@on_kernels
def test_a_change_of_the_weights_that_nothing_reports_is_seen(kernel):
    stack, batch = fp8_stack(kernel=kernel), make_batch([5])
    with torch.no_grad():
        for _ in range(3):
            stack(**batch)
        for each in stack.parameters():
            each.data.mul_(-0.3)
        y = stack(**batch)
    assert_close({"y": y}, {"y": expect(stack, batch)["y"]}, LIMIT)


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
def test_states_and_caches_pass_between_the_two_kinds(dtype):
    stacks, x = (make_stack(num_layers=2), fp8_stack(num_layers=2)), make_batch([8])["x"].detach()
    assert stacks[0].state_dict().keys() == stacks[1].state_dict().keys()
    for filler, scorer in stacks, stacks[::-1]:
        scorer.load_state_dict(filler.state_dict())
        filled, cache = (PagedKVCache(filler.config, 4, 4, device=DEVICE, dtype=dtype) for _ in stacks)
        filler.prefill(filled, [0], (x[:7], torch.tensor([0, 7], device=DEVICE)))
        cache.load_state_dict(filled.state_dict(), stack=scorer)
        y, _ = scorer.append(cache, [0], (x[7:], torch.tensor([0, 1], device=DEVICE)))
        with torch.no_grad():
            right = stacks[0](x, seq_offsets=torch.tensor([0, 8], device=DEVICE))
        assert 1e-4 < relative_errors({"y": y}, {"y": right[7:]})["y"] < 0.15


def test_a_pickle_keeps_the_choice_and_an_older_one_has_none():
    stack, batch, file = fp8_stack(), make_batch([5]), io.BytesIO()
    torch.save(stack, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(**batch), stack(**batch))
    del loaded.layers[0].fp8_projections
    assert torch.equal(loaded(**batch), make_stack()(**batch))


@on_kernels
def test_generative_recommenders_stack_takes_it_as_an_attribute(kernel):
    config = STULayerConfig(SMALL.embedding_dim, SMALL.num_heads, SMALL.hidden_dim, SMALL.attention_dim, 0.0)
    theirs, stack, batch = STUStack([STULayer(config)]).to(DEVICE), fp8_stack(), make_batch([12])
    theirs.recursive_setattr("fp8_projections", False)
    theirs.fp8_projections = True
    theirs.set_hammer_kernel(kernel)
    stack.load_state_dict(theirs.state_dict())
    x, offsets, targets = batch["x"], batch["seq_offsets"], batch["num_targets"]
    right = expect(stack, batch | {"max_seq_len": 12})["y"]
    with torch.no_grad():
        whole = theirs(x, offsets.diff(), offsets, 12, targets)
        cached = theirs(x, offsets.diff(), offsets, 12, targets, 8, offsets.diff() - targets)
        results = {"whole": whole, "cached": cached, "delta": theirs.cached_forward(x[8:], targets)}
    assert_close(results, {"whole": right, "cached": right, "delta": right[8:]}, LIMIT)


def test_the_keyword_is_a_bool():
    with pytest.raises(TypeError, match="fp8_projections must be True or False, got 'no'"):
        HSTUStack(SMALL, fp8_projections="no")


@on_kernels
def test_the_attribute_is_a_bool(kernel):
    stack = make_stack(kernel=kernel)
    with pytest.raises(TypeError, match="fp8_projections must be True or False, got 'no'"):
        stack.fp8_projections = "no"
    stack.layers[0].fp8_projections = "no"
    with pytest.raises(TypeError, match="fp8_projections must be True or False, got 'no'"):
        stack(**make_batch([5]))


def test_a_stacks_attribute_switches_every_layer_even_in_a_wrapper():
    stack, batch = make_stack(num_layers=2), make_batch([5])
    stack.layers[1] = checkpoint_wrapper(stack.layers[1])
    for choice in True, False:
        stack.fp8_projections = choice
        assert stack.fp8_projections is choice
        assert torch.equal(stack(**batch), make_stack(num_layers=2, fp8_projections=choice)(**batch))


@on_kernels
@pytest.mark.parametrize("tracer", ["compile", "export", "fx"])
def test_a_traced_stack_has_the_same_result_and_gradients(kernel, tracer):
    stack, batch = fp8_stack(kernel=kernel), make_batch([3, 2, 8, 4])
    if tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(stack, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    elif tracer == "export":
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in batch}
        traced = torch.export.export(stack, (), make_batch(), dynamic_shapes=shapes).module()
    else:
        traced = torch.fx.symbolic_trace(stack)
    assert_close(run(traced if tracer == "export" else stack, batch, traced), expect(stack, batch), LIMIT)


@pytest.mark.parametrize("kernel", LAYER_KERNELS[1:])
def test_a_package_is_refused(kernel, tmp_path):
    program = torch.export.export(fp8_stack(kernel=kernel), (), make_batch())
    with pytest.raises(NotImplementedError, match="a package cannot hold fp8_projections"):
        compile_package(program, tmp_path / "model.pt2")


@on_kernels
def test_ranks_that_share_a_sequence_add_up_to_one_process(kernel):
    def on_a_rank(group):
        stack, batch = fp8_stack(kernel=kernel), make_batch([12])
        parallel = ContextParallel(batch["seq_offsets"], group)
        return run(stack, batch, lambda **batch: parallel.gather(stack(**sharded(parallel, batch), parallel=parallel)))

    first, second = run_together(2, on_a_rank)
    total = {name: first[name] + second[name] for name in first} | {"y": first["y"]}
    assert_close(total, expect(fp8_stack(), make_batch([12])), LIMIT)


@needs_gpu
@pytest.mark.parametrize("changes", [{}, {"embedding_dim": 100, "hidden_dim": 50, "attention_dim": 50}], ids=str)
def test_a_large_batch_trains_under_a_cuda_graph(changes):
    config = dataclasses.replace(HSTUConfig(128, 2, 64, 64, 300, output_dropout_ratio=0.0), **changes)
    stack = fp8_stack(config, dtype=torch.bfloat16)
    batch, stream = make_batch([300, 0, 211, 1] * 36 + [5], config, torch.bfloat16), torch.cuda.Stream()
    leaves, graph = [batch["x"], *stack.parameters()], torch.cuda.CUDAGraph()

    def step():
        y = stack(**batch)
        return y.detach(), *torch.autograd.grad(y, leaves, y)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            with watching() as work:
                step()
    assert not work.through_triton
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for each in leaves:
        each.data.mul_(-1.5)
    graph.replay()
    assert all(map(torch.equal, captured, step()))
    assert_close(run(stack, batch), expect(stack, batch), LIMIT)


@needs_gpu
def test_a_serving_graph_follows_the_attribute():
    stack, x = make_stack(dtype=torch.bfloat16), make_batch([8], dtype=torch.bfloat16)["x"].detach()
    cache, offsets = PagedKVCache(stack.config, 4, 4, device=DEVICE, dtype=x.dtype), torch.tensor([0, 4], device=DEVICE)
    stack.prefill(cache, [0], x[:4], seq_offsets=offsets)
    stack.warm_up(cache, 1, 4, progress=False)
    plain = stack.score_candidates(cache.snapshot([0]), x[4:], seq_offsets=offsets)
    stack.layers[0].fp8_projections = True
    scores = [stack.score_candidates(cache.snapshot([0]), x[4:], seq_offsets=offsets) for _ in range(5)]
    assert all(0.01 < relative_errors({"y": each.float()}, {"y": plain.float()})["y"] < 0.15 for each in scores)
