"""The ready-made `key_ranges`, against dense masks written from their rules."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from hstu_ops import masks
from hstu_ops.modules import _jagged
from ut.support.backends import DEVICE, needs_gpu


def tensor(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def draw(seed):
    """Offsets with padding at both ends, the targets, and times whose histories are sorted, with ties."""
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 2, 9, 17]) for _ in range(rng.randrange(5))]
    targets = [rng.randint(0, min(length, 4)) * (seed % 3 > 0) for length in lengths]
    offsets = list(accumulate(lengths, initial=rng.randrange(3)))
    times = [rng.randrange(9) for _ in range(offsets[0])]
    for length, count in zip(lengths, targets, strict=True):
        history = list(accumulate(rng.choice([0, 0, 1, 2, 7]) for _ in range(length - count)))
        times += history + [max(history, default=0) + rng.choice([0, 1, 7]) for _ in range(count)]
    return offsets, targets, times + [rng.randrange(9) for _ in range(rng.randrange(3))]


def assert_follows(ranges, offsets, targets, sees):
    """`sees(i, j, first, first_target)` takes rows of the batch. None means that the attention's own mask decides."""
    assert ranges.dtype == torch.int32
    ranges = ranges.tolist()
    for (first, stop), count in zip(pairwise(offsets), targets, strict=True):
        for i in range(first, stop):
            for j in range(first, stop):
                got = any(start <= j - first < end for start, end in ranges[i])
                assert sees(i, j, first, stop - count) in (got, None), (i, j)
    assert all(end <= start for row in ranges[: offsets[0]] + ranges[offsets[-1] :] for start, end in row)


def given(offsets, targets):
    return tensor(offsets, torch.int32), tensor(targets) if any(targets) else None


@pytest.mark.parametrize("seed", range(30))
def test_each_mask_follows_its_rule(seed):
    offsets, targets, times = draw(seed)
    seq_offsets, num_targets = given(offsets, targets)
    huge = [(time - 30) * 2**56 for time in times]

    def in_session(is_joined):
        def sees(i, j, first, first_target):
            if j >= first_target:
                return None if first_target <= j < i else i == j
            return is_joined([*range(j, first_target), i] if i >= first_target else range(min(i, j), max(i, j) + 1))

        return sees

    ranges = masks.sessions(seq_offsets, tensor(huge), num_targets, validate=True)
    assert_follows(ranges, offsets, targets, in_session(lambda rows: times[rows[0]] == times[rows[-1]]))
    ranges = masks.sessions_by_gap(seq_offsets, tensor(times, torch.int32), 2, num_targets, validate=True)
    is_close = in_session(lambda rows: all(times[b] - times[a] <= 2 for a, b in pairwise(rows)))
    assert_follows(ranges, offsets, targets, is_close)

    ranges = masks.earlier_events(seq_offsets, tensor(huge), num_targets, validate=True)
    assert_follows(ranges, offsets, targets, lambda i, j, _, end: j < end and times[j] < times[i])
    asked = random.Random(seed).sample(times, len(times))
    ranges = masks.earlier_events(seq_offsets, tensor(times), num_targets, query_times=tensor(asked))
    assert_follows(ranges, offsets, targets, lambda i, j, _, end: j < end and times[j] < asked[i])

    window, prefix = seed % 5, seed % 4
    ranges = masks.semi_local(seq_offsets, len(times), window, prefix, num_targets)

    def semi_local(i, j, first, first_target):
        return j < first_target if i >= first_target else j <= i and (i - j < window or j - first < prefix)

    assert_follows(ranges, offsets, targets, semi_local)


def all_masks(offsets, times, num_targets):
    return (
        masks.sessions(offsets, times, num_targets),
        masks.sessions_by_gap(offsets, times, 2, num_targets),
        masks.earlier_events(offsets, times, num_targets),
        masks.semi_local(offsets, times.shape[0], 3, 1, num_targets),
    )


def test_values_that_no_interval_describes_are_refused():
    offsets, values = tensor([0, 4]), tensor([1, 5, 1, 6])
    with pytest.raises(ValueError, match="must not return to an earlier session"):
        masks.sessions(offsets, values, validate=True)
    with pytest.raises(ValueError, match="must not return to an earlier session"):
        masks.sessions(offsets, values, tensor([2]), validate=True)
    with pytest.raises(ValueError, match="times must not decrease"):
        masks.sessions_by_gap(offsets, values, 1, validate=True)
    with pytest.raises(ValueError, match="times must not decrease"):
        masks.earlier_events(offsets, values, validate=True)


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU."""
    for module in masks, _jagged:
        monkeypatch.setattr(module, "refuse", lambda is_malformed, message: is_malformed)


def test_unchecked_times_out_of_order_never_show_a_later_event(unchecked):
    times = [1, 5, 3, 3, 9, 2, 10]
    ranges = masks.earlier_events(tensor([0, 7]), tensor(times))
    assert ranges[:, 0].tolist() == [[0, next(j for j, key in enumerate(times) if key >= time)] for time in times]


@pytest.mark.parametrize("offsets", [[0, 9, 3], [-5, 2, 4], [0, 2, 2**62], [7, 7, 7], [-(2**63), 2**63 - 1, 0]])
def test_malformed_offsets_index_in_bounds(offsets, unchecked):
    for targets in [0, 0], [-(2**63), 99]:
        assert all(
            ranges.cpu().shape[0] == 6 for ranges in all_masks(tensor(offsets), tensor(range(6)), tensor(targets))
        )


def test_bad_input_is_named():
    offsets, times = torch.tensor([0, 3]), torch.arange(3)
    for error, message, call in [
        (TypeError, "times must be int32 or int64", lambda: masks.earlier_events(offsets, times.float())),
        (ValueError, "query_times must have", lambda: masks.earlier_events(offsets, times, query_times=times[:1])),
        (ValueError, r"session_ids must be \[rows\]", lambda: masks.sessions(offsets, times[None])),
        (ValueError, "offsets of the sequences", lambda: masks.sessions(offsets, times[:2])),
        (ValueError, "window must be at least 0", lambda: masks.semi_local(offsets, 3, -1)),
        (ValueError, "num_targets must lie", lambda: masks.semi_local(offsets, 3, 1, 0, torch.tensor([4]))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_they_trace_whole_for_any_batch():
    compiled = torch.compile(all_masks, fullgraph=True, dynamic=True, backend="aot_eager")
    for traced in compiled, torch.fx.symbolic_trace(all_masks):
        for offsets in [0, 4, 9], [1, 3, 3, 11]:
            inputs = tensor(offsets), tensor(range(offsets[-1] + 1)) // 2 * 3, tensor(offsets).diff().clamp(max=1)
            torch.testing.assert_close(traced(*inputs), all_masks(*inputs))


@needs_gpu
def test_they_do_not_sync():
    inputs = tensor([0, 4, 9]), tensor(range(9)), tensor([1, 2])
    expected = all_masks(*(each.cpu() for each in inputs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = all_masks(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, expected, check_device=False)
