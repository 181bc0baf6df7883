"""Bad input gets an error that names the argument, and odd but legal input is taken."""

import contextlib
import enum

import numpy
import pytest
import torch

from hstu_ops import RelativeBias, _index_values, build_schedule, delta_hstu_mha, hstu_mha
from hstu_ops._call import MAX_ROWS
from ut.support.backends import DEVICE, ON_GPU


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def indices(*values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


def attend(**changes):
    """Two sequences of 4 and 6 rows, 4 heads of 16. Passing `delta_q` makes it a delta call."""
    arguments = {"max_seq_len": 8, "alpha": 0.5, "k": ones(10, 4, 16), "v": ones(10, 4, 16)}
    arguments |= {"seq_offsets": indices(0, 4, 10), **changes}
    return delta_hstu_mha(**arguments) if "delta_q" in changes else hstu_mha(**{"q": ones(10, 4, 16), **arguments})


TIMES = torch.arange(10, device=DEVICE)
TOO_MANY_ROWS = ones(1, 1, 1).expand(MAX_ROWS + 1, 4, 16)

WRONG_TYPES = {
    "q must be a tensor, got list": {"q": [1.0]},
    "delta_q must be a tensor, got NoneType": {"delta_q": None},
    "seq_offsets must be a tensor, got list": {"seq_offsets": [0, 4, 10]},
    "num_targets must be a tensor or None, got int": {"num_targets": 2},
    "attn_scale must be a tensor or None, got float": {"attn_scale": 0.5},
    "q must have dtype .*float16.*, got torch.int32": {"q": ones(10, 4, 16, dtype=torch.int32)},
    "k must have dtype torch.float32, got torch.float16": {"k": ones(10, 4, 16, dtype=torch.float16)},
    "v must have dtype torch.float32, got torch.float64": {"v": ones(10, 4, 16, dtype=torch.float64)},
    "seq_offsets must have dtype torch.int32 or torch.int64, got torch.float32": {"seq_offsets": ones(3)},
    "num_targets must have dtype": {"num_targets": ones(2, dtype=torch.int16)},
    "max_seq_len must be an int, got float": {"max_seq_len": 8.0},
    "max_seq_len must be an int, got Tensor": {"max_seq_len": torch.tensor(8)},
    "max_attn_len must be an int, got NoneType": {"max_attn_len": None},
    "alpha must be a float, got Tensor": {"alpha": torch.tensor(0.5)},
    "causal must be a bool, got Tensor": {"causal": indices(1, 2)},
    "enable_tma must be a bool or None, got str": {"enable_tma": "yes"},
    "kernel must be a string or a member of an enum, got int": {"kernel": 1},
    "relative_bias must be a RelativeBias": {"relative_bias": ones(4, 3)},
    "relative_bias.position must be a tensor": {"relative_bias": RelativeBias([0.0])},
    "key_times must have dtype torch.int64": {"relative_bias": RelativeBias(None, ones(4, 3), TIMES.float())},
    "attn_mask must have dtype torch.bool": {"attn_mask": ones(1, 1, 6, 6)},
    "attn_bias must have dtype": {"attn_bias": ones(1, 1, 6, 6, dtype=torch.bool)},
    "schedule must come from build_schedule": {"schedule": ones(4, 8)},
}

WRONG_VALUES = {
    r"q must have shape \[rows, heads, qk_dim\], got \[10, 64\]": {"q": ones(10, 64)},
    r"k must have shape \[10, 4, 16\] to match q, got \[9, 4, 16\]": {"k": ones(9, 4, 16)},
    r"k must have shape \[10, 4, 16\] to match q, got \[10, 4, 8\]": {"k": ones(10, 4, 8)},
    r"v must have shape \[10, 4, 16\] to match k, got \[10, 2, 16\]": {"v": ones(10, 2, 16)},
    "divides the 4 query heads, got 3": {"k": ones(10, 3, 16), "v": ones(10, 3, 16)},
    "head dims of at least 1": {"v": ones(10, 4, 0)},
    "q has 1073741825 rows": {"q": TOO_MANY_ROWS, "k": TOO_MANY_ROWS, "v": TOO_MANY_ROWS},
    "k must be on the same device": {"k": ones(10, 4, 16, device="cpu" if ON_GPU else "meta")},
    "seq_offsets must be on the same device": {"seq_offsets": indices(0, 4, 10).to("cpu" if ON_GPU else "meta")},
    "seq_offsets .* at least one entry": {"seq_offsets": indices()},
    r"seq_offsets must have shape \[batch \+ 1\], got \[1, 3\]": {"seq_offsets": indices(0, 4, 10)[None]},
    r"num_targets must have shape \[2\]": {"num_targets": indices(1)},
    r"contextual_seq_len must have shape \[2\]": {"contextual_seq_len": indices(1, 1, 1)},
    r"attn_scale must have shape \[10\]": {"attn_scale": ones(2)},
    r"attn_scale must have shape \[\] or \[rows\]": {"attn_scale": ones(10, 1)},
    "max_seq_len must be at least 1, got 0": {"max_seq_len": 0},
    "max_attn_len must be at least 0, got -1": {"max_attn_len": -1},
    "contextual_seq_len must be at least 0, got -1": {"contextual_seq_len": -1},
    "min_full_attn_seq_len must be at least 0, got -1": {"min_full_attn_seq_len": -1},
    "global_prefix_len must be at least 0, got -1": {"global_prefix_len": -1},
    "target_group_size must be at least 1, got 0": {"target_group_size": 0},
    r"dropout_pr must be in \[0, 1\), got 1.0": {"dropout_pr": 1},
    r"dropout_pr must be in \[0, 1\), got -0.1": {"dropout_pr": -0.1, "training": False},
    r"dropout_pr must be in \[0, 1\), got nan": {"dropout_pr": float("nan")},
    "kernel must be one of .*, got 'flash'": {"kernel": "flash"},
    "kernel must be one of .*FLASH": {"kernel": enum.Enum("Other", ["FLASH"]).FLASH},
    "relative_bias.position .* an odd width": {"relative_bias": RelativeBias(ones(4, 6))},
    r"relative_bias.time must have shape \[4 or 1": {"relative_bias": RelativeBias(None, ones(2, 3), TIMES)},
    "relative_bias.time needs relative_bias.key_times": {"relative_bias": RelativeBias(None, ones(4, 3))},
    r"query_times must have shape \[10\]": {"relative_bias": RelativeBias(None, ones(4, 3), TIMES, TIMES[1:])},
    r"attn_bias must have shape \[2 or 1, 4 or 1, N, N\]": {"attn_bias": ones(3, 1, 6, 6)},
    r"attn_mask must have shape \[2 or 1, 4 or 1, N, N\]": {"attn_mask": ones(1, 1, 6, 7, dtype=torch.bool)},
    "delta_q must have the same number of rows for each of the 2 sequences": {"delta_q": ones(3, 4, 16)},
    r"delta_offsets must have shape \[3\]": {"delta_q": ones(3, 4, 16), "delta_offsets": indices(0, 3)},
}

MALFORMED = {
    "seq_offsets .* got 9 to 4 for sequence 1": {"seq_offsets": indices(0, 9, 4)},
    "seq_offsets .* got -3 to 5 for sequence 0": {"seq_offsets": indices(-3, 5)},
    r"seq_offsets .* \[0, 10\], got 4 to 11 for sequence 1": {"seq_offsets": indices(0, 4, 11)},
    "num_targets .* got -1 for sequence 0": {"num_targets": indices(-1, 0)},
    "num_targets .* 6, got 7 for sequence 1": {"num_targets": indices(0, 7)},
    "contextual_seq_len .* got -2 for sequence 1": {"contextual_seq_len": indices(0, -2)},
    "attn_bias .* 6, got 5 for sequence 1": {"attn_bias": ones(1, 1, 5, 5)},
    "attn_mask .* 4, got 3 for sequence 0": {"attn_mask": ones(1, 1, 3, 3, dtype=torch.bool)},
    "delta_q.* 4 rows, got 5 for sequence 0": {"delta_q": ones(10, 4, 16)},
    "delta_offsets .* got 2 to 1 for sequence 1": {"delta_q": ones(3, 4, 16), "delta_offsets": indices(0, 2, 1)},
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_types(message):
    with pytest.raises(TypeError, match=message):
        attend(**WRONG_TYPES[message])


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values(message):
    with pytest.raises(ValueError, match=message):
        attend(**WRONG_VALUES[message])


@pytest.mark.parametrize("asked_by", ["argument", "environment"])
@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_index_tensors_are_found_on_cpu_or_when_asked(message, asked_by, monkeypatch):
    monkeypatch.setenv("HSTU_OPS_VALIDATE", "1" if ON_GPU and asked_by == "environment" else "0")
    with pytest.raises(ValueError, match=message):
        attend(**MALFORMED[message], validate=ON_GPU and asked_by == "argument")


def test_unchecked_malformed_offsets_make_all_of_the_fallbacks_results_nan(monkeypatch):
    monkeypatch.setattr(_index_values, "check_values", lambda call: None)  # on the CPU it would raise
    qkv = [ones(10, 4, 16).requires_grad_() for _ in range(3)]
    out = hstu_mha(8, 0.5, *qkv, indices(0, 9, 4), kernel="pytorch")
    assert all(result.isnan().all() for result in (out, *torch.autograd.grad(out, qkv, torch.ones_like(out))))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("seq_offsets must have dtype", (ones(3), 10)),
        ("rows must be at least 0", (indices(0, 4), -1)),
        ("at most 1073741824", (indices(0, 4), MAX_ROWS + 1)),
        (r"num_targets must have shape \[1\]", (indices(0, 4), 4, indices(1, 1))),
    ],
)
def test_build_schedule_checks_its_input(message, arguments):
    with pytest.raises((TypeError, ValueError), match=message):
        build_schedule(*arguments)


@pytest.mark.parametrize("columns", [[0, 63, 128], [0, 64, 129], [-1, 64, 128]])
def test_gradients_may_not_overlap_in_or_leave_their_buffer(columns):
    x = ones(10, 4, 16)
    with pytest.raises(ValueError, match="columns must place"):
        torch.ops.hstu_ops.mha_backward_into(ones(10, 192), columns, x, [False] * 3, 8, 0.5, x, x, x, indices(0, 10))


@pytest.mark.parametrize("huge", [2**31, 2**63 - 1, 10**30])
@pytest.mark.parametrize(
    "name", ["max_attn_len", "contextual_seq_len", "min_full_attn_seq_len", "global_prefix_len", "target_group_size"]
)
def test_a_huge_length_means_longer_than_any_sequence(name, huge):
    others = {"max_attn_len": 2, "num_targets": indices(2, 3)}
    assert torch.equal(attend(**others | {name: huge}), attend(**others | {name: 100}))


def test_numpy_scalars_and_strided_index_tensors_are_taken():
    strided = indices(0, -1, 4, -1, 10)[::2]
    odd = attend(max_seq_len=numpy.int64(8), alpha=numpy.float32(0.5), max_attn_len=numpy.int32(2), seq_offsets=strided)
    assert torch.equal(odd, attend(max_attn_len=2))


@pytest.mark.parametrize(("rows", "heads", "offsets"), [(0, 4, (0, 0, 0)), (0, 4, (0,)), (5, 4, (0,)), (5, 0, (0, 5))])
def test_a_call_with_nothing_to_compute_gives_zeros_and_keeps_the_graph(rows, heads, offsets):
    q, k, v, table = (ones(*shape).requires_grad_() for shape in [(rows, heads, 16)] * 2 + [(rows, heads, 8), (1, 3)])
    offsets = indices(*offsets)
    out = hstu_mha(8, 0.5, q, k, v, offsets, relative_bias=RelativeBias(table), schedule=build_schedule(offsets, rows))
    results = (out, *torch.autograd.grad(out.sum(), (q, k, v, table)))
    torch.testing.assert_close(results, tuple(map(torch.zeros_like, (v, q, k, v, table))), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["q", "k", "v", "delta_q", "attn_scale"])
def test_a_nested_tensor_is_told_what_to_pass(name):
    nested = torch.nested.nested_tensor_from_jagged(ones(10, 4, 16), indices(0, 4, 10))
    with pytest.raises(TypeError, match=rf"^{name} must be a plain tensor.*values\(\).*offsets\(\)"):
        attend(**{name: nested})


@pytest.mark.parametrize(("sequences", "is_refused"), [(16_000_000, False), (17_000_000, True)])
def test_sequences_times_heads_have_a_limit(sequences, is_refused):
    x, offsets = ones(sequences, 64, 16, device="meta"), ones(sequences + 1, dtype=torch.int64, device="meta")
    refused = pytest.raises(ValueError, match=r"17000000 sequences .* 64 heads.*split the batch")
    with refused if is_refused else contextlib.nullcontext():
        assert hstu_mha(8, 0.5, x, x, x, offsets).shape == x.shape
