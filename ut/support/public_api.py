"""Describes the public names as plain data, so that two releases can be compared."""

import dataclasses
import enum
import inspect
from importlib import import_module

PUBLIC_MODULES = ("hstu_ops", "hstu_ops.modules", "hstu_ops.compat")
_SPECIAL_METHODS = ("__init__", "__contains__")


def describe_public_api():
    """For each dotted name, any of `positional`, `keywords`, `fields`, `members` and `bases`."""
    api = {}
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if path == f"hstu_ops.modules.{name}" and value is getattr(import_module("hstu_ops"), name, None):
                api[path] = {"bases": [f"hstu_ops.{name}"]}
            elif inspect.isclass(value):
                api[path] = _describe_class(value)
                api |= {f"{path}.{member}": description for member, description in _own_members(value)}
            else:
                api[path] = _describe_function(value)
    return api


def _describe_function(function):
    """Each parameter is its name, then the `repr` of its default if it has one."""
    description = {"positional": [], "keywords": []}
    for parameter in inspect.signature(function).parameters.values():
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        kind = "keywords" if parameter.kind is parameter.KEYWORD_ONLY else "positional"
        description[kind].append([parameter.name, *default])
    return description


def _describe_class(cls):
    description = {"bases": [base.__name__ for base in cls.__mro__ if not _is_ours(base)]}
    if issubclass(cls, enum.Enum):
        return description | {"members": [[member.name, member.value] for member in cls]}
    if dataclasses.is_dataclass(cls):
        return description | _describe_function(cls) | {"fields": [field.name for field in dataclasses.fields(cls)]}
    if issubclass(cls, tuple):
        return description | _describe_function(cls) | {"fields": list(cls._fields)}
    return description


def _own_members(cls):
    for name in dir(cls):
        if name in _SPECIAL_METHODS or not name.startswith("_"):
            member = getattr(cls, name)
            if isinstance(member, property) and _is_ours(member.fget):
                yield name, {}
            elif (
                inspect.isroutine(member)
                and _is_ours(member)
                and not (name == "__init__" and dataclasses.is_dataclass(cls))
            ):
                yield name, _describe_function(member)


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "hstu_ops"
