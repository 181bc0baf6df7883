"""The modules and the jagged helpers on real JaggedTensors, in one process."""

import pytest
import torch

from hstu_ops import HSTUAttention, join_sequences, take_last, take_targets
from ut.support.backends import DEVICE
from ut.support.layer_reference import LAYER_KERNELS, SMALL, assert_close, make_batch, make_stack
from ut.support.needs_torchrec import require_torchrec

require_torchrec()

from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor  # noqa: E402
from torchrec.fx import symbolic_trace  # noqa: E402


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_an_embedding_collections_output_goes_in_and_its_ids_come_out(kernel):
    table = EmbeddingConfig(name="item", num_embeddings=9, embedding_dim=20, feature_names=["history", "candidates"])
    tables, stack = EmbeddingCollection([table], device=DEVICE, need_indices=True), make_stack(kernel=kernel)
    ids, lengths = torch.arange(8), torch.tensor([2, 3, 2, 1])
    features = KeyedJaggedTensor.from_lengths_sync(["history", "candidates"], ids, lengths).to(DEVICE)
    embedded = tables(features)
    x, num_targets = join_sequences(embedded["history"], embedded["candidates"])
    y = stack(x, num_targets=num_targets)
    assert isinstance(y, JaggedTensor)
    assert (y.weights().tolist(), y.lengths().tolist()) == ([0, 1, 5, 6, 2, 3, 4, 7], [4, 4])
    rows = tables.embeddings["item"].weight[y.weights()]
    assert torch.equal(y.values(), stack(rows, num_targets, seq_offsets=y.offsets()))

    targets = take_targets(y, num_targets, 3)
    assert (targets.weights().tolist(), targets.offsets().tolist()) == ([5, 6, 7], [0, 2, 3])
    assert torch.equal(take_last(y), targets.values()[1:])
    targets.values().sum().backward()
    assert tables.embeddings["item"].weight.grad.any(1).tolist() == [True] * 8 + [False]
    with pytest.raises(TypeError, match=r"x holds several features \(KeyedJaggedTensor\)"):
        stack(features)


@pytest.mark.parametrize("tracer", ["eager", "compile", "fx"])
@pytest.mark.parametrize("given", ["lengths", "offsets"])
def test_lengths_or_offsets_alone_are_enough(tracer, given):
    torch.compiler.reset()
    stack = function = make_stack(time_bias_buckets=12)
    if tracer != "eager":
        function = (
            symbolic_trace(stack) if tracer == "fx" else torch.compile(stack, fullgraph=True, backend="aot_eager")
        )
    batch = make_batch()
    layout = {given: batch["seq_offsets"].diff() if given == "lengths" else batch["seq_offsets"]}
    x, times = JaggedTensor(batch["x"], **layout), JaggedTensor(batch["timestamps"], **layout)
    y = function(x, num_targets=batch["num_targets"], timestamps=times)
    assert_close({"y": y.values().detach()}, {"y": stack(**batch).detach()})
    assert torch.equal(getattr(y, given)(), layout[given])


@pytest.mark.parametrize(
    ("given", "dtype", "lengths"),
    [("lengths", torch.uint8, [200, 100]), ("lengths", torch.int8, [100, 100]), ("offsets", torch.int16, [3, 4])],
    ids=str,
)
def test_narrow_integers_do_not_wrap(given, dtype, lengths):
    stack, batch = make_stack(kernel="pytorch"), make_batch(lengths)
    values, offsets = batch["x"], batch["seq_offsets"]
    x = JaggedTensor(values, **{given: (offsets.diff() if given == "lengths" else offsets).to(dtype)})
    assert torch.equal(take_last(x), values[offsets[1:] - 1])
    assert torch.equal(stack(x).values(), stack(values, seq_offsets=offsets))


@pytest.mark.slow
def test_the_helpers_and_the_stack_compile_as_one_graph():
    stack = make_stack()

    def scores(history, candidates):
        x, num_targets = join_sequences(history, candidates)
        return take_targets(stack(x, num_targets), num_targets, candidates.values().shape[0]).values()

    parts = [
        JaggedTensor(torch.randn(sum(lengths), 20, device=DEVICE), lengths=torch.tensor(lengths, device=DEVICE))
        for lengths in ([4, 0, 5], [2, 3, 1])
    ]
    with torch.no_grad():
        compiled = torch.compile(scores, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close({"y": compiled(*parts)}, {"y": scores(*parts)})


def test_an_empty_jagged_tensor_keeps_the_parameters_in_the_graph():
    stack = make_stack(num_layers=2)
    y = stack(JaggedTensor.empty(device=DEVICE))
    assert y.values().shape == (0, SMALL.embedding_dim)
    assert not any(grad.any() for grad in torch.autograd.grad(y.values().sum(), list(stack.parameters())))


def test_the_attention_alone_takes_jagged_tensors():
    attention, offsets = HSTUAttention(SMALL), torch.tensor([0, 3, 7], device=DEVICE)
    q, k, v = (torch.randn(7, width, device=DEVICE) for width in (16, 16, 12))
    out = attention(*(JaggedTensor(each, offsets=offsets) for each in (q, k, v)))
    assert torch.equal(out.values(), attention(q, k, v, seq_offsets=offsets))
