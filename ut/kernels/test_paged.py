"""`delta_hstu_mha` reads paged keys in place, and gives what it gives on contiguous ones."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hstu_ops import PageTable, delta_hstu_mha
from ut.support.backends import DEVICE, HOPPER, KERNELS, PYTORCH, needs_gpu, on_variants
from ut.support.delta import assert_is_last_rows, delta_inputs, paged, run_delta
from ut.support.harness import as_keywords, capture
from ut.support.inputs import Case
from ut.support.variants import CAUSAL, HALF_GROUPS, SINGLE, WITH_EVERY_TERM


def small_call(variant=SINGLE):
    return paged(delta_inputs(Case(variant, (40, 3)), (7, 2)), 16)


@pytest.mark.sanitizer
@pytest.mark.compiles
@on_variants([CAUSAL])
@pytest.mark.parametrize("page_size", [32, 64])
def test_pages_give_the_last_rows(backend, variant, page_size):
    case, counts = Case(variant, (300, 0, 64, 1, 129), targets=(140, 0, 0, 1, 3)), (150, 0, 1, 1, 5)
    assert_is_last_rows(run_delta(backend, paged(delta_inputs(case, counts), page_size)), case, counts)


@pytest.mark.compiles
@on_variants([HALF_GROUPS])
def test_with_every_mask(backend, variant):
    case = Case(variant, (200, 33), (12, 5), (3, 0), window=40, full_rows=2, prefix=5, group_size=4)
    assert_is_last_rows(run_delta(backend, paged(delta_inputs(case, (30, 33)), 16)), case, (30, 33))


@pytest.mark.compiles
@on_variants(WITH_EVERY_TERM)
def test_with_every_bias_on_pages_of_an_odd_size(backend, variant):
    page_size = 48 if backend == HOPPER else 7
    case = Case(variant, (70, 9), targets=(4, 0), kv_heads=1)
    assert_is_last_rows(run_delta(backend, paged(delta_inputs(case, (6, 2)), page_size)), case, (6, 2))


def test_seq_offsets_follow_from_the_table():
    table = PageTable(torch.arange(6), torch.tensor([0, 2, 2, 3, 6]), torch.tensor([1, 4, 4, 0]))
    assert table.seq_offsets(4).tolist() == [0, 5, 5, 9, 17]
    assert table.seq_offsets(3).diff().tolist() == [4, 0, -1, 6]  # which the attention refuses
    with pytest.raises(ValueError, match=r"last_page_lens must have shape \[4\]"):
        table._replace(last_page_lens=torch.tensor([1])).seq_offsets(4)


MALFORMED = {
    "id_too_large": ("page_ids", [0, 1, 6, 2, 0, 0], r"page_ids must lie in \[0, 6\), got 1 outside it for sequence 0"),
    "negative_id": ("page_ids", [0, 1, 2, -1, 0, 0], "page_ids must lie in .* for sequence 1"),
    "too_few_pages": ("page_offsets", [0, 2, 4], "the 3 pages that 40 rows need, got 2 for sequence 0"),
    "past_the_end": ("page_offsets", [0, 6, 7], "page_offsets must not decrease"),
}


def malformed_call(variant, fault):
    inputs, (field, values, _) = small_call(variant), MALFORMED[fault]
    return inputs | {"page_table": inputs["page_table"]._replace(**{field: inputs["seq_offsets"].new_tensor(values)})}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_table_is_named(fault):
    with pytest.raises(ValueError, match=MALFORMED[fault][2]):
        run_delta(PYTORCH, malformed_call(SINGLE, fault), validate=True)


@needs_gpu
@pytest.mark.sanitizer
@on_variants([CAUSAL])
def test_a_malformed_table_gives_nan_unless_validated(backend, variant, monkeypatch):
    monkeypatch.delenv("HSTU_OPS_VALIDATE", raising=False)
    for fault in MALFORMED:
        assert delta_hstu_mha(**as_keywords(malformed_call(variant, fault) | backend.keywords)).isnan().all(), fault


def test_wrong_kinds_and_shapes_are_named():
    inputs = small_call()
    table = inputs["page_table"]
    for change, error, message in (
        ({"page_table": tuple(table)}, TypeError, "page_table must be a PageTable"),
        ({"page_table": table._replace(page_ids=table.page_ids.float())}, TypeError, "page_ids must have dtype"),
        ({"page_table": table._replace(page_offsets=table.page_offsets[1:])}, ValueError, "like seq_offsets"),
        ({"k": inputs["k"].flatten(0, 1)}, ValueError, r"k must have shape \[pages, page_size"),
        ({"v": inputs["v"][:, :8]}, ValueError, r"v must have shape \[6, 16,"),
        ({"k": inputs["k"][:, :0], "v": inputs["v"][:, :0]}, ValueError, "pages of at least 1 row"),
    ):
        with pytest.raises(error, match=message):
            run_delta(PYTORCH, inputs | change)


def test_a_batch_without_pages_is_all_padding(backend):
    inputs = small_call()
    zeros = torch.zeros_like(inputs["seq_offsets"])
    empty = {"page_table": PageTable(zeros[:0], zeros, zeros[1:]), "seq_offsets": zeros, "delta_offsets": zeros}
    assert torch.equal(run_delta(backend, inputs | empty), torch.zeros_like(inputs["delta_q"][..., :32]))


def test_the_backward_is_refused():
    inputs = small_call()
    inputs["delta_q"].requires_grad_()
    out = run_delta(PYTORCH, inputs)
    with pytest.raises(RuntimeError, match="page_table has no backward"):
        out.sum().backward()


def test_autocast_leaves_the_cache_alone():
    inputs = small_call()
    rounded = inputs["delta_q"].bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = run_delta(PYTORCH, inputs, delta_q=rounded)
    assert torch.equal(out, run_delta(PYTORCH, inputs, delta_q=rounded.float()))


def test_it_compiles_whole_and_counts_the_same_flops():
    def attend(inputs):
        return delta_hstu_mha(**inputs, kernel="pytorch")

    def flops(inputs):
        with FlopCounterMode(display=False) as counter:
            attend(inputs)
        return counter.get_total_flops()

    contiguous = as_keywords(delta_inputs(Case(SINGLE, (40, 3)), (7, 2)))
    inputs = paged(contiguous, 16)
    assert torch.equal(torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")(inputs), attend(inputs))
    assert flops(inputs) == flops(contiguous) > 0


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_replay_with_other_lengths_and_pages(backend, variant):
    captured = paged(delta_inputs(Case(variant, (150, 150), targets=(8, 8)), (8, 8)), 64, pages=20)
    graph, out = capture(lambda: run_delta(backend, captured))
    case = Case(variant, (3, 1000), targets=(1, 5), seed=1)
    inputs = paged(delta_inputs(case, (2, 14)), 64, pages=20)
    for name in ("delta_q", "k", "v", "seq_offsets", "delta_offsets", "num_targets"):
        captured[name].copy_(inputs[name])
    for old, new in zip(captured["page_table"], inputs["page_table"], strict=True):
        old.copy_(new)
    graph.replay()
    assert_is_last_rows(out, case, (2, 14))
