"""Makes an op differentiable, in a fraction of the host time that `torch.library.register_autograd` takes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hstu_ops._private_apis import pytorch as internals

from .schema import Schema, library

# Takes the op's arguments, its results after the first, the first one's gradient, and the names of the arguments that
# need one. Returns at least their gradients.
Differentiate = Callable[[Sequence[Any], Sequence[Tensor], Tensor, Sequence[str]], dict[str, Tensor]]

_AS_IT_IS = contextlib.nullcontext()
_PLAIN = internals.plain_keysets("", "Autograd")


class _NoDoubleBackward(torch.autograd.Function):
    """Ties a gradient to what it was computed from, so that differentiating it is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> None:
        raise RuntimeError("hstu_ops does not support double backward: its gradients cannot be differentiated")


def _refuse_tangents(args: Sequence[Any]) -> None:
    """PyTorch would drop them without a word."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in args if isinstance(x, Tensor)):
        raise NotImplementedError("hstu_ops does not support forward-mode differentiation")


def make_differentiable(
    op: Any, schema: Schema, run: Callable[..., Any], differentiate: Differentiate, node_name: str
) -> Callable[[Any, Sequence[Any]], Any]:
    """`run` is the op's implementation. Only its first result has a gradient.

    Returns the autograd kernel, which takes the dispatch keys, or None for plain tensors, and the arguments.
    """
    tensor_indices = [index for index, field in enumerate(schema.fields) if field.type is Tensor]
    tensors_among = [[index for index in tensor_indices if index < count] for count in range(len(schema.fields) + 1)]

    def below_autograd(keyset: Any, args: Sequence[Any]) -> Any:
        return run(*args) if keyset is None else internals.below_autograd(op, keyset, args)

    def forward(ctx: Any, call: tuple[Any, Sequence[Any], list[int]], *tensors: Tensor) -> Any:
        """Autograd takes time for each argument, so it is handed only the tensors, and `call` says where they go."""
        keyset, args, ctx.indices = call
        results, others = below_autograd(keyset, args), list(args)
        for index in ctx.indices:
            others[index] = None
        ctx.others = others
        if type(results) is tuple:
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)
            tensors += results[1:]
        ctx.save_for_backward(*tensors)
        return results

    def backward(ctx: Any, dout: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        args, tensors, indices = list(ctx.others), ctx.saved_tensors, ctx.indices
        if dout is None:
            return None, *[None] * len(indices)
        for index, tensor in zip(indices, tensors, strict=False):
            args[index] = tensor
        wanted = [
            needed and schema.names[index] for index, needed in zip(indices, ctx.needs_input_grad[1:], strict=True)
        ]
        makes_graph = torch.is_grad_enabled()
        with torch.no_grad() if makes_graph else _AS_IT_IS, internals.without_autocast():
            grads = differentiate(args, tensors[len(indices) :], dout, wanted)
        if makes_graph:
            grads = {name: _NoDoubleBackward.apply(grads[name], dout, *tensors) for name in wanted if name}
        return None, *[grads[name] if name else None for name in wanted]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(node_name, (torch.autograd.Function,), methods)
    apply_plain = internals.apply_without_functorch(function)

    def with_autograd(keyset: Any, args: Sequence[Any]) -> Any:
        if internals.in_forward_mode():
            _refuse_tangents(args)
        if torch.is_grad_enabled() and internals.any_requires_grad(*args):
            indices = [index for index in tensors_among[len(args)] if args[index] is not None]
            apply = apply_plain if keyset is None else function.apply
            return apply((keyset, args, indices), *map(args.__getitem__, indices))
        return below_autograd(keyset, args)

    def kernel(keyset: Any, *args: Any) -> Any:
        return with_autograd(None if keyset.raw_repr() in _PLAIN else keyset, args)

    library.impl(op, kernel, "Autograd", with_keyset=True)
    return with_autograd


def pass_autograd_by(*ops: Any) -> None:
    for op in ops:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
