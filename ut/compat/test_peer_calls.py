"""The ways in which FBGEMM's tests, recsys-examples and TorchEasyRec call these functions."""

import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hstu_ops.compat import cuda_hstu_attn_varlen, hstu_attn_qkvpacked_func, hstu_attn_varlen_func
from ut.support.fbgemm_calls import (
    CASES,
    EXACT,
    assert_matches,
    indices,
    make_call,
    offsets,
    ours,
    results_of,
)

COUNTS = ("seqused_q", "seqused_k", "num_contexts", "num_targets")
PAGE_BUFFERS = ("page_offsets", "last_page_lens")
EVERY_COUNT = {
    "keys": (9, 6),
    "queries": (5, 3),
    "used_q": (4, 3),
    "used_k": (8, 6),
    "contexts": (1, 2),
    "targets": (2, 1),
}


@pytest.mark.parametrize("spare", [(0,), (-7, 10**6)])
def test_entries_of_the_page_buffers_past_the_batch_are_ignored(spare):
    call = make_call(**EVERY_COUNT, page_size=4, **EXACT)
    longer = call | {name: torch.cat([call[name], indices(spare)]) for name in PAGE_BUFFERS}
    assert_matches({"out": ours(longer)}, call)


@pytest.mark.parametrize("name", COUNTS)
def test_offsets_in_place_of_counts_are_refused(name):
    call = make_call(**EVERY_COUNT, **EXACT)
    with pytest.raises(ValueError, match=rf"{name} must have shape \[2\]"):
        ours(call | {name: offsets(call[name].tolist())})


@pytest.mark.parametrize("name", COUNTS + PAGE_BUFFERS)
def test_too_few_entries_are_refused(name):
    call = make_call(**EVERY_COUNT, page_size=4, **EXACT)
    with pytest.raises(ValueError, match=f"{name} must have"):
        ours(call | {name: call[name][:-1]})


def packed(call):
    others = {name: value for name, value in call.items() if name not in ("q", "k", "v")}
    return hstu_attn_qkvpacked_func(torch.stack([call[name] for name in "qkv"], 1), **others)


@pytest.mark.parametrize("name", ["ranking", "rab", "used", "func"])
def test_packed_qkv(name):
    call = make_call(**CASES[name], **EXACT)
    assert_matches(results_of(packed, call, True), call)


def test_packed_qkv_is_traced_and_compiled():
    def attention(qkv, cu_seqlens):
        return hstu_attn_qkvpacked_func(qkv, cu_seqlens, cu_seqlens, None, None, 3, 3)

    inputs = torch.randn(5, 3, 1, 4), offsets([2, 3])
    for traced in torch.fx.symbolic_trace(attention), torch.compile(attention, fullgraph=True, backend="aot_eager"):
        assert torch.equal(traced(*inputs), attention(*inputs))
    with pytest.raises(ValueError, match=r"qkv must have shape \[rows, 3, heads, dim\]"):
        attention(inputs[0][:, :2], inputs[1])


@pytest.mark.parametrize("is_train", [True, False])
def test_the_short_form(is_train):
    def short(call):
        names = list(inspect.signature(cuda_hstu_attn_varlen).parameters)[:-1]
        return cuda_hstu_attn_varlen(*(call[name] for name in names), is_train)

    call = make_call((9, 4), targets=(3, 1), **EXACT)
    assert_matches(results_of(short, call, is_train), call)


def test_the_signatures_are_fbgemms():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    lengths = "cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k scaling_seqlen"
    assert signature(hstu_attn_qkvpacked_func) == (
        f"qkv {lengths}=-1 num_contexts=None num_targets=None target_group_size=1 window_size=(-1, -1) alpha=1.0 "
        "rab=None has_drab=False func=None"
    )
    assert (
        signature(cuda_hstu_attn_varlen) == f"q k v {lengths} num_targets window_size=(-1, -1) alpha=1.0 is_train=True"
    )


def with_longest_from_item(call, form):
    longest_q = longest_k = call["cu_seqlens_q"].diff().max().item()
    if form == "apart":
        longest_k = call["cu_seqlens_k"].diff().max().item()
    scaling = longest_q if form == "as_scaling" else -1
    return hstu_attn_varlen_func(
        **{**call, "max_seqlen_q": longest_q, "max_seqlen_k": longest_k, "scaling_seqlen": scaling}
    )


@pytest.mark.parametrize(
    ("case", "form"),
    [
        ({"keys": (9, 3), "targets": (2, 1), "contexts": (1, 1)}, "shared"),
        ({"keys": (9, 3), "window": (7, 0)}, "as_scaling"),
        ({"keys": (9, 3), "window": (7, 2)}, "apart"),
        ({"keys": (9, 3), "queries": (4, 2), "window": (-1, -1)}, "apart"),
        ({"keys": (9, 3), "bounds": 3}, "shared"),
        ({"keys": (9, 3), "queries": (4, 2), "targets": (2, 1), "page_size": 16}, "apart"),
    ],
    ids=["ranking", "window", "unequal_window", "cross", "func", "paged"],
)
@torch._dynamo.config.patch(capture_scalar_outputs=True)  # which fullgraph implies from torch 2.9 on
def test_one_graph_with_the_longest_length_from_item(case, form):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(with_longest_from_item, fullgraph=True, backend=counter)
    for changes in {}, {"keys": (6, 6)} | ({"queries": (3, 3)} if "queries" in case else {}):
        call = make_call(**case | changes, **EXACT)
        assert_matches(results_of(lambda call: compiled(call, form), call, "page_size" not in case), call)
    assert counter.frame_count == 1
