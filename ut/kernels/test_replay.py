"""A forward that repeats an earlier one's launches gives what the full path gives, and still refuses bad input."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch

import hstu_ops
from hstu_ops import _dispatch, _replay
from ut.support.backends import DEVICE, HOPPER

pytestmark = pytest.mark.skipif(bool(HOPPER.obstacle), reason=str(HOPPER.obstacle))


def make_call(lengths, max_seq_len=300, **changes):
    q, k, v = torch.randn(sum(lengths), 3, 2, 128, dtype=torch.bfloat16, device=DEVICE).unbind(1)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    targets = offsets.diff().clamp(max=3)
    call = {"max_seq_len": max_seq_len, "alpha": 0.1, "q": q, "k": k, "v": v, "seq_offsets": offsets}
    return call | {"num_targets": targets} | changes


def by_full_path(call):
    with hstu_ops.record_backends():
        return hstu_ops.hstu_mha(**call)


def every_other(x):
    return x.repeat_interleave(2)[::2]


def misaligned(x):
    return torch.cat([x[:1], x])[1:]


@pytest.fixture(autouse=True)
def forget_replays():
    _replay._replays.clear()


@pytest.mark.sanitizer
@pytest.mark.parametrize("scheduled", [False, True])
def test_other_rows_sequences_and_divisors_skip_the_full_path(scheduled, monkeypatch):
    calls = [make_call([200, 7]), make_call([1], 257), make_call([130, 0, 64] * 30, 511), make_call([5, 900])]
    for call in calls if scheduled else []:
        call["schedule"] = hstu_ops.build_schedule(call["seq_offsets"], len(call["q"]), call["num_targets"])
    expected = [by_full_path(call) for call in calls]
    hstu_ops.hstu_mha(**calls[0])
    monkeypatch.setattr(_dispatch, "_select", None)
    for call, out in zip(calls, expected, strict=True):
        assert torch.equal(hstu_ops.hstu_mha(**call), out)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("alpha", lambda alpha: 2 * alpha),
        ("max_attn_len", lambda window: window + 1),
        ("contextual_seq_len", lambda context: context + 1),
        ("causal", lambda causal: not causal),
        ("num_targets", lambda targets: None),
        ("num_targets", every_other),
        ("seq_offsets", every_other),
        ("seq_offsets", misaligned),
        ("seq_offsets", torch.Tensor.long),
        ("k", torch.Tensor.contiguous),
        ("v", lambda v: v[..., :96]),
        ("q", lambda q: q.mT.contiguous().mT),
    ],
)
def test_a_changed_argument_is_not_replayed(name, change):
    call = make_call([200, 7, 90], max_attn_len=20, contextual_seq_len=2, causal=True)
    changed = call | {name: change(call[name])}
    for each in (call, changed) * 2:
        assert torch.equal(hstu_ops.hstu_mha(**each), by_full_path(each))


@pytest.mark.parametrize("strided", [every_other, lambda targets: targets[0].expand(len(targets))])
def test_strided_targets_after_a_batch_of_one(strided):
    for lengths in [90], [50, 20, 70]:
        call = make_call(lengths)
        call["num_targets"] = strided(call["seq_offsets"].diff() // 4)
        assert torch.equal(hstu_ops.hstu_mha(**call), by_full_path(call))


@pytest.mark.parametrize("name", ["k", "v", "num_targets"])
def test_a_short_tensor_is_still_refused(name):
    call = make_call([200, 7])
    hstu_ops.hstu_mha(**call)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        hstu_ops.hstu_mha(**call | {name: call[name][:-1]})


def test_new_threads_share_a_replay():
    calls = [make_call([100 + 30 * index, 7]) for index in range(8)]
    expected = [by_full_path(call) for call in calls]
    hstu_ops.hstu_mha(**calls[0])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: hstu_ops.hstu_mha(**call), calls * 50))
    assert all(map(torch.equal, results, expected * 50))
