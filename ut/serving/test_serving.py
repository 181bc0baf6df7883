"""Prefill, append and scoring give the rows of the full forward, or say why they cannot."""

import pytest
import torch

from hstu_ops import HSTUConfig, PagedKVCache, record_backends
from ut.support.backends import DEVICE, needs_gpu
from ut.support.layer_reference import LAYER_KERNELS, SMALL, draw_ranges, make_stack
from ut.support.serving import APPENDABLE, BIAS, Server, assert_refused

NOT_APPENDABLE = {
    "context rows": {"contextual_seq_len": 3, "max_attn_len": 5, "target_group_size": 2, **BIAS},
    "context rows see": {"contextual_seq_len": 3},
    "min_full_attn_seq_len": {"max_attn_len": 2, "min_full_attn_seq_len": 3},
}


def serve(server):
    server.prefill(["a", "b", "c"], [9, 0, 4])
    server.score(["c", "a", "b", "a"], [5, 3, 2, 0])
    server.append(["b", "c", "a"], [2, 7, 1], padding=2)
    server.score(["a", "b", "c"], [1, 11, 4], padding=1)


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("variant", APPENDABLE)
def test_each_call_equals_the_full_forward(variant, has_ranges):
    serve(Server(make_stack(kernel="pytorch", **APPENDABLE[variant]), has_ranges=has_ranges))


@pytest.mark.parametrize("has_ranges", [False, True])
def test_all_calls_on_a_cache_give_key_ranges_or_none(has_ranges):
    server = Server(make_stack(kernel="pytorch"), has_ranges=has_ranges)
    server.prefill(["a"], [5])
    server.has_ranges, cause = not has_ranges, f"filled {'with' if has_ranges else 'without'} key_ranges"
    for call, user in (server.append, "a"), (server.prefill, "b"):
        with pytest.raises(ValueError, match=cause):
            call([user], [1])
    assert_refused(server.stack, server.cache.snapshot(["a"]), server.draw(["a"], [2]), cause)
    server.has_ranges = has_ranges
    server.score(["a"], [2])


def test_key_ranges_that_a_hook_adds_are_not_dropped_unseen():
    server = Server(make_stack(kernel="pytorch"))
    ranges = {"key_ranges": draw_ranges(2)}
    server.stack.layers[0].register_forward_pre_hook(lambda _, args, given: (args, given | ranges), with_kwargs=True)
    with pytest.raises(ValueError, match="cannot add key_ranges while serving"):
        server.prefill(["a"], [2])


def test_scoring_attends_once_in_each_layer():
    server = Server(make_stack(kernel="pytorch", num_layers=3, **BIAS))
    server.prefill(["a"], [5])
    snapshot, new = server.cache.snapshot(["a"]), server.draw(["a"], [2])
    with record_backends() as calls:
        server.stack.score_candidates(snapshot, **new)
    assert len(calls) == 3


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_after_a_history_shorter_than_its_context_a_candidate_sees_itself_alone(causal, has_ranges):
    server = Server(make_stack(kernel="pytorch", causal=causal, target_group_size=3, **BIAS), has_ranges=has_ranges)
    server.prefill("a b c d".split(), [2, 3, 0, 5], contexts=[3, 3, 1, 0])
    server.score("a b c d".split(), [4, 4, 4, 4])


@pytest.mark.compiles
@pytest.mark.skipif("triton" not in LAYER_KERNELS, reason="needs Triton")
def test_on_the_portable_kernels_with_bias_and_a_window():
    serve(Server(make_stack(kernel="triton", **APPENDABLE["window"])))


@needs_gpu
@pytest.mark.compiles
def test_at_a_production_shape():
    server = Server(make_stack(HSTUConfig(256, 2, 128, 128, 512, 2, 0.0), dtype=torch.bfloat16), 64, 64, limit=0.02)
    server.prefill(range(3), [700, 64, 1])
    server.append(range(3), [3, 1, 130])
    server.score(range(3), [200, 1, 64])


@pytest.mark.parametrize("cause", NOT_APPENDABLE)
def test_an_append_that_would_change_cached_rows_is_refused(cause):
    server = Server(make_stack(kernel="pytorch", num_layers=2, **NOT_APPENDABLE[cause]))
    server.prefill(["a", "shorter than its context"], [9, 2])
    with pytest.raises(ValueError, match=f"cannot append to user 'a': {cause}"):
        server.append(["a"], [1])
    server.score(["a", "shorter than its context"], [5, 4])


def test_each_user_keeps_its_context_length():
    server = Server(make_stack(kernel="pytorch", num_layers=2, max_attn_len=5, contextual_seq_len=1))
    server.prefill([1, 2], [7, 7], contexts=[4, 0], padding=1)
    server.append([2], [3])
    with pytest.raises(ValueError, match="context rows"):
        server.append([2, 1], [1, 1])
    server.score([2, 1], [2, 2])


def test_a_deep_stack_that_is_not_causal_has_no_cache():
    with pytest.raises(ValueError, match="causal=False cannot be cached"):
        Server(make_stack(causal=False, num_layers=2))


def test_scoring_writes_nothing_and_needs_no_free_page():
    server = Server(make_stack(kernel="pytorch", num_layers=2, **BIAS), num_pages=2)
    server.prefill(["a"], [7])
    before = [tensor.clone() for tensor in server.cache.snapshot(["a"])]
    server.score(["a"], [30])
    assert server.cache.free_pages == 0
    assert all(map(torch.equal, before, server.cache.snapshot(["a"])))


@pytest.mark.parametrize("change", ["append", "append to a full page", "reuse"])
def test_a_stale_snapshot_cannot_pass_unseen(change, monkeypatch):
    monkeypatch.delenv("HSTU_OPS_VALIDATE", raising=False)
    server = Server(make_stack(kernel="pytorch"), num_pages=4)
    server.prefill(["a", "b"], [8 if "full" in change else 6, 1])
    snapshot, new = server.cache.snapshot(["a"]), server.draw(["a"], [3])
    server.append(["b"], [1])
    server.check(server.stack.score_candidates(snapshot, **new), ["a"], new)
    if change != "reuse":
        server.append(["a"], [1])
    else:
        server.cache.free(["a"])
        server.prefill(["c"], [1])
    assert_refused(server.stack, snapshot, new, "snapshot is stale")


def test_other_weights_are_refused_until_the_cache_is_emptied():
    server = Server(make_stack(kernel="pytorch"))
    server.prefill(["a"], [5])
    with pytest.raises(ValueError, match="another stack"):
        make_stack().append(server.cache, ["a"], **server.draw(["a"], [1]))
    server.stack.reset_parameters()
    for call in server.append, server.score:
        with pytest.raises(RuntimeError, match="weights changed"):
            call(["a"], [1])
    server.cache.free(server.cache.users())
    serve(server)


def test_pairs_autocast_and_inference_mode_and_no_dropout_in_training_mode():
    stack = make_stack(kernel="pytorch", num_layers=2, output_dropout_ratio=0.5)
    x, offsets = torch.randn(9, SMALL.embedding_dim, device=DEVICE), torch.tensor([0, 9], device=DEVICE)
    with torch.inference_mode():
        cache = PagedKVCache(stack.config, 4, 4, device=DEVICE, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        first, _ = stack.prefill(cache, torch.tensor([7]), (x[:6], offsets.clamp(max=6)))
        with torch.inference_mode():
            rest, _ = stack.append(cache, [7], (x[6:], offsets.clamp(max=3)))
        expected = stack.eval()(x, seq_offsets=offsets)
    assert (torch.cat([first, rest]) - expected).norm() < torch.finfo(torch.bfloat16).eps * (expected - x).norm()


def test_no_users_and_no_rows():
    server = Server(make_stack(kernel="pytorch", **BIAS))
    for users in [], ["a"]:
        new = server.draw(users, [0] * len(users))
        assert server.stack.prefill(server.cache, users, **new).shape == (0, SMALL.embedding_dim)
        assert server.stack.append(server.cache, users, **new).shape == (0, SMALL.embedding_dim)
        assert server.stack.score_candidates(server.cache.snapshot(users), **new).shape == (0, SMALL.embedding_dim)


def test_bad_input_is_named_and_loses_nothing():
    server = Server(make_stack(kernel="pytorch", **BIAS))
    server.prefill(["a", "b"], [5, 2])
    stack, cache, new = server.stack, server.cache, server.draw(["a", "b"], [4, 4])
    for call, users, change, error, message in (
        (stack.prefill, ["c", "a"], {}, ValueError, "'a' is already in the cache"),
        (stack.append, ["a", "c"], {}, KeyError, "'c' is not in the cache"),
        (stack.append, ["a", "a"], {}, ValueError, "got 'a' again"),
        (stack.append, ["a"], {}, ValueError, "each of the 2 sequences"),
        (stack.append, "ab", {}, TypeError, "users must be a list"),
        (stack.append, ["a", "b"], {"timestamps": None}, ValueError, "timestamps are needed"),
        (stack.append, ["a", "b"], {"x": new["x"].double()}, TypeError, "the cache holds torch.float32"),
        (stack.append, ["a", "b"], {"seq_offsets": new["seq_offsets"] * 2}, ValueError, r"must lie in \[0, 8\]"),
    ):
        with pytest.raises(error, match=message):
            call(cache, users, **new | change)
    with pytest.raises(ValueError, match="snapshot's 1 users, got 2"):
        stack.score_candidates(cache.snapshot(["a"]), **new)
    with pytest.raises(TypeError, match=r"must come from PagedKVCache\.snapshot"):
        stack.score_candidates(cache, **new)
    with pytest.raises(ValueError, match="made for the stack's config"):
        make_stack().prefill(cache, ["c", "d"], **new)
    assert (cache.users(), cache.lengths(["a", "b"]), cache.free_pages) == (["a", "b"], [5, 2], 37)
    server.score(["a", "b"], [3, 3])


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_a_traced_scorer_takes_key_ranges(tracer):
    server = Server(make_stack(kernel="pytorch", **BIAS), has_ranges=True)
    server.prefill(["a", "b"], [6, 3])

    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = server.stack

        def forward(self, snapshot, new):
            return self.stack.score_candidates(snapshot, **new)

    snapshot, new = server.cache.snapshot(["b", "a"]), server.draw(["b", "a"], [2, 5])
    if tracer == "compile":
        scorer = torch.compile(Scorer(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        scorer = torch.export.export(Scorer(), (snapshot, new)).module()
    server.check(scorer(snapshot, new), ["b", "a"], new)
