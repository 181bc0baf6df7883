"""Makes an op differentiable, and gives eager calls a way to it that takes less time than PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hstu_ops._private_apis import pytorch as internals

from .replay import Kinds, Places, kinds_of, places_of
from .schema import Schema, library, varying_in

# Takes the op's arguments, its results after the first, the first one's gradient, and the names of the arguments that
# need one. Returns at least their gradients.
Differentiate = Callable[[Sequence[Any], Sequence[Tensor], Tensor, Sequence[str]], dict[str, Tensor]]
Arguments = Callable[[Sequence[Any]], Any]  # a function of an op's arguments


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


def _forward(ctx: Any, call: tuple[Any, Kinds, Sequence[Any]], *tensors: Tensor) -> Any:
    """Autograd takes time for each argument, so it is handed only the tensors."""
    run, ctx.gradients, numbers = call
    ctx.numbers = numbers
    results = run(numbers, tensors)
    if type(results) is tuple:
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        tensors += results[1:]
    ctx.save_for_backward(*tensors)
    return results


def _backward(ctx: Any, dout: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if dout is None:
        return (None,) * len(ctx.needs_input_grad)
    tensors = (*ctx.saved_tensors, dout)
    if not (torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or internals.is_watched()):
        if (kind := ctx.gradients.find(tensors)) is not None:
            return kind.run(ctx.numbers, tensors)
    with torch.no_grad(), internals.without_autocast():
        grads = ctx.gradients.function(ctx.numbers, tensors)
    if not torch.is_grad_enabled():
        return grads
    return tuple(grad if grad is None else _NoDoubleBackward.apply(grad, *tensors) for grad in grads)


def make_differentiable(
    op: Any,
    schema: Schema,
    implementation: Callable[..., Any],
    differentiate: Differentiate,
    node_name: str,
    autocast: Arguments = list,
) -> Arguments:
    """Only the op's first result has a gradient. `autocast` gives the arguments as autocast would cast them.

    Returns what to call in place of the op. It leaves the dispatcher out where nothing could tell.
    """
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    function: Any = type(node_name, (torch.autograd.Function,), methods)
    apply_plain, varying = internals.apply_without_functorch(function), varying_in(op)

    def gradients_of(places: Places, args: Sequence[Any]) -> Kinds | None:
        """The backward pass, if there is one. It takes the op's tensors, its saved results, and the gradient."""
        constants = places.constants_of(args)
        wanted = [schema.names[index] if args[index].requires_grad else "" for index in places.tensors]

        def gradients(numbers: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
            arguments = places.join(constants, numbers, tensors[: len(wanted)])
            grads = differentiate(arguments, tensors[len(wanted) : -1], tensors[-1], wanted)
            return None, *[grads[name] if name else None for name in wanted]

        return Kinds(gradients) if any(wanted) else None

    def kernel(keyset: Any, *args: Any) -> Any:
        if internals.in_forward_mode():
            _refuse_tangents(args)
        if not (torch.is_grad_enabled() and internals.any_requires_grad(*args)):
            return internals.below_autograd(op, keyset, args)
        places = places_of(varying, *map(type, args))
        call = (
            lambda *_: internals.below_autograd(op, keyset, args),
            gradients_of(places, args),
            places.numbers_of(args),
        )
        return function.apply(call, *places.tensors_of(args))

    def call(args: Sequence[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() or internals.is_watched():
            return op(*args)
        if not internals.is_any_autocast_enabled():
            return call_without_autocast(args)
        args = autocast(args)
        with internals.without_autocast():
            return call_without_autocast(args)

    def call_without_autocast(args: Sequence[Any]) -> Any:
        places = places_of(varying, *map(type, args))
        tensors = places.tensors_of(args)
        if (
            not places.is_plain
            or (kind := kinds_of(implementation, places, places.constants_of(args)).find(tensors)) is None
        ):
            return op(*args)
        if torch.is_grad_enabled():
            if kind.backward is None:
                kind.backward = not internals.is_below_autograd() and (gradients_of(places, args) or False)
            if kind.backward:
                return apply_plain((kind.run, kind.backward, places.numbers_of(args)), *tensors)
        return kind.run(places.numbers_of(args), tensors)

    library.impl(op, kernel, "Autograd", with_keyset=True)
    return call


def pass_autograd_by(*ops: Any) -> None:
    for op in ops:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
