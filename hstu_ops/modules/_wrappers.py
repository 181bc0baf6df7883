"""What the modules do so that PyTorch's hooks and distributed wrappers reach them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hstu_ops._private_apis.pytorch import constant_for_compiler, has_hooks, inside_compiled


def is_intercepted(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether calling the module does more than `forward`: it has hooks, or is a wrapper, or was given another."""
    return has_hooks(module) or type(module).forward is not forward or "forward" in module.__dict__


def is_fsdp_unit(module: nn.Module) -> bool:
    """Of FSDP2 or FSDP1, known by their attributes, as importing them is slow."""
    return hasattr(module, "unshard") or hasattr(module, "sharding_strategy")


def without_compile(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile(module)`, unless that would skip a hook."""
    return module if has_hooks(module) else inside_compiled(module)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@constant_for_compiler  # which cannot trace a new class
def searchable(jagged_class: type) -> type:
    """The class for a JaggedTensor that takes part in a backward pass.

    FSDP and DDP hang their backward on the tensors that they find in a module's result, and look only into tuples,
    lists, dicts and dataclasses. So in a distributed job it is a subclass that is also a dataclass.
    """
    if not is_distributed() or torch.compiler.is_exporting() or dataclasses.is_dataclass(jagged_class):
        return jagged_class
    return _as_dataclass(jagged_class)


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
