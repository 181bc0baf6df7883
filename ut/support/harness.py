"""Runs attention forward and backward on the inputs that `make_inputs` describes."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch._dynamo  # custom ops import it on their first call, when it would take note of the patched allocators

import hstu_ops

DIFFERENTIABLE = ("q", "k", "v", "attn_scale", "position", "time", "attn_bias")
RELATIVE_BIAS_FIELDS = ("position", "time", "key_times", "query_times")


@contextmanager
def poisoned_allocations(fill=torch.nan):
    """Fills uninitialised tensors with NaN or junk, so that a row that nobody writes cannot pass by luck."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            junk = fill if tensor.is_floating_point() else 0x5A5A5A5A if tensor.itemsize >= 4 else 0x5A
            tensor.detach().fill_(junk)
            return tensor

        return allocate_poisoned

    with ExitStack() as patches:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            patches.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


def as_keywords(inputs):
    """The keyword arguments of `hstu_mha`."""
    keywords = {name: value for name, value in inputs.items() if name not in ("dout", *RELATIVE_BIAS_FIELDS)}
    fields = {name: inputs[name] for name in RELATIVE_BIAS_FIELDS if name in inputs}
    return keywords | ({"relative_bias": hstu_ops.RelativeBias(**fields)} if fields else {})


def differentiate(attention, inputs):
    """`out` and every gradient: `dq`, `dk`, `dv`, `dattn_scale` and so on."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in DIFFERENTIABLE if name in inputs}
    out = attention(**as_keywords(inputs | leaves))
    gradients = torch.autograd.grad(out, list(leaves.values()), inputs["dout"])
    return {"out": out.detach()} | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run(backend, inputs, **keywords):
    with poisoned_allocations():
        return differentiate(hstu_ops.hstu_mha, inputs | backend.keywords | keywords)


def run_forward(backend, inputs, **keywords):
    with poisoned_allocations():
        return hstu_ops.hstu_mha(**as_keywords(inputs | backend.keywords | keywords))


def capture(function):
    """A CUDA graph of `function()`, and what it returned, which each replay overwrites."""
    warm_up_stream = torch.cuda.Stream()
    warm_up_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up_stream):
        function()
    torch.cuda.current_stream().wait_stream(warm_up_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results
