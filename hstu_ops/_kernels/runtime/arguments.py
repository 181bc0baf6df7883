"""What a plan binds in place of an argument that each call supplies, by name, in a dict called `given`."""

from dataclasses import dataclass
from typing import Any

import torch

from hstu_ops._private_apis.triton import unchecked_descriptor

_REGION_ALIGNMENT = 128


@dataclass(frozen=True)
class Given:
    """`given[name]`: a number, None, or a tensor of the same dtype in every call.

    Inside a tuple, Triton compiles for whether an integer is 1 or a multiple of 16, so there it should never be either:
    a kernel compiled for such a value cannot be launched directly.
    """

    name: str

    def value(self, given: dict[str, Any]) -> Any:
        return given[self.name]


@dataclass(frozen=True)
class Region(Given):
    """A part of the bytes `given[buffer]`, aligned to 16. `given[name]` is its address."""

    dtype: torch.dtype
    buffer: str = "scratch"

    def value(self, given: dict[str, Any]) -> Any:
        buffer = given[self.buffer]
        return buffer[given[self.name] - buffer.data_ptr() :].view(self.dtype)


@dataclass(frozen=True)
class Described(Given):
    """A TMA descriptor at the address of the tensor `given[name]`."""

    kind: type  # Triton's or Gluon's `TensorDescriptor`
    fields: dict[str, Any]  # all of its own but `base`

    def value(self, given: dict[str, Any]) -> Any:
        return unchecked_descriptor(self.kind, base=given[self.name], **self.fields)


def allocate_regions(given: dict[str, Any], like: torch.Tensor, first: dict[str, int], *more: dict[str, int]) -> int:
    """Make one buffer for regions of these sizes in bytes, since an allocation takes as long as a launch.

    Returns the bytes that those of `first` span.
    """
    total, starts, span = 0, {}, None
    for sizes in first, *more:
        for name, size in sizes.items():
            starts[name] = total
            total += size + -size % _REGION_ALIGNMENT
        span = total if span is None else span
    scratch = given["scratch"] = like.new_empty(total, dtype=torch.uint8)
    address = scratch.data_ptr()
    for name, start in starts.items():
        given[name] = address + start
    return span or 0


def place_regions(given: dict[str, Any], name: str, buffer: torch.Tensor, sizes: dict[str, int]) -> None:
    """Find regions that lie end to end in a buffer made earlier."""
    given[name], address = buffer, buffer.data_ptr()
    for region, size in sizes.items():
        given[region] = address
        address += size


def with_values(argument: Any, given: dict[str, Any]) -> Any:
    """The argument as Triton takes it."""
    if isinstance(argument, Given):
        return argument.value(given)
    if isinstance(argument, tuple):
        members = [with_values(member, given) for member in argument]
        return type(argument)(*members) if hasattr(argument, "_fields") else tuple(members)
    return argument
