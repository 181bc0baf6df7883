"""Dropout on the weights: one draw for the forward, the backward and every backend, with the right statistics."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hstu_ops import hstu_mha
from ut.support.backends import DEVICE, KERNELS, PYTORCH, needs_gpu, on_backends
from ut.support.harness import capture, differentiate, run, run_forward
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_nearly_equal, assert_within_bounds, expect
from ut.support.variants import HALF_WINDOW

DROPOUT = 0.3
MASKED = Case(HALF_WINDOW, (100, 0, 37), targets=(9, 0, 3), context=4, window=50, kv_heads=2, padding=(3, 2))
SQUARES = Case(HALF_WINDOW, (64, 64), causal=False, kv_heads=2)


def probe_inputs(case, first_key=0):
    """Equal positive weights, and values that copy the weights of `v_dim` keys to the output's columns."""
    inputs = make_inputs(case) | {"alpha": 1 / case.variant.qk_dim}
    positions = torch.cat([torch.arange(length) for length in (case.padding[0], *case.lengths, case.padding[1])])
    inputs["v"].copy_(positions[:, None, None] - first_key == torch.arange(case.variant.v_dim))
    inputs["q"].fill_(1)
    inputs["k"].fill_(1)
    return inputs


def kept_pairs(backend, case, seed, dropout_pr=DROPOUT):
    """The visible pairs that survive under this seed, as an `attn_mask`."""
    columns = []
    for first_key in range(0, max(case.lengths), case.variant.v_dim):
        torch.manual_seed(seed)
        columns.append(run_forward(backend, probe_inputs(case, first_key), dropout_pr=dropout_pr) != 0)
    by_row = torch.cat(columns, dim=2)
    _, *sequences, _ = by_row.split([case.padding[0], *case.lengths, case.padding[1]])
    _, heads, size = by_row.shape
    kept = torch.zeros(len(sequences), heads, size, size, dtype=torch.bool, device=DEVICE)
    for index, rows in enumerate(sequences):
        kept[index, :, : len(rows)] = rows.transpose(0, 1)
    return kept


def assert_frequency(events, probability):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(float(events.float().mean()) - probability) < 5 * deviation


@pytest.mark.compiles
def test_output_and_gradients_are_those_of_the_kept_pairs(backend):
    kept = kept_pairs(backend, MASKED, seed=1)
    inputs = make_inputs(MASKED)
    torch.manual_seed(1)
    results = run(backend, inputs, dropout_pr=DROPOUT)
    masked = inputs | {"attn_mask": kept, "max_seq_len": MASKED.max_seq_len * (1 - DROPOUT)}
    assert_within_bounds(results, expect(masked))


@on_backends(KERNELS)
def test_backends_make_the_same_draw(backend):
    assert torch.equal(kept_pairs(backend, MASKED, seed=2), kept_pairs(PYTORCH, MASKED, seed=2))


@pytest.mark.parametrize("dropout_pr", [0.05, 0.5, 0.9])
def test_pairs_drop_independently_at_the_given_rate(backend, dropout_pr):
    kept = kept_pairs(backend, SQUARES, seed=3, dropout_pr=dropout_pr)
    assert_frequency(~kept, dropout_pr)

    both_kept = (1 - dropout_pr) ** 2
    for axis in range(4):  # neighbours among sequences, heads, rows and keys
        assert_frequency(kept.unflatten(axis, (-1, 2)).all(axis + 1), both_kept)
    above_diagonal = torch.ones_like(kept).triu(1)
    assert_frequency((kept & kept.mT)[above_diagonal], both_kept)
    assert_frequency(kept & kept_pairs(backend, SQUARES, seed=4, dropout_pr=dropout_pr), both_kept)


def test_each_call_draws_anew_and_the_seed_repeats_it(backend):
    inputs = make_inputs(SQUARES) | {"dropout_pr": DROPOUT}
    torch.manual_seed(5)
    first, second = run_forward(backend, inputs), run_forward(backend, inputs)
    torch.manual_seed(5)
    assert torch.equal(run_forward(backend, inputs), first)
    assert not torch.equal(second, first)


def test_nothing_drops_outside_training(backend):
    inputs = make_inputs(SQUARES)
    assert torch.equal(run_forward(backend, inputs, dropout_pr=DROPOUT, training=False), run_forward(backend, inputs))


def test_checkpointing_recomputes_the_same_draw(backend):
    def checkpointed(q, **keywords):  # checkpoint restores the generators of its positional tensors' devices
        return checkpoint(lambda q: hstu_mha(q=q, **keywords), q, use_reentrant=False)

    inputs = make_inputs(replace(SQUARES, lengths=(40,))) | backend.keywords | {"dropout_pr": DROPOUT}
    torch.manual_seed(6)
    plain = differentiate(hstu_mha, inputs)
    torch.manual_seed(6)
    for name, result in differentiate(checkpointed, inputs).items():
        assert_nearly_equal(result, plain[name])


@needs_gpu
@on_backends(KERNELS)
def test_each_replay_draws_anew_for_both_passes(backend):
    inputs = probe_inputs(SQUARES)
    inputs["dout"].copy_(inputs["v"])  # so dv holds the transposed weights
    graph, results = capture(lambda: run(backend, inputs, dropout_pr=DROPOUT))
    draws = []
    for _ in range(2):
        graph.replay()
        forward, backward = ((results[name] != 0).unflatten(0, (2, 64)) for name in ("out", "dv"))
        assert torch.equal(forward, backward.transpose(1, 3))
        assert_frequency(~forward, DROPOUT)
        draws.append(forward)
    assert not torch.equal(*draws)
