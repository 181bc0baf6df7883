"""Cross attention and key ranges inside the rest of PyTorch, and their bad input."""

import io

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hstu_ops import RelativeBias, build_schedule, cross_hstu_mha, delta_hstu_mha, hstu_mha, record_backends
from ut.support.backends import DEVICE, PYTORCH
from ut.support.small_calls import DIM, HEADS, assert_equal, indices, leaf, with_grads

ops = torch.ops.hstu_ops


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def ranges_for(rows, count=2):
    starts = torch.randint(-2, 4, (rows, count, 1), device=DEVICE)
    return torch.cat([starts, starts + torch.randint_like(starts, 5)], 2)


def inputs_of(queries=(2, 7, 0), keys=(5, 3, 4), dtype=torch.float16):
    """q, k, v, their offsets, and ranges for the rows of q and of k."""
    q, k, v = (leaf(sum(side), HEADS, DIM, dtype=dtype) for side in (queries, keys, keys))
    offsets = [indices(0, *side).cumsum(0) for side in (queries, keys)]
    return q, k, v, *offsets, ranges_for(len(q)), ranges_for(len(k))


class Encoder(torch.nn.Module):
    """Self attention over the keys, with a schedule, and then cross attention to its output."""

    def forward(self, q, k, v, q_offsets, k_offsets, q_ranges, k_ranges):
        mask = {"key_ranges": k_ranges, "causal": False}
        memory = hstu_mha(8, 0.5, k, k, v, k_offsets, schedule=build_schedule(k_offsets, k.shape[0], **mask), **mask)
        return cross_hstu_mha(8, 0.5, q, memory, memory, q_offsets, k_offsets, key_ranges=q_ranges)


@pytest.mark.compiles
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_batch():
    compiled = torch.compile(Encoder(), backend="aot_eager", fullgraph=True, dynamic=True)
    for sides in ((2, 7, 0), (5, 3, 4)), ((140, 1, 3, 3), (0, 9, 130, 2)):
        inputs = inputs_of(*sides)
        assert_equal(with_grads(compiled(*inputs), *inputs[:3]), with_grads(Encoder()(*inputs), *inputs[:3]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_takes_other_batches(strict):
    queries, keys, offsets = ({0: torch.export.Dim(name)} for name in ("queries", "keys", "offsets"))
    shapes = [queries, keys, keys, offsets, offsets, queries, keys]
    file = io.BytesIO()
    torch.export.save(torch.export.export(Encoder(), inputs_of(), dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    inputs = inputs_of((140, 1, 3, 3), (0, 9, 130, 2))
    assert_equal(torch.export.load(file).module()(*inputs), Encoder()(*inputs))


def test_fx_traces_through_them():
    inputs = inputs_of()
    assert_equal(torch.fx.symbolic_trace(Encoder())(*inputs), Encoder()(*inputs))


def test_meta_tensors():
    inputs = [each.to("meta") for each in inputs_of()]
    results = with_grads(Encoder()(*inputs), *inputs[:3])
    assert [(each.is_meta, len(each)) for each in results] == [(True, 9), (True, 9), (True, 12), (True, 12)]


def test_autocast():
    inputs = inputs_of(dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.float16):
        out = Encoder()(*inputs)
    assert_equal(out, Encoder()(*(each.half() for each in inputs[:3]), *inputs[3:]))


def test_opcheck(backend):
    if backend.enable_tma:
        pytest.skip("the pointer loads cover it")
    q, k, v, q_offsets, k_offsets, ranges, _ = inputs_of(dtype=torch.float32 if backend == PYTORCH else torch.float16)
    named = {"delta_offsets": q_offsets, "is_cross": True, "causal": False, "key_ranges": ranges}
    named |= {"backend": backend.kernel, "enable_tma": backend.enable_tma}
    with record_backends() as served:
        results = torch.library.opcheck(ops.mha.default, (8, 0.5, q, k, v, k_offsets), named)
    assert set(results.values()) == {"SUCCESS"}
    assert set(served) == {("forward", backend.kernel), ("backward", backend.kernel)}


def test_opcheck_of_the_block_lists():
    # Lists have entries that nothing writes or reads, so two of them cannot be compared.
    arguments = build_schedule(indices(0, 5, 14), 14).table, ranges_for(14), 14, 2
    results = torch.library.opcheck(
        ops.build_block_lists.default, arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_flops_count_the_pairs_of_each_sequence_that_are_not_padding():
    q, k, v, q_offsets, k_offsets, ranges, _ = inputs_of()
    with FlopCounterMode(display=False) as counter:
        with_grads(cross_hstu_mha(8, 0.5, q, k, v, q_offsets, k_offsets, key_ranges=ranges), q)
    one_product = 2 * (2 * 5 + 7 * 3) * HEADS * DIM
    assert counter.get_flop_counts()["Global"] == {ops.mha: 2 * one_product, ops.mha_backward: 5 * one_product}
    fields = {"delta_offsets": q_offsets, "used_keys": indices(4, 3, 1), "trims_to_fit": True, "backend": "pytorch"}
    with FlopCounterMode(display=False) as counter:
        ops.mha(8, 0.5, q, k, v, k_offsets, **fields)
    assert counter.get_total_flops() == 4 * (2 * 4 + 3 * 3) * HEADS * DIM


def ones(*shape, dtype=torch.int64):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


TABLE = ones(1, 5, dtype=torch.float32)
BAD_CROSS_INPUT = {
    "q_offsets must be a tensor, got NoneType": (TypeError, {"q_offsets": None}),
    "k_offsets must be a tensor, got list": (TypeError, {"k_offsets": [0, 5, 8, 12]}),
    "q_offsets must have dtype": (TypeError, {"q_offsets": ones(4, dtype=torch.float32)}),
    r"k_offsets must have shape \[batch \+ 1\]": (ValueError, {"k_offsets": ones(4, 1)}),
    r"q_offsets must have shape \[4\], like k_offsets": (ValueError, {"q_offsets": indices(0, 9)}),
    "^q must have shape": (ValueError, {"q": ones(9, DIM, dtype=torch.float16)}),
    "v must have shape": (ValueError, {"v": ones(9, HEADS, DIM, dtype=torch.float16)}),
    "position must be None": (ValueError, {"relative_bias": RelativeBias(TABLE)}),
    "needs relative_bias.query_times": (ValueError, {"relative_bias": RelativeBias(None, TABLE, ones(12))}),
    r"query_times must have shape \[9\]": (
        ValueError,
        {"relative_bias": RelativeBias(None, TABLE, ones(12), ones(12))},
    ),
    r"key_times must have shape \[12\]": (ValueError, {"relative_bias": RelativeBias(None, TABLE, ones(9), ones(9))}),
    r"attn_scale must have shape \[9\]": (ValueError, {"attn_scale": ones(12, dtype=torch.float32)}),
    "attn_mask must have shape .*queries, keys": (ValueError, {"attn_mask": ones(2, 1, 7, 5, dtype=torch.bool)}),
}


@pytest.mark.parametrize("message", BAD_CROSS_INPUT)
def test_bad_input_to_cross_attention_is_named(message):
    error, changes = BAD_CROSS_INPUT[message]
    arguments = dict(zip(("q", "k", "v", "q_offsets", "k_offsets"), inputs_of(), strict=False))
    with pytest.raises(error, match=message):
        cross_hstu_mha(8, 0.5, **arguments | changes)


BAD_RANGES = {
    "list": (TypeError, [[[0, 1]]] * 6),
    "float": (TypeError, ones(6, 1, 2, dtype=torch.float32)),
    "int16": (TypeError, ones(6, 1, 2, dtype=torch.int16)),
    "two_dims": (ValueError, ones(6, 2)),
    "other_rows": (ValueError, ones(12, 1, 2)),
    "no_range": (ValueError, ones(6, 0, 2)),
    "nine_ranges": (ValueError, ones(6, 9, 2)),
    "three_ends": (ValueError, ones(6, 1, 3)),
    "other_device": (ValueError, ones(6, 1, 2).to("meta")),
}


@pytest.mark.parametrize("fault", BAD_RANGES)
def test_bad_ranges_are_named(fault):
    error, ranges = BAD_RANGES[fault]
    q, k, v, q_offsets, k_offsets, _, _ = inputs_of((2, 2, 2))
    for function, arguments in (
        (hstu_mha, (8, 0.5, q, q, q, q_offsets)),
        (delta_hstu_mha, (8, 0.5, q, k, v, k_offsets)),
        (cross_hstu_mha, (8, 0.5, q, k, v, q_offsets, k_offsets)),
        *[(build_schedule, (q_offsets, 6))] * (fault != "other_device"),
    ):
        with pytest.raises(error, match="key_ranges must"):
            function(*arguments, key_ranges=ranges)


OTHER_MASKS = {
    "causal": False,
    "max_attn_len": 3,
    "min_full_attn_seq_len": 1,
    "global_prefix_len": 1,
    "target_group_size": 2,
}


def test_a_schedule_of_other_ranges_or_another_mask_or_a_stale_one_is_an_error():
    q, _, _, offsets, _, ranges, _ = inputs_of()
    schedule = build_schedule(offsets, 9, key_ranges=ranges)

    def attend(**keywords):
        return hstu_mha(8, 0.5, q, q, q, offsets, schedule=schedule, **keywords)

    for other in None, ranges.clone(), ranges[:, :1]:
        with pytest.raises(ValueError, match="schedule must be built from this call's key_ranges"):
            attend(key_ranges=other)
    for name, value in OTHER_MASKS.items():
        with pytest.raises(ValueError, match=f"schedule must be built for this call's .*{name}"):
            attend(key_ranges=ranges, **{name: value})
    ranges[0, 0, 1] += 1
    with pytest.raises(ValueError, match="schedule is stale"):
        attend(key_ranges=ranges)
