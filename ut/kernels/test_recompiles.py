"""Batch sizes, lengths, windows and contexts do not select new kernels."""

import torch

from ut.support.backends import DEVICE, KERNELS, needs_gpu, on_backends
from ut.support.harness import run
from ut.support.inputs import Case, make_inputs
from ut.support.variants import WINDOW

pytestmark = [needs_gpu, on_backends(KERNELS)]


def run_lengths(backend, lengths, **keywords):
    inputs = make_inputs(Case(WINDOW, (1,), window=20))
    inputs |= dict.fromkeys(("q", "k", "v", "dout"), inputs["q"].new_ones(sum(lengths), 2, 128))
    inputs["seq_offsets"] = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    run(backend, inputs, **keywords)


def test_batch_sizes_and_lengths_take_a_handful_of_compiles(backend, compiles):
    for batch in range(1, 65):
        longest = (50, 128, 333, 1024, 4000)[batch % 5]
        run_lengths(backend, [longest // (1 + sequence % 4) for sequence in range(batch)], max_seq_len=longest)
    assert max(compiles.values(), default=0) <= 3, compiles  # tile sizes may follow the lengths


def test_windows_and_contexts_take_no_compiles(backend, compiles):
    run_lengths(backend, [300, 77], max_attn_len=20, contextual_seq_len=3, min_full_attn_seq_len=5)
    compiles.clear()
    # Triton specialises on an integer that is 1 or a multiple of 16, unless it is told not to.
    for size in (1, 16, 17, 256):
        for argument in ("max_attn_len", "contextual_seq_len", "min_full_attn_seq_len"):
            run_lengths(backend, [300, 77], **{argument: size})
    assert not compiles
