"""Prints as JSON which kernels Triton would compile for an H100 in each of a series of calls. It builds none.

It needs a process with no GPU and no interpreter. It also reports what a `jit_post_compile_hook` is shown.
"""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton.compiler

from bench.offline import compiling_for
from hstu_ops import hstu_mha
from ut.support.backends import HOPPER, POINTERS, TMA, hopper_import_obstacle
from ut.support.harness import as_keywords, differentiate
from ut.support.inputs import Case, make_inputs
from ut.support.variants import RELATIVE, WINDOW

SIZES = ("max_attn_len", "contextual_seq_len", "min_full_attn_seq_len")


def run_lengths(backend, lengths, dtype=WINDOW.dtype, **keywords):
    inputs = make_inputs(Case(WINDOW, (1,), window=20))
    inputs |= dict.fromkeys(("q", "k", "v", "dout"), torch.empty(sum(lengths), 2, 128, dtype=dtype))
    inputs["seq_offsets"] = torch.tensor([0, *lengths]).cumsum(0)
    differentiate(hstu_mha, inputs | backend.keywords | keywords)


def first_call(backend):
    for targets in None, torch.tensor([3, 3]):
        run_lengths(backend, [300, 77], num_targets=targets, **dict.fromkeys(SIZES, 5))


def windows_and_contexts(backend):
    # Triton specialises on an integer that is 1 or a multiple of 16, unless it is told not to.
    for size in (1, 16, 17, 256):
        for name in SIZES:
            run_lengths(backend, [300, 77], **dict.fromkeys(SIZES, 5) | {name: size})


def batch_sizes_and_lengths(backend):
    for batch in range(1, 65):
        longest = (50, 128, 333, 1024, 4000)[batch % 5]
        run_lengths(backend, [longest // (1 + sequence % 4) for sequence in range(batch)], max_seq_len=longest)


def sliced_indices(backend):
    offsets, targets = torch.tensor([0, 0, 300, 377]), torch.tensor([0, 3, 3])
    run_lengths(backend, [300, 77], seq_offsets=offsets[1:], **dict.fromkeys(SIZES, 5))
    run_lengths(backend, [300, 77], seq_offsets=offsets[1:], num_targets=targets[1:], **dict.fromkeys(SIZES, 5))


def another_dtype(backend):
    run_lengths(backend, [300, 77], torch.float16)


def lengths_and_table_sizes(backend):
    variant = replace(RELATIVE, score_terms=("position", "time", "attn_bias"))
    for seed in range(24):
        length = 2 + 7 * seed
        inputs = make_inputs(Case(variant, (length,) * (1 + seed % 5), kv_heads=2, seed=seed))
        inputs["attn_bias"] = inputs["attn_bias"][..., :length, :length].contiguous()
        hstu_mha(**as_keywords(inputs | backend.keywords), dropout_pr=0.01 * (seed + 1))


SERIES = [first_call, sliced_indices, windows_and_contexts, batch_sizes_and_lengths, another_dtype]
SERIES += [lengths_and_table_sizes]


def main():
    report, counts, hooked = {}, Counter(), set()

    def count(source, *args, **kwargs):
        counts[source.name] += 1
        return SimpleNamespace(name=source.name)

    triton.compiler.compile = count
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **others: hooked.add(fn.name)
    for backend in [POINTERS, *[TMA] * (not TMA.obstacle), *[HOPPER] * (not hopper_import_obstacle())]:
        for series in SERIES:
            counts.clear()
            with compiling_for("sm_90"):
                series(backend)
            report.setdefault(backend.name, {})[series.__name__] = dict(counts)
        report[backend.name]["hooked"] = sorted(hooked)
        hooked.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
