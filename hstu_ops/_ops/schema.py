"""An op's arguments, from a table of fields: their schema, and how values by name become its arguments and back."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._call import MAX_ROWS, REQUIRED, Field

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}

library = torch.library.Library("hstu_ops", "DEF")


def define(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], tags: tuple[torch.Tag, ...] = ()
) -> Any:
    """Return the new op. Its fake also serves meta tensors."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hstu_ops::{name}", fake, lib=library)
    return getattr(torch.ops.hstu_ops, name).default


def _declare(field: Field) -> str:
    default = f'"{field.default}"' if field.type is str else field.default
    declared = f"{_SCHEMA_TYPES[field.type]}{'?' * field.is_optional} {field.name}"
    return declared if field.default is REQUIRED else f"{declared}={default}"


class Schema:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        self.names = tuple(field.name for field in fields)
        self.text = ", ".join(map(_declare, fields))
        self._defaults = {field.name: field.default for field in fields}
        self._default_values = tuple(self._defaults.values())
        self._in_order = operator.itemgetter(*self.names)
        self._integers = operator.itemgetter(*(field.name for field in fields if field.type is int))
        self._are_plain = functools.lru_cache(256)(self._are_plain_types)

    def encode(self, values: dict[str, Any]) -> Sequence[Any]:
        """The op's arguments. A value of the wrong type is a TypeError that names it."""
        if torch.compiler.is_compiling():
            return [_checks.as_field(field, values.get(field.name, field.default)) for field in self.fields]
        values = self._defaults | values
        assert len(values) == len(self.names), f"unknown fields: {values.keys() - self.names}"
        args = self._in_order(values)
        # The dispatcher fills in defaults faster than it converts arguments.
        args = args[: bytes(map(operator.is_not, args, self._default_values)).rfind(1) + 1]
        if self._are_plain(*map(type, args)) and max(self._integers(values)) <= MAX_ROWS:
            return args
        return [_checks.as_field(field, value) for field, value in zip(self.fields, args, strict=False)]

    def decode(self, args: Sequence[Any]) -> dict[str, Any]:
        """By name. The dispatcher leaves out trailing defaults, and so does this."""
        return dict(zip(self.names, args, strict=False))

    def _are_plain_types(self, *types: type) -> bool:
        return all(
            kind is field.type
            or (kind is type(None) and field.is_optional)
            or (kind is torch.nn.Parameter and field.type is Tensor)
            for field, kind in zip(self.fields, types, strict=False)
        )
