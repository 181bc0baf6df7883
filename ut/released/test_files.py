"""What commit 1896a77 saved opens whole, and computes what it did then. `write.py` beside the files made them."""

import copy
import gzip
import io
import pickle

import pytest
import torch
from torch.export.passes import move_to_device_pass

import hstu_ops
from hstu_ops import CacheSnapshot, HSTUConfig, HSTUStack, Kernel, PagedKVCache, PageTable, RelativeBias
from ut.support.backends import DEVICE, PORTABLE
from ut.support.paths import FIXTURES

FOLDER = FIXTURES / "1896a77"
EXPECTED = torch.load(FOLDER / "expected.pt")
CONFIG = HSTUConfig(
    8, 2, 4, 4, 6, num_layers=2, output_dropout_ratio=0.0, max_attn_len=5, global_prefix_len=1, target_group_size=2,
    position_bias_len=3, time_bias_buckets=6, bias_per_head=True,
)  # fmt: skip

loads_programs = pytest.mark.skipif(
    torch.__version__ < EXPECTED["torch"], reason=f"the programs were exported by torch {EXPECTED['torch']}"
)
under_either_loader = pytest.mark.parametrize("weights_only", [True, False])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


def inputs_of(name, device="cpu"):
    return {
        key: value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        if torch.is_tensor(value)
        else value
        for key, value in EXPECTED[name]["given"].items()
    }


def assert_as_then(name, function, device="cpu"):
    given, grads = inputs_of(name, device), EXPECTED[name]["grads"]
    out = function(given)
    assert_close(out, EXPECTED[name]["out"])
    if grads:
        out.square().sum().backward()
    for key, expected in grads.items():
        assert_close(given[key].grad, expected)


def load_stack(device="cpu"):
    stack = HSTUStack(CONFIG, device=device)
    stack.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    return stack


def load_program(name):
    return torch.export.load(io.BytesIO(gzip.decompress((FOLDER / f"{name}.pt2.gz").read_bytes())))


def live_snapshot(stack):
    cache = PagedKVCache(CONFIG, 8, 4)
    stack.prefill(cache, ["a", "b", "c"], **EXPECTED["histories"])
    return cache.snapshot(["c", "a", "b"])


def test_a_state_dict():
    stack = load_stack(DEVICE)
    assert_as_then("stack", lambda given: stack(**given), DEVICE)


def test_an_optimizer_resumes_to_the_same_next_step():
    stack = load_stack()
    optimizer = torch.optim.AdamW(stack.parameters())
    optimizer.load_state_dict(torch.load(FOLDER / "optimizer.pt"))
    stack(**inputs_of("stack")).square().mean().backward()
    optimizer.step()
    # An optimizer's state goes by the parameters' order, and not by their names.
    assert [name for name, _ in stack.named_parameters()] == list(EXPECTED["next_step"])
    for name, parameter in stack.named_parameters():
        assert_close(parameter, EXPECTED["next_step"][name])


def test_a_pickled_config_kernel_and_bias():
    config, kernel, bias = pickle.loads((FOLDER / "values.pickle").read_bytes())
    assert (config, hash(config), kernel, bias) == (CONFIG, hash(CONFIG), Kernel.TRITON, RelativeBias())
    stack = HSTUStack(config)
    stack.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_as_then("stack", lambda given: stack(**given))


def test_a_pickled_stack_trains_serves_and_saves():
    stack = torch.load(FOLDER / "whole_stack.pt", weights_only=False)
    assert_as_then("stack", lambda given: stack(**given))
    assert_as_then("scorer", lambda given: stack.score_candidates(live_snapshot(stack), **given))
    HSTUStack(CONFIG).load_state_dict(stack.state_dict())
    moved = copy.deepcopy(stack).to(DEVICE)
    assert_as_then("stack", lambda given: moved(**given), DEVICE)


@pytest.mark.parametrize(("file", "name"), [("fx_stack", "stack"), ("fx_functions", "fx_functions")])
def test_a_pickled_fx_graph(file, name):
    graph = torch.load(FOLDER / f"{file}.pt", weights_only=False)
    assert_as_then(name, lambda given: graph(**given))


@under_either_loader
def test_a_saved_snapshot(weights_only):
    snapshot = torch.load(FOLDER / "snapshot.pt", weights_only=weights_only)
    assert type(snapshot) is CacheSnapshot
    assert_as_then("scorer", lambda given: load_stack().score_candidates(snapshot, **given))


@under_either_loader
def test_a_saved_page_table(weights_only):
    table = torch.load(FOLDER / "page_table.pt", weights_only=weights_only)
    assert type(table) is PageTable
    q, k, v, _ = inputs_of("paged").values()
    out = hstu_ops.delta_hstu_mha(8, 0.5, q, k, v, table.seq_offsets(4), page_table=table)
    assert_close(out, EXPECTED["paged"]["out"])


@loads_programs
@pytest.mark.parametrize("name", ["plain", "every_option", "delta", "paged", "stack"])
def test_an_exported_program_takes_another_batch(name):
    assert_as_then(name, load_program(name).module())


@loads_programs
def test_an_exported_program_draws_the_dropout_of_an_eager_call():
    program, given = load_program("dropout").module(), inputs_of("dropout")
    torch.manual_seed(0)
    out = program(given)
    torch.manual_seed(0)
    assert torch.equal(out, hstu_ops.hstu_mha(8, 0.5, **given, dropout_pr=0.25))
    assert not torch.equal(out, program(given))


@loads_programs
@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
def test_an_exported_stack_of_fused_layers():
    program = load_program("fused_stack")
    assert len(program.graph.find_nodes(op="call_function", target=torch.ops.hstu_ops.layer.default)) == 2
    assert_as_then("fused_stack", move_to_device_pass(program, DEVICE).module(), DEVICE)


@loads_programs
@pytest.mark.parametrize("source", ["live", "saved"])
def test_an_exported_scorer(source):
    snapshot = live_snapshot(load_stack()) if source == "live" else torch.load(FOLDER / "snapshot.pt")
    scorer = load_program("scorer").module()
    assert_as_then("scorer", lambda given: scorer({"snapshot": snapshot} | given))
