"""All that a plan may know of a call.

A planner is handed a `Signature` and never the call, so its plan serves every call that has the same one.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hstu_ops._call import FIELDS, MAX_ROWS, Call, Grads

_Planner = TypeVar("_Planner", bound=Callable[..., Any])

MOST_PLANS = 512  # for each planner; the least recently used goes first
# From this many keys that a row may see, the Hopper forward streams larger blocks.
LONG_REACH = 4096


_planners: list[Any] = []


def planner(function: _Planner) -> _Planner:
    """Keep the plans that a function makes, by its arguments. Threads that race may each make one, and share it."""
    _planners.append(functools.lru_cache(MOST_PLANS)(function))
    return _planners[-1]


def forget_plans() -> None:
    """For tools that change what a planner reads besides its arguments, such as a table of tile sizes."""
    for each in _planners:
        each.cache_clear()


class Spec(NamedTuple):
    """Stands in for a tensor. What changes from call to call is None."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: Any = None
    is_aligned: Any = None  # to 16 bytes

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def packed(self, dtype: torch.dtype | None = None) -> "Spec":
        """That of a new, contiguous tensor of this shape."""
        strides = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return Spec(dtype or self.dtype, self.device, self.shape, strides, True)


class Regime(NamedTuple):
    """What a plan knows of PyTorch's settings, and of the sizes that change from call to call."""

    deterministic: bool = False
    tf32: bool = False
    is_long: bool = False
    key_splits: int = 1  # programs that share a query tile's keys: 1, 2, or 3 for any more
    query_splits: int = 1  # likewise for a key tile's queries
    has_one_sequence: bool = False


class Signature(NamedTuple):
    call: Any  # a `Call` with a `Spec` for each tensor
    regime: Regime
    grads: Any = None  # likewise `Grads`; None for the forward pass


_CONSTANTS = [field for field in FIELDS if field.type is not Tensor and not field.about.varies]
_TENSORS = [(index, field.about.planned_from) for index, field in enumerate(FIELDS) if field.type is Tensor]
_constants_of = operator.attrgetter(*(field.name for field in _CONSTANTS))


def key_of(call: Call) -> tuple[Any, ...]:
    """`specs_of` reads it. It runs on every call, so it makes plain tuples."""
    key: list[Any] = [_constants_of(call), None if call.page_ids is None else (*call.k.shape,)[:1]]
    for index, first in _TENSORS:
        x: Any = call[index]
        if x is None:
            continue
        if first is None:
            key.append((index, x.dtype, x.device, x.ndim))
        else:  # a slice of a torch.Size is slow
            key.append((index, x.dtype, x.device, x.ndim, (*x.shape,)[first:], x.stride(), x.data_ptr() % 16))
    return tuple(key)


def specs_of(key: tuple[Any, ...]) -> Call:
    """The call as a planner sees it. It knows how many pages a paged cache has."""
    constants, pages, *tensors = key
    values: dict[str, Any] = dict.fromkeys(Call._fields)
    for field, value in zip(_CONSTANTS, constants, strict=True):
        values[field.name] = min(value, MAX_ROWS) if field.about.is_length else value
    for index, *description in tensors:
        values[FIELDS[index].name] = _spec(*description)
    if pages is not None:
        values |= {name: values[name]._replace(shape=(*pages, *values[name].shape[1:])) for name in "kv"}
    return Call(**values)


def key_of_grads(grads: Grads) -> tuple[Any, ...]:
    return tuple([x if x is None else (x.dtype, (*x.shape,)[1:], x.stride(), x.data_ptr() % 16) for x in grads])


def specs_of_grads(key: tuple[Any, ...], device: torch.device) -> Grads:
    specs: list[Any] = [x and _spec(x[0], device, len(x[1]) + 1, *x[1:]) for x in key]
    return Grads(*specs)


def _spec(
    dtype: torch.dtype,
    device: torch.device,
    ndim: int,
    sizes: tuple[int, ...] = (),
    strides: tuple[int, ...] | None = None,
    misalignment: int | None = None,
) -> Spec:
    shape = (None,) * (ndim - len(sizes)) + tuple(sizes)
    return Spec(dtype, device, shape, strides, None if misalignment is None else misalignment == 0)
