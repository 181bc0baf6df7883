"""What the modules do so that PyTorch's hooks and distributed wrappers reach them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """PyTorch has no public way to ask. Global hooks do not count: profilers set them, and must see the usual path."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_intercepted(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether calling the module does more than `forward`: it has hooks, or is a wrapper, or was given another."""
    return has_hooks(module) or type(module).forward is not forward or "forward" in module.__dict__


def is_fsdp_unit(module: nn.Module) -> bool:
    """Of FSDP2 or FSDP1, known by their attributes, as importing them is slow."""
    return hasattr(module, "unshard") or hasattr(module, "sharding_strategy")


def without_compile(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile(module)`, unless that would skip a hook."""
    return module if has_hooks(module) else getattr(module, "_orig_mod", module)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def searchable(jagged_class: type) -> type:
    """The class for a JaggedTensor that takes part in a backward pass.

    FSDP and DDP hang their backward on the tensors that they find in a module's result, and look only into tuples,
    lists, dicts and dataclasses. So in a distributed job it is a subclass that is also a dataclass.
    """
    if not is_distributed() or torch.compiler.is_exporting() or dataclasses.is_dataclass(jagged_class):
        return jagged_class
    return _as_dataclass(jagged_class)


# What `torch.compiler.assume_constant_result` does, less its import of the compiler, which cannot trace a new class.
searchable._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _as_dataclass(base: Any) -> type:
    @dataclasses.dataclass(init=False, repr=False, eq=False)
    class SearchableJaggedTensor(base):
        # The names without the underscore are those of methods.
        values_: Any
        weights_: Any
        lengths_: Any
        offsets_: Any

        values_, weights_ = property(base.values), property(base.weights_or_none)
        lengths_, offsets_ = property(base.lengths_or_none), property(base.offsets_or_none)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            base.__init__(self, *args, **{name.removesuffix("_"): value for name, value in kwargs.items()})

        def __reduce__(self) -> tuple[Any, ...]:
            return base, (self.values_, self.weights_, self.lengths_, self.offsets_)

    torch.export.register_dataclass(SearchableJaggedTensor)  # a pytree, as its base is
    return SearchableJaggedTensor
