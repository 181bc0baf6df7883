"""`python -m bench.terms`: each term on the score, on the Hopper and on the portable kernels.

This is what `kernel="auto"` chooses by. Each kernel is first checked against fp64, on a few sequences.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.bias import LEAD_MS, check, draw_bias
from bench.timing import time_calls
from bench.workloads import PASSES, Batch, Workload, load_workloads, make_batch
from hstu_ops import RelativeBias, hstu_mha

TERMS = ("none", "position", "position+time", "dropout", "attn_bias", "frozen_attn_bias", "attn_mask")
KERNELS = ("hopper", "triton")
_CHECKED_SEQUENCES = 4


def draw_term(term: str, batch: Batch) -> tuple[dict[str, Any], list[Tensor]]:
    """The term's keyword arguments, and those of its tensors that learn. All sequences share a dense one."""
    workload, device = batch.workload, batch.q.device
    square = (workload.max_len, workload.max_len)
    relative = draw_bias(batch, "seconds")
    assert relative.position is not None and relative.time is not None
    if term == "position":
        return {"relative_bias": RelativeBias(relative.position)}, [relative.position]
    if term == "position+time":
        return {"relative_bias": relative}, [relative.position, relative.time]
    if term.endswith("attn_bias"):
        bias = torch.randn(1, workload.heads, *square, device=device, dtype=batch.q.dtype)
        return {"attn_bias": bias}, [bias.requires_grad_()] if term == "attn_bias" else []
    if term == "attn_mask":
        return {"attn_mask": torch.rand(1, 1, *square, device=device) < 0.8}, []
    return {"dropout_pr": 0.1 if term == "dropout" else 0.0}, []


def check_term(term: str, batch: Batch, kernels: list[str]) -> None:
    keywords, learned = draw_term(term, batch)

    def results(kernel: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        given = batch.arguments() | keywords
        given |= {name: given[name].to(dtype) for name in ("q", "k", "v", "attn_bias") if name in given}
        torch.manual_seed(0)  # for dropout
        out = hstu_mha(**given, kernel=kernel)
        return out.detach(), *torch.autograd.grad(out, [batch.q, batch.k, batch.v, *learned], batch.dout.to(dtype))

    exact = results("pytorch", torch.float64)
    for kernel in kernels:
        check(f"{term}, {kernel}", results(kernel, batch.q.dtype), exact)


def measure(workload: Workload, terms: list[str], kernels: list[str], repeats: int, device: str) -> list[str]:
    """One line of a Markdown table for each term."""
    batch, few = make_batch(workload, device), make_batch(replace(workload, batch=_CHECKED_SEQUENCES), device)
    calls: dict[tuple[str, str, str], Callable[[], object]] = {}
    for term in terms:
        check_term(term, few, kernels)
        keywords, learned = draw_term(term, batch)
        leaves = [batch.q, batch.k, batch.v, *learned]
        for kernel in kernels:
            forward = calls[term, "forward", kernel] = partial(hstu_mha, **batch.arguments(), **keywords, kernel=kernel)
            calls[term, "backward", kernel] = partial(torch.autograd.grad, forward(), leaves, batch.dout, True)
    ms = time_calls(calls, device, repeats=repeats, lead_ms=LEAD_MS)
    cells = {term: [f"{ms[term, each, kernel]:.2f}" for each in PASSES for kernel in kernels] for term in terms}
    return [f"| {workload.dim} | {term} | {' | '.join(cells[term])} |" for term in terms]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.terms", description=__doc__)
    parser.add_argument("--workload", default="jagged-2k", choices=list(load_workloads()))
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128, 256], help="heads times dim stays the same")
    parser.add_argument("--terms", nargs="+", choices=TERMS, default=list(TERMS))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    if min(options.repeats, *options.dims) < 1:
        parser.error("--repeats and --dims must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    workload = load_workloads()[options.workload]
    columns = [f"{each} ms, {kernel}" for each in PASSES for kernel in options.kernels]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| Dim | Term | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for dim in options.dims:
        shaped = replace(workload, dim=dim, heads=max(workload.heads * workload.dim // dim, 1))
        print(*measure(shaped, options.terms, options.kernels, options.repeats, "cuda"), sep="\n", flush=True)


if __name__ == "__main__":
    main()
