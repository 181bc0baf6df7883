"""Stands in for a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hstu_ops._private_apis import pytorch as internals

from .number import Number

if TYPE_CHECKING:
    from .recorder import Recorder

# A recording's arguments are checked for these, and they then follow for all that is made from them.
_SETTLED = frozenset(("dtype", "device", "ndim", "is_cpu", "is_cuda", "is_mps"))


def _packed_strides(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def _operator(name: str) -> Any:
    return lambda self, other: self.recorder.call_method(self, name, other)


class StandIn:
    """Runs each operation on the real tensor, and writes it down. It is no `Tensor` to `isinstance`.

    Where `strides` is None, `sizes` are a guess, and reading either leaves a guard.
    """

    __slots__ = "is_argument", "name", "real", "recorder", "sizes", "strides"

    def __init__(
        self, recorder: "Recorder", name: str, real: Tensor, sizes: tuple[Any, ...], strides: Any, is_argument: bool
    ) -> None:
        self.recorder, self.name, self.real, self.is_argument = recorder, name, real, is_argument
        self.sizes, self.strides = sizes, strides

    def __del__(self) -> None:
        """A replay frees each tensor where the pass did: launches take bare addresses, and peak memory stays."""
        if not self.is_argument:
            self.recorder.script.release(self.name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from .recorder import INLINED, active

        if function in INLINED:
            return INLINED[function](*args)
        recorder: Any = active()
        return recorder.call(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.real, name)
        if name in _SETTLED:
            return value
        if callable(value):
            return functools.partial(self.recorder.call_method, self, name)
        return self.recorder.expect(f"{self.name}.{name}", value, self.is_argument)

    __getitem__, __add__, __mul__, __eq__, __ne__ = map(_operator, "__getitem__ __add__ __mul__ __eq__ __ne__".split())
    __iter__ = __bool__ = None  # which Python would otherwise answer unseen

    def _guard_layout(self, attribute: str, expected: tuple[Any, ...]) -> None:
        # PyTorch gives a dimension of size 0 or 1 other strides, so those sizes get recordings of their own.
        for size in self.sizes:
            if type(size) is Number and size <= 1:
                size.pinned()
        self.recorder.script.guard(f"{self.name}.{attribute} != {self.recorder.source(expected)}", False)

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.strides is None:
            self._guard_layout("shape", self.sizes)
        return self.sizes

    def stride(self, dim: int | None = None) -> Any:
        if (strides := self.strides) is None:
            self._guard_layout("stride()", strides := self.real.stride())
        return strides if dim is None else strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def data_ptr(self) -> Any:
        return self.recorder.number(f"{self.name}.data_ptr()", self.real.data_ptr(), self.is_argument)

    def contiguous(self) -> Any:
        if self.strides is not None and self.strides == _packed_strides(self.sizes):
            return self
        return self.recorder.call_method(self, "contiguous")

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None) -> Any:
        recorder, device = self.recorder, self.real.device
        sizes = tuple(sizes[0]) if isinstance(sizes[0], tuple) else sizes
        if self.real.is_cuda and recorder.setting(internals.current_cuda_device) != device.index:
            return recorder.call_method(self, "new_empty", sizes, dtype=dtype)
        allocate, arguments = f"empty_on_{device.type}", (sizes, _packed_strides(sizes), dtype or self.real.dtype)
        real = recorder.run(getattr(internals, allocate), *arguments)
        expression = f"{recorder.script.constant(internals)}.{allocate}{recorder.source(arguments)}"
        new = StandIn(recorder, recorder.script.assign(expression, False), real, sizes, arguments[1], False)
        recorder.assume(f"{new.data_ptr().name} % 16", real.data_ptr() % 16)  # allocators align to more than that
        return new
