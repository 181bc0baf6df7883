"""A prebuilt schedule changes no result, and one of another batch is refused."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hstu_ops import build_schedule
from ut.support.backends import KERNELS, needs_gpu, on_backends
from ut.support.harness import capture
from ut.support.small_calls import assert_equal, attend, batch, indices, with_grads


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("built", ["eagerly", "in_inference_mode", "inside_a_graph", "outside_a_graph"])
def test_a_schedule_changes_no_result(backend, built):
    """Only the kernels read a schedule, so it takes their cases to see a wrong one."""

    def scheduled(q, k, v, offsets, schedule):
        schedule = build_schedule(offsets, 145, **options) if schedule is None else schedule
        return attend(q, k, v, offsets, schedule=schedule, **options, **backend.keywords)

    def results(out):
        return with_grads(out, *inputs[:3]) if out.requires_grad else out

    function = torch.compile(scheduled, backend="aot_eager", fullgraph=True) if "graph" in built else scheduled
    with torch.inference_mode(built == "in_inference_mode"):
        inputs = batch(5, 140, dtype=torch.float16)
        options = {"num_targets": indices(1, 4), "contextual_seq_len": indices(2, 0)}
        schedule = build_schedule(inputs[3], 145, **options) if built == "outside_a_graph" else None
        actual = results(function(*inputs, schedule))
        assert_equal(actual, results(attend(*inputs, **options, **backend.keywords)))


@pytest.mark.parametrize("wrong", ["seq_offsets", "rows", "num_targets", "contextual_seq_len"])
def test_a_schedule_of_another_batch_is_an_error(wrong):
    q, k, v, offsets = batch(5, 9)
    options = {"num_targets": indices(1, 2), "contextual_seq_len": 2}
    other = {"seq_offsets": indices(0, 9, 14), "rows": 15, "num_targets": None, "contextual_seq_len": 3}[wrong]
    schedule = build_schedule(**{"seq_offsets": offsets, "rows": 14, **options, wrong: other})
    with pytest.raises(ValueError, match=f"schedule must be built .*{wrong}"):
        attend(q, k, v, offsets, schedule=schedule, **options)


@pytest.mark.parametrize("changed", ["seq_offsets", "num_targets", "contextual_seq_len"])
def test_a_stale_schedule_is_an_error(changed):
    q, k, v, offsets = batch(5, 9)
    options = {"num_targets": indices(1, 2), "contextual_seq_len": indices(1, 1)}
    schedule = build_schedule(offsets, 14, **options)
    options.get(changed, offsets)[1] += 1
    with pytest.raises(ValueError, match="schedule is stale"):
        attend(q, k, v, offsets, schedule=schedule, **options)


@pytest.mark.parametrize("changed", ["seq_offsets", "num_targets", "contextual_seq_len"])
@torch.inference_mode()
def test_inference_tensors_may_change_under_a_schedule(backend, changed):
    """PyTorch does not count their changes."""
    q, k, v, offsets = batch(5, 9, dtype=torch.float16)
    options = {"num_targets": indices(1, 2), "contextual_seq_len": indices(1, 1)}
    schedule = build_schedule(offsets, 14, **options)
    options.get(changed, offsets)[1] += 2
    options |= backend.keywords
    assert_equal(attend(q, k, v, offsets, schedule=schedule, **options), attend(q, k, v, offsets, **options))


@needs_gpu
@on_backends(KERNELS)
@torch.no_grad()
def test_a_graph_does_not_replay_a_schedule_built_outside_it(backend):
    q, k, v, offsets = batch(5, 140, dtype=torch.float16)
    options = {"num_targets": indices(1, 4), "contextual_seq_len": indices(2, 0)}
    schedule = build_schedule(offsets, 145, **options)
    options |= backend.keywords
    graph, out = capture(lambda: attend(q, k, v, offsets, schedule=schedule, **options))
    offsets[1] = 131
    graph.replay()
    assert_equal(out, attend(q, k, v, offsets, **options))


def test_a_compiled_call_never_reads_a_table_that_it_cannot_check():
    q, k, v, offsets = batch(5, 9)
    schedule = build_schedule(offsets, 14)
    offsets[1] += 1
    counter = CompileCounterWithBackend("aot_eager")
    out = torch.compile(attend, backend=counter, fullgraph=True)(q, k, v, offsets, schedule=schedule)
    assert_equal(out, attend(q, k, v, offsets))
    mha = torch.ops.hstu_ops.mha.default
    (call,) = counter.graphs[0].graph.find_nodes(op="call_function", target=mha)
    given = dict(zip((argument.name for argument in mha._schema.arguments), call.args, strict=False)) | call.kwargs
    assert given.get("schedule") is None
