"""Other weights, another config or a damaged snapshot never give scores."""

import copy
import dataclasses

import pytest
import torch
from torch.nn.utils import parametrize, prune

from hstu_ops import HSTUStack
from hstu_ops.serving import _audit
from ut.support.backends import DEVICE, ON_GPU, PORTABLE, needs_gpu
from ut.support.layer_reference import make_stack
from ut.support.paths import FIXTURES
from ut.support.serving import BIAS, Server, assert_refused, flip_a_bit

USERS = ["a", "b", "c"]
needs_triton = pytest.mark.skipif(not PORTABLE, reason="needs Triton")


@pytest.fixture(autouse=True)
def without_validation(monkeypatch):
    monkeypatch.delenv("HSTU_OPS_VALIDATE", raising=False)


def served(**changes):
    server = Server(make_stack(kernel="pytorch", num_layers=2, **BIAS, **changes))
    server.prefill(USERS, [10, 0, 3])
    return server, server.cache.snapshot(USERS, max_pages=5), server.draw(USERS, [2, 1, 2])


def fused_step(stack):
    for weight in stack.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(stack.parameters(), fused=True).step()


def swap(first, second):
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


CHANGES = {
    "fused step": fused_step,
    "two elements swapped": lambda s: swap(*s.layers[1].output.weight.data[0, :2]),
    "two rows swapped": lambda s: swap(*s.layers[0].projection.weight.data[:2]),
    "two tensors swapped": lambda s: swap(s.layers[0].output.norm_weight.data, s.layers[0].output.norm_bias.data),
    "layers reversed": lambda s: setattr(s, "layers", s.layers[::-1]),
    "signs flipped": lambda s: s.layers[0].output.weight.data.neg_(),
    "pruned": lambda s: prune.l1_unstructured(s.layers[0].projection, "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_refused_by_every_call(change):
    server, snapshot, new = served()
    CHANGES[change](server.stack)
    assert_refused(server.stack, snapshot, new, "weights changed")
    for call, users in (server.append, ["a"]), (server.prefill, ["d"]), (server.score, ["a"]):
        with pytest.raises(RuntimeError, match="weights changed"):
            call(users, [1])
    assert server.cache.users() == USERS and server.cache.lengths(USERS) == [10, 0, 3]


def test_one_bit_of_any_weight_counts_and_equal_values_pass():
    server, snapshot, new = served()
    for choice in range(len(list(server.stack.parameters()))):
        flip_a_bit(server.stack, choice)
        assert_refused(server.stack, snapshot, new, "weights changed")
        flip_a_bit(server.stack, choice)
    server.stack.load_state_dict(copy.deepcopy(server.stack.state_dict()), assign=True)
    server.check(copy.deepcopy(server.stack).score_candidates(snapshot, **new), USERS, new)
    server.append(["a"], [1])


def test_a_parametrised_weight_is_served_until_its_source_changes():
    stack = make_stack(kernel="pytorch")
    parametrize.register_parametrization(stack.layers[0].projection, "weight", torch.nn.Tanh())
    server = Server(stack)
    history, new = server.draw(["a"], [5]), server.draw(["a"], [2])
    stack.prefill(server.cache, ["a"], **history)
    snapshot = server.cache.snapshot(["a"])
    assert stack.score_candidates(snapshot, **new).isfinite().all()
    stack.layers[0].projection.parametrizations.weight.original.data[0, 0] += 1
    assert_refused(stack, snapshot, new, "weights changed")


def test_equal_weights_under_another_config_are_refused():
    server, snapshot, new = served()

    def twin(**changes):
        stack = HSTUStack(dataclasses.replace(server.stack.config, **changes), kernel="pytorch", device=DEVICE)
        stack.load_state_dict(dict(server.stack.named_parameters()), strict=False)
        return stack

    for name in "max_seq_len", "attn_alpha", "max_attn_len", "contextual_seq_len", "global_prefix_len":
        assert_refused(twin(**{name: 2}), snapshot, new, "another stack or config")
    same = twin(output_dropout_ratio=0.5, attn_alpha=server.stack.config.alpha)
    server.check(same.score_candidates(snapshot, **new), USERS, new)


def damaged(snapshot):
    """With each entry of its own moved a little or a lot, and with each field reversed."""
    for name in "page_ids", "page_versions", "page_offsets", "lengths", "context_lens":
        field = getattr(snapshot, name)
        # An empty history has no page to seal its context, and only the last spare page's version is read.
        skipped = {"context_lens": 1, "page_versions": 4}.get(name)
        for index in set(range(len(field))) - {skipped}:
            for step in 1, -1, 2**30, -(2**30):
                changed = field.clone()
                changed[index] += step
                yield snapshot._replace(**{name: changed})
        if name != "context_lens":
            yield snapshot._replace(**{name: field.flip(0)})
    yield snapshot._replace(page_ids=snapshot.page_ids[[1, 0, 2, 3, 4, 5]])


def test_a_damaged_snapshot_is_refused():
    server, snapshot, new = served()
    for each in damaged(snapshot):
        assert_refused(server.stack, each, new, "snapshot")
    for change in {"lengths": snapshot.lengths.float()}, {"page_versions": snapshot.page_versions[1:]}:
        with pytest.raises(ValueError, match="snapshot is damaged"):
            server.stack.score_candidates(snapshot._replace(**change), **new)
    with pytest.raises(TypeError, match=r"snapshot\.times must be a tensor"):
        server.stack.score_candidates(snapshot._replace(times=None), **new)


def test_rows_from_other_layers_are_scored_by_any_stack():
    stack = make_stack(kernel="pytorch")
    source, server = Server(stack), Server(make_stack(kernel="pytorch"))
    source.prefill(["a"], [4])
    flip_a_bit(server.stack, 0)
    server.prefill(["gone"], [1])
    server.cache.free(["gone"])
    with server.cache.append(["a"], [4]) as rows:
        rows.write(0, source.cache.k[0, 1], source.cache.v[0, 1])
    snapshot, new = server.cache.snapshot(["a"]), source.draw(["a"], [2])
    source.check(stack.score_candidates(snapshot, **new), ["a"], new)
    server.prefill(["b"], [1])
    server.score(["b"], [1])
    source.check(stack.score_candidates(snapshot, **new), ["a"], new)


def test_a_failed_append_leaves_snapshots_valid():
    server, snapshot, new = served()
    with pytest.raises(RuntimeError, match="every layer"), server.cache.append(["a", "b"], [7, 1]) as rows:
        rows.write(0, *(x.new_ones(8, *x.shape[3:]) for x in (server.cache.k, server.cache.v)))
        assert_refused(server.stack, snapshot, new, "stale")
    server.check(server.stack.score_candidates(snapshot, **new), USERS, new)


def test_scorers_exported_before_the_checksum_take_todays_snapshots():
    server, snapshot, _ = served()
    server.prefill(["d"], [1])
    server.cache.snapshot(["d"])
    assert torch.equal(snapshot.current_versions[snapshot.page_ids], snapshot.page_versions)  # their whole check


def assorted_weights():
    torch.manual_seed(0)
    sizes = {torch.bfloat16: 1, torch.float16: 1025, torch.float32: 300_000 if ON_GPU else 2500, torch.float64: 7}
    return [torch.randn(size + 1).to(DEVICE, dtype)[1:] for dtype, size in sizes.items()]


@needs_triton
@pytest.mark.compiles
def test_the_kernels_agree_with_pytorch():
    from hstu_ops.serving import _audit_kernels

    weights = assorted_weights()
    for layer in 0, 1, 5000, 0:
        expected = int(_audit._checksum([weight.cpu() for weight in weights], layer, "pytorch").sum())
        assert int(_audit_kernels.checksum(weights, layer).sum()) == expected

    server, snapshot, _ = served()
    config = server.stack.config
    parts = torch.cat([_audit.layer_checksum(layer, index) for index, layer in enumerate(server.stack.layers)])
    key = _audit._config_key(tuple(_audit._settings(config, server.cache._pool.filler().usage)), config.alpha)

    def is_refused(snapshot, key=key):
        return bool(_audit_kernels.audit(snapshot[3:], 4, parts, key))

    saved = torch.load(FIXTURES / "1896a77" / "snapshot.pt", map_location=DEVICE)
    assert not any(map(is_refused, (snapshot, saved, server.cache.snapshot([]), server.cache.snapshot(USERS * 400))))
    assert is_refused(saved._replace(page_offsets=saved.page_offsets.flip(0)))
    assert is_refused(snapshot, key ^ 4) and all(map(is_refused, list(damaged(snapshot))[:: 1 if ON_GPU else 3]))
    server.append(["c"], [1])
    assert is_refused(snapshot)


@needs_gpu
@pytest.mark.compiles
def test_a_refusal_on_the_kernels_makes_no_sync():
    server = Server(make_stack(num_layers=2))
    server.prefill(["a"], [9])
    snapshot, new = server.cache.snapshot(["a"]), server.draw(["a"], [2])
    server.check(server.stack.score_candidates(snapshot, **new), ["a"], new)
    flip_a_bit(server.stack, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = server.stack.score_candidates(snapshot, **new)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isnan().all()
