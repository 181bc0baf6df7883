"""Programs written against commit 1896a77 find every name, parameter, field and op schema where it was."""

import json

import pytest
import torch

from ut.support.paths import FIXTURES
from ut.support.public_api import describe_public_api

RELEASED_API = json.loads((FIXTURES / "1896a77" / "public_api.json").read_text())
RELEASED_SCHEMAS = (FIXTURES / "1896a77" / "schemas.txt").read_text().splitlines()
TODAYS_API = describe_public_api()


@pytest.mark.parametrize("name", RELEASED_API)
def test_a_public_name_only_grows_at_the_end(name):
    old, new = RELEASED_API[name], TODAYS_API[name]
    for ordered in ("positional", "fields"):
        assert _names(new, ordered)[: len(old.get(ordered, []))] == _names(old, ordered)
    for unordered in ("members", "bases"):
        assert [each for each in old.get(unordered, []) if each not in new[unordered]] == []
    old_defaults, new_defaults = _defaults(old), _defaults(new)
    assert old_defaults.keys() <= new_defaults.keys()
    assert [name for name, default in old_defaults.items() if default and new_defaults[name] != default] == []
    assert [name for name, default in new_defaults.items() if not default and name not in old_defaults] == []


def _names(description, kind):
    return [each if kind == "fields" else each[0] for each in description.get(kind, [])]


def _defaults(description):
    return {name: default for kind in ("positional", "keywords") for name, *default in description.get(kind, [])}


@pytest.mark.parametrize("line", RELEASED_SCHEMAS, ids=lambda line: line.partition("(")[0])
def test_a_schema_that_saved_programs_hold_only_grows_at_the_end(line):
    old, (arguments, results) = torch._C.parse_schema(line), line.split(") -> ")
    new = getattr(torch.ops.hstu_ops, old.name.removeprefix("hstu_ops::")).default._schema
    assert str(new).startswith((f"{arguments},", f"{arguments})")) and str(new).endswith(f" -> {results}")
    assert all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])
