"""The jagged helpers, against Python lists. Their JaggedTensor forms are in test_torchrec.py."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hstu_ops import join_sequences, split_sequences, take_last, take_targets
from hstu_ops.modules import _jagged
from ut.support.backends import DEVICE, ON_GPU, needs_gpu


def jagged(lengths, padding=0, device=DEVICE):
    """Random rows, between `padding` rows of NaN at either end."""
    offsets = torch.tensor(list(itertools.accumulate(lengths, initial=padding)), dtype=torch.int32, device=device)
    nan = torch.full((padding, 3), torch.nan)
    return torch.cat([nan, torch.randn(sum(lengths), 3), nan]).to(device).requires_grad_(), offsets


def sequences(pair):
    return [pair[0][start:end] for start, end in itertools.pairwise(pair[1].tolist())]


def assert_same_with_gradients(actual, pieces, inputs):
    """`actual` is the pieces end to end, then zeros."""
    used = sum(map(len, pieces))
    expected = torch.cat([*(x[:0] for x in inputs), *pieces, actual.new_zeros(len(actual) - used, 3)])
    assert torch.equal(actual, expected)
    grad = torch.randn_like(actual)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)), strict=True):
        assert torch.equal(ours, theirs)


@settings(max_examples=30)
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=5), st.integers(0, 2))
@example([], 0)
@example([(0, 0, 0), (0, 0, 0)], 0)
def test_join_and_take_back(lengths, padding):
    parts = context, history, candidates = [jagged([each[part] for each in lengths], padding) for part in range(3)]
    leaves = [values for values, _ in parts]
    joined, num_targets = join_sequences(history, candidates, context=context)
    assert joined[1].tolist() == list(itertools.accumulate(map(sum, lengths), initial=0))
    assert num_targets.tolist() == [each[2] for each in lengths]

    targets, target_offsets = take_targets(joined, num_targets, len(candidates[0]))
    assert torch.equal(target_offsets, candidates[1] - padding)
    assert_same_with_gradients(targets, sequences(candidates), leaves)

    pieces = [piece for user in zip(*map(sequences, parts), strict=True) for piece in user]
    assert_same_with_gradients(join_sequences(history, candidates, context=context)[0][0], pieces, leaves)

    for index, part in enumerate(parts):
        whole, counts = join_sequences(history, candidates, context=context)[0], [len(leaf) for leaf in leaves]
        values, offsets = split_sequences(whole, num_targets, counts, context_lens=context[1].diff())[index]
        assert torch.equal(offsets, part[1] - padding)
        assert_same_with_gradients(values, sequences(part), leaves)

    last = [rows[-1:] if len(rows) else rows.new_zeros(1, 3) for rows in sequences(history)]
    assert_same_with_gradients(take_last(history), last, [history[0]])


def test_dense_parts_and_timestamps_join():
    now = 1_700_000_000_000
    history = now + torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3])
    (times, offsets), num_targets = join_sequences(
        history, torch.full((2, 2), now + 9), context=torch.full((2, 1), now)
    )
    assert (times - now).tolist() == [0, 1, 9, 9, 0, 2, 3, 9, 9]
    assert (offsets.tolist(), num_targets.tolist()) == ([0, 4, 9], [2, 2])
    assert join_sequences(history)[1].tolist() == [0, 0]


def test_several_context_features_and_the_timestamps_join_in_one_call():
    now = 1_700_000_000_000
    history, tags = (torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3])), (torch.tensor([7, 8]), torch.tensor([0, 2, 2]))
    joined, num_targets, times = join_sequences(
        history,
        torch.tensor([[4], [5]]),
        context=[torch.tensor([[10], [20]]), tags],
        timestamps=(now + history[0], history[1]),
        candidate_timestamps=torch.tensor([[40], [50]], dtype=torch.int32),
    )
    assert (joined[0].tolist(), joined[1].tolist()) == ([10, 7, 8, 1, 4, 20, 2, 3, 5], [0, 5, 9])
    assert times.tolist() == [0, 0, 0, now + 1, 40, 0, now + 2, now + 3, 50]
    assert join_sequences(history, context=[tags], timestamps=-history[0])[2].tolist() == [0, 0, -1, -2, -3]

    parts = split_sequences(joined, num_targets, (2, 6, 2), context_lens=1)
    assert [values.tolist() for values, _ in parts] == [[10, 20], [7, 8, 1, 2, 3, 0], [4, 5]]
    parts = split_sequences(joined, num_targets, (7, 2))
    assert [offsets.tolist() for _, offsets in parts] == [[0, 4, 7], [0, 1, 2]]


def test_parts_of_different_precision_join_in_the_wider():
    history = jagged([1, 2])
    (values, _), _ = join_sequences(history, context=torch.ones(2, 1, 3, dtype=torch.bfloat16, device=DEVICE))
    assert torch.equal(values[[1, 3, 4]], history[0])


def every_helper(history, candidates):
    joined, num_targets, times = join_sequences(
        history,
        candidates,
        context=[history, candidates],
        timestamps=history[0][:, 0].long(),
        candidate_timestamps=candidates[0][:, 0].long(),
    )
    rows, target_rows = joined[0].shape[0], candidates[0].shape[0]
    context, _, _ = split_sequences(joined, num_targets, (rows, rows, target_rows), context_lens=history[1].diff())
    return take_targets(joined, num_targets, target_rows)[0].sum(0) + take_last(joined) + context[0][0] * times.sum()


@pytest.mark.parametrize("tracer", ["compile", "fx"])
def test_one_graph_serves_other_lengths(tracer):
    compiled = torch.compile(every_helper, fullgraph=True, dynamic=True, backend="eager")
    traced = compiled if tracer == "compile" else torch.fx.symbolic_trace(every_helper)
    for history_lengths, candidate_lengths in ([3, 0, 4], [2, 0, 3]), ([1, 5, 2, 2], [1, 1, 4, 0]):
        parts = jagged(history_lengths), jagged(candidate_lengths)
        torch.testing.assert_close(traced(*parts), every_helper(*parts))


def test_no_value_is_read_on_the_host():
    assert every_helper(jagged([3, 4], device="meta"), jagged([2, 1], device="meta")).shape == (2, 3)


@needs_gpu
def test_no_sync_on_a_gpu():
    history, candidates = jagged([3, 4]), jagged([2, 1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_helper(history, candidates).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert candidates[0].grad[:, 0].tolist() == [2, 3, 3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: join_sequences(x[0]), TypeError, "history must be .* got a tensor without offsets"),
        (lambda x: join_sequences(x, [1, 2]), TypeError, "candidates must be a JaggedTensor"),
        (lambda x: join_sequences(x, torch.ones(3, 1, 3)), ValueError, "candidates has 3 sequences, but history has 2"),
        (lambda x: join_sequences(x, context=torch.ones(2, 1, 4)), ValueError, r"context has rows of shape \[4\]"),
        (lambda x: join_sequences(x, context=torch.ones(2, 3)), ValueError, "a dense context must be"),
        (lambda x: join_sequences(x, torch.ones(2, 1, 3).long()), TypeError, "candidates is torch.int64"),
        (lambda x: take_targets(x, torch.tensor([1]), 1), ValueError, r"num_targets must have shape \[2\]"),
        (lambda x: take_targets(x, torch.ones(2), 2), TypeError, "num_targets must be int32 or int64"),
        (lambda x: take_targets(x, torch.tensor([3, 0]), 3), RuntimeError, "between 0 and each sequence's length"),
        (lambda x: take_targets(x, torch.tensor([1, 2]), 2), RuntimeError, "at least the sum of num_targets"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jagged([2, 3], device="cpu"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v, o: take_last(None), TypeError, "x must be a JaggedTensor"),
        (lambda v, o: take_last((v, o.float())), TypeError, "offsets or lengths of x must be int32 or int64"),
        (lambda v, o: join_sequences((v, o), (v, o.bool())), TypeError, "offsets or lengths of candidates must be"),
        (lambda v, o: take_last((v, o[None])), ValueError, r"offsets \[batch \+ 1\], got \[5, 3\] and \[1, 3\]"),
        (lambda v, o: take_last((v[0, 0], o)), ValueError, r"x must have values \[rows, ...\]"),
        (lambda v, o: take_last((v.to("meta"), o)), ValueError, "offsets of x are on cpu"),
        (lambda v, o: take_targets((v, o), None, 1), TypeError, "num_targets must be a tensor, got NoneType"),
        (lambda v, o: take_targets((v, o), o[1:].to("meta"), 1), ValueError, "num_targets is on meta"),
        (lambda v, o: take_targets((v, o), o.diff(), None), TypeError, "rows must be an int, got NoneType"),
        (lambda v, o: take_targets((v, o), o.diff(), 5.5), TypeError, "rows must be an int, got float"),
        (lambda v, o: take_targets((v, o), o.diff(), -1), ValueError, "rows must be at least"),
        (lambda v, o: split_sequences((v, o), o.diff(), 5), TypeError, "rows must have 2 counts"),
        (lambda v, o: split_sequences((v, o), o.diff() - 1, (1, 3)), ValueError, "sum of the history's lengths"),
        (lambda v, o: split_sequences((v, o), o.diff(), [5] * 3, context_lens=1), ValueError, "less its targets"),
        (lambda v, o: join_sequences((v, o), context=((v, o), (v, o))), TypeError, "several features in a list"),
        (lambda v, o: join_sequences((v, o), context=[(v, o), v]), ValueError, r"a dense context\[1\] must be"),
        (lambda v, o: join_sequences((v, o), timestamps=o), ValueError, r"timestamps must be \[5\], a time for each"),
        (lambda v, o: join_sequences((v, o), timestamps=v[:, 0]), TypeError, "timestamps must be integers"),
        (lambda v, o: join_sequences((v, o), (v, o), timestamps=v[:, 0].long()), TypeError, "candidate_timestamps is"),
        (lambda v, o: join_sequences((v, o), (v, o), candidate_timestamps=o), TypeError, "^timestamps is needed"),
    ],
)
def test_wrong_kinds_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*jagged([2, 3], device="cpu"))


def test_narrow_offsets_do_not_wrap_and_rows_may_be_a_tensor():
    part = torch.arange(200, device=DEVICE), torch.tensor([0, 150, 200], dtype=torch.uint8, device=DEVICE)
    joined, num_targets = join_sequences(part, part)
    assert (joined[1].tolist(), take_last(joined).tolist()) == ([0, 300, 400], [149, 199])
    assert torch.equal(take_targets(joined, num_targets, num_targets.sum())[0], part[0])


def calls_on(values, offsets):
    """Each helper, giving a (values, offsets) pair."""
    good, ones = (values, offsets.new_tensor([0, 4, 10])), offsets.new_ones(2)
    yield lambda: join_sequences((values, offsets), values[:4].unflatten(0, (2, 2)))[0]
    yield lambda: join_sequences(good, (values, offsets))[0]
    yield lambda: join_sequences(good, context=(values, offsets))[0]
    yield lambda: take_targets((values, offsets), ones, 3)
    yield lambda: split_sequences((values, offsets), ones, (10, 10, 3), context_lens=1)[1]
    yield lambda: (take_last((values, offsets)), -ones)


MALFORMED = [0, 4, 15], [0, 7, 4], [-1, 4, 10], [11, 12, 13], [0, 2**62, -(2**62)]


@pytest.mark.parametrize("offsets", MALFORMED, ids=str)
def test_malformed_offsets_raise_on_a_cpu(offsets):
    for call in calls_on(torch.ones(10, 3), torch.tensor(offsets)):
        with pytest.raises(ValueError, match=r"the offsets of \w+ must not decrease"):
            call()


def test_malformed_offsets_raise_in_a_compiled_graph():
    with pytest.raises(RuntimeError, match="the offsets of x must not decrease"):
        torch.compile(take_last, fullgraph=True, backend="aot_eager")((torch.ones(10, 3), torch.tensor([0, 7, 4])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_malformed_input_marks_every_row_and_offset_on_a_gpu(dtype, monkeypatch):
    if not ON_GPU:  # a CPU then takes the same steps, and raises on any index that would assert on a GPU
        monkeypatch.setattr(_jagged, "refuse", lambda is_malformed, message: is_malformed)
    values = torch.ones(10, 3, dtype=dtype, device=DEVICE)
    results = [call() for offsets in MALFORMED for call in calls_on(values, torch.tensor(offsets, device=DEVICE))]
    for counts in [5, 0], [-1, 2], [3, 3]:
        results.append(take_targets((values, torch.tensor([0, 4, 10]).to(DEVICE)), torch.tensor(counts).to(DEVICE), 5))
    for rows, offsets in results:
        is_marked = rows.isnan() if dtype.is_floating_point else rows == (255 if dtype == torch.uint8 else -(2**63))
        assert rows.dtype == dtype and is_marked.all() and (offsets == -1).all()
