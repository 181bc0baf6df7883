"""The position and time embeddings, against a loop over rows."""

import itertools
import math
import pickle

import pytest
import torch

from hstu_ops import PositionEmbedding, RecencyEmbedding
from hstu_ops.modules import _embeddings, _jagged
from ut.support.backends import DEVICE, ON_GPU, needs_gpu
from ut.support.harness import capture
from ut.support.layer_reference import assert_close
from ut.support.needs_torchrec import require_torchrec

WIDTH, CONTEXT = 6, 2
both_kinds = pytest.mark.parametrize("kind", [PositionEmbedding, RecencyEmbedding])


def make(kind, device=DEVICE):
    return kind(7, WIDTH, device=device) if kind is PositionEmbedding else kind(9, 12, WIDTH, CONTEXT, device=device)


def make_batch(kind, lengths=(12, 0, 5, 1), padding=0, device=DEVICE):
    rows, lengths = sum(lengths) + 2 * padding, torch.tensor(lengths, dtype=torch.int32)
    offsets = torch.tensor(list(itertools.accumulate(lengths.tolist(), initial=padding)), dtype=torch.int32)
    batch = {"x": torch.randn(rows, WIDTH), "num_targets": lengths // 2, "seq_offsets": offsets}
    if kind is PositionEmbedding:
        batch["first_positions"] = lengths % 3
    else:
        times = 1_700_000_000 + torch.randint(-500, 3000, (rows,)).cumsum(0)
        batch |= {"timestamps": times, "context_lens": lengths % 3}
    return {name: value.to(device).requires_grad_(name == "x") for name, value in batch.items()}


def by_rows(module, x, seq_offsets, num_targets=None, first_positions=None, timestamps=None, context_lens=None):
    rows = []
    for b, (start, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        history = end - start - (0 if num_targets is None else int(num_targets[b]))
        for place in range(end - start):
            row = x[start + place] * math.sqrt(WIDTH)
            if isinstance(module, PositionEmbedding):
                position = min(place, history) + (0 if first_positions is None else int(first_positions[b]))
            else:
                is_context = place < (CONTEXT if context_lens is None else context_lens[b])
                position = place if is_context else CONTEXT + max(history - place, 0)
                minutes = max(int(timestamps[end - 1] - timestamps[start + place]), 0) // 60
                row = row + module.time_weight[min(math.isqrt(minutes), 12)]
            rows.append(row + module.position_weight[min(position, len(module.position_weight) - 1)])
    return torch.stack(rows)


def with_gradients(module, batch, y):
    inputs = {"x": batch["x"], **dict(module.named_parameters())}
    gradients = torch.autograd.grad(y.sin().sum(), list(inputs.values()))
    return {"y": y.detach(), **dict(zip(inputs, gradients, strict=True))}


def assert_right(module, batch, y):
    assert_close(with_gradients(module, batch, y), with_gradients(module, batch, by_rows(module, **batch)))


@both_kinds
@pytest.mark.parametrize("left_out", [(), ("num_targets",), ("first_positions", "context_lens")], ids=str)
def test_rows_and_gradients_between_padding(kind, left_out):
    module = make(kind)
    batch = {name: value for name, value in make_batch(kind, padding=3).items() if name not in left_out}
    y = module(**batch)
    assert y.isfinite().all()
    assert_right(module, batch, y[3:-3])


def test_ages_change_bucket_exactly_at_the_edges():
    module = RecencyEmbedding(1, 2048, 1, time_unit=60_000, device=DEVICE).requires_grad_(False)
    module.load_state_dict({"position_weight": torch.zeros(1, 1), "time_weight": torch.arange(2049.0)[:, None]})
    ages = torch.tensor([2**50, 60_000 * 2000**2, 60_000 * 2000**2 - 1, 60_000, 59_999, -5, 0], device=DEVICE)
    y, _ = module((torch.zeros(7, 1, device=DEVICE), ages.new_tensor([0, 7])), timestamps=1_700_000_000_000 - ages)
    assert y.flatten().tolist() == [2048, 2000, 1999, 1, 0, 0, 0]


def test_no_time_buckets_need_no_timestamps():
    module = RecencyEmbedding(9, 0, WIDTH)
    y, _ = module((torch.zeros(3, WIDTH), torch.tensor([0, 3])))
    assert list(module.state_dict()) == ["position_weight"] and torch.equal(y, module.position_weight[[3, 2, 1]])


@both_kinds
@pytest.mark.parametrize("lengths", [(), (0, 0)], ids=str)
def test_no_rows_give_zero_gradients(kind, lengths):
    module, batch = make(kind), make_batch(kind, lengths)
    assert not any(value.any() for value in with_gradients(module, batch, module(**batch)).values())


@both_kinds
def test_a_jagged_tensor_keeps_its_form_and_dtype(kind):
    require_torchrec()
    from torchrec import JaggedTensor

    module, batch = make(kind), make_batch(kind)
    expected = module(**batch).detach()
    x = JaggedTensor(batch.pop("x").bfloat16(), lengths=batch.pop("seq_offsets").diff())
    y = module(x, **batch)
    assert y.values().dtype == torch.bfloat16 and torch.equal(y.lengths(), x.lengths())
    assert_close({"y": y.values().detach().float()}, {"y": expected}, limit=torch.finfo(torch.bfloat16).eps)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
@both_kinds
@pytest.mark.parametrize("tracer", ["compile", "fx", "export", "jit"])
def test_one_graph_serves_other_batches(kind, tracer):
    torch.compiler.reset()
    module, first = make(kind), make_batch(kind)
    if tracer == "compile":
        traced = torch.compile(module, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
        traced(**first)
    elif tracer == "fx":
        traced = torch.fx.symbolic_trace(module)
    elif tracer == "export":
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in first}
        traced = torch.export.export(module, (), first, dynamic_shapes=shapes).module()
    else:
        module.requires_grad_(False)  # a traced function holds them as constants
        function = torch.jit.trace(lambda *args: module(**dict(zip(first, args, strict=True))), tuple(first.values()))
        batch = make_batch(kind, (3, 9, 0, 8, 4, 1, 2))
        return assert_close({"y": function(*batch.values()).detach()}, {"y": by_rows(module, **batch).detach()})
    batch = make_batch(kind, (3, 9, 0, 8, 4, 1, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(module, batch, traced(**batch))


@both_kinds
def test_no_value_is_read_on_the_host(kind):
    assert make(kind, "meta")(**make_batch(kind, device="meta")).shape == (18, WIDTH)


@needs_gpu
@both_kinds
@pytest.mark.parametrize("rows", [20, 4000])  # CUDA's embedding has another backward for each
def test_a_cuda_graph_takes_new_offsets(kind, rows):
    module, batch = make(kind), make_batch(kind, (rows - 8, 0, 8))
    graph, captured = capture(lambda: with_gradients(module, batch, module(**batch)))
    with torch.no_grad():
        for name, value in make_batch(kind, (5, rows - 6, 1)).items():
            batch[name].copy_(value)
    graph.replay()
    assert_close(captured, with_gradients(module, batch, module(**batch)))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (PositionEmbedding, ["_pos_emb.weight"]),
        (RecencyEmbedding, ["_position_embeddings_weight", "_timestamp_embeddings_weight"]),
    ],
)
def test_the_state_of_generative_recommenders_loads_or_changes_nothing(kind, keys):
    source, model = make(kind), pickle.loads(pickle.dumps(torch.nn.ModuleDict({"inputs": make(kind)})))
    state = {f"inputs.{key}": table for key, table in zip(keys, source.parameters(), strict=True)}
    with pytest.raises(ValueError, match=rf"inputs.{keys[-1]} is \[3, 6\], but this module's num_"):
        model.load_state_dict(state | {f"inputs.{keys[-1]}": torch.ones(3, WIDTH)})
    assert not any(map(torch.equal, model.parameters(), source.parameters()))
    model.load_state_dict(state)
    assert all(map(torch.equal, model.parameters(), source.parameters()))


MALFORMED = [
    (PositionEmbedding, "seq_offsets", [0, 12, 12, 17, 2**30], "the offsets of x must not decrease"),
    (RecencyEmbedding, "seq_offsets", [0, 99, -7, 17, 18], "the offsets of x must not decrease"),
    (RecencyEmbedding, "num_targets", [0, 1, 0, 0], "num_targets must lie between"),
    (RecencyEmbedding, "context_lens", [3, 0, 0, 0], "and the module's contextual_seq_len"),
    (PositionEmbedding, "first_positions", [-1, 0, 0, 0], "first_positions must not be negative"),
]


@pytest.mark.parametrize(("kind", "name", "values", "message"), MALFORMED)
def test_malformed_values_raise_on_a_cpu_and_give_nan_on_a_gpu(kind, name, values, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        make(kind, "cpu")(**make_batch(kind, device="cpu") | {name: torch.tensor(values)})
    if not ON_GPU:  # a CPU then takes the same steps, and raises on any index that would assert on a GPU
        for module in _jagged, _embeddings:
            monkeypatch.setattr(module, "refuse", lambda is_malformed, message: is_malformed)
    assert make(kind)(**make_batch(kind) | {name: torch.tensor(values, device=DEVICE)}).isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(18, 1)}, ValueError, r"x must be \[rows, 6\]"),
        ({"x": torch.ones(18, 6).long()}, TypeError, "x must hold embeddings"),
        ({"seq_offsets": None}, TypeError, "the keyword seq_offsets must say"),
        ({"seq_offsets": [0, 18]}, TypeError, "seq_offsets must be a tensor"),
        ({"timestamps": None}, TypeError, "timestamps is needed"),
        ({"timestamps": torch.ones(18)}, TypeError, "timestamps must be integers"),
        ({"timestamps": torch.ones(1).long()}, ValueError, r"timestamps must be \[18\]"),
        ({"context_lens": torch.ones(1).long()}, ValueError, r"context_lens must have shape \[4\]"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        make(RecencyEmbedding, "cpu")(**make_batch(RecencyEmbedding, device="cpu") | change)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="num_position_buckets must be at least 5"):
        RecencyEmbedding(4, 8, 6, contextual_seq_len=4)
    with pytest.raises(ValueError, match="must fit in int64"):
        RecencyEmbedding(4, 2**16, 6, time_unit=60 * 10**9)
    with pytest.raises(TypeError, match="num_positions must be an int"):
        PositionEmbedding(2.5, 6)
