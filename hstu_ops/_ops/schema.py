"""An op's arguments, from a table of fields: their schema, and how values by name become its arguments and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._call import FIELDS, MAX_ROWS, REQUIRED, Field
from hstu_ops._kernels.recording.recorder import INLINED
from hstu_ops._private_apis.pytorch import argument_names

from .replay import replaying

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_VARYING = {"rows", "batch", *(field.name for field in FIELDS if field.about.varies)}

library = torch.library.Library("hstu_ops", "DEF")


def define(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], tags: tuple[torch.Tag, ...] = ()
) -> Any:
    """Return the new op. Its fake also serves meta tensors."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.hstu_ops, name).default
    library.impl(name, replaying(implementation, varying_in(op)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"hstu_ops::{name}", fake, lib=library)
    INLINED[op] = implementation
    return op


def varying_in(op: Any) -> frozenset[int]:
    """Where it takes numbers that change from batch to batch."""
    return frozenset(index for index, name in enumerate(argument_names(op)) if name in _VARYING)


def _declare(field: Field) -> str:
    default = f'"{field.default}"' if field.type is str else field.default
    declared = f"{_SCHEMA_TYPES[field.type]}{'?' * field.is_optional} {field.name}"
    return declared if field.default is REQUIRED else f"{declared}={default}"


class Schema:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        self.names = tuple(field.name for field in fields)
        self.text = ", ".join(map(_declare, fields))
        self._defaults = [field.default for field in fields]
        self._slots = {field.name: (index, field.default, field.type) for index, field in enumerate(fields)}

    def encode(self, values: dict[str, Any]) -> Sequence[Any]:
        """The op's arguments. A value of the wrong type is a TypeError that names it."""
        if torch.compiler.is_compiling():
            return [_checks.as_field(field, values.get(field.name, field.default)) for field in self.fields]
        # Only what differs from its default is looked at. The dispatcher fills in trailing defaults faster than it
        # converts arguments.
        args, end, is_plain = list(self._defaults), 0, True
        for name, value in values.items():
            index, default, kind = self._slots[name]
            if value is not default:
                args[index] = value
                if index >= end:
                    end = index + 1
                if type(value) is not kind or (type(value) is int and abs(value) > MAX_ROWS):
                    is_plain = is_plain and kind is Tensor and type(value) is torch.nn.Parameter
        if is_plain:
            return args[:end]
        return [_checks.as_field(field, value) for field, value in zip(self.fields, args[:end], strict=False)]

    def decode(self, args: Sequence[Any]) -> dict[str, Any]:
        """By name. The dispatcher leaves out trailing defaults, and so does this."""
        return dict(zip(self.names, args, strict=False))
