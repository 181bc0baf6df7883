"""The lines of a recording, and the function that they compile to."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Takes a call's numbers and its tensors. Returns None, having done nothing, if they need other steps.
Recording = Callable[[Sequence[Any], Sequence[Any]], Any]

_VARIABLE = re.compile(r"\bv\d+\b")


class Stale(Exception):
    """A step gave something else than when it was recorded. The pass must be run again from its start."""


class _Line(NamedTuple):
    text: str
    is_early: bool  # it depends on the arguments alone, so it goes before any work
    only_for: str = ""  # it is left out unless this variable is used


class Script:
    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._globals: dict[str, Any] = {"Stale": Stale}
        self._constants: dict[int, str] = {}
        self._guards: set[str] = set()
        self._variables = 0

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._globals[name] = value
        return name

    def assign(self, expression: str, is_early: bool) -> str:
        """Name the value of an expression that has no other effect."""
        name = self.variable()
        self._lines.append(_Line(f"{name} = {expression}", is_early, name))
        return name

    def step(self, statement: str, is_early: bool = False) -> None:
        self._lines.append(_Line(statement, is_early))

    def guard(self, failure: str, is_early: bool) -> None:
        if failure not in self._guards:
            self._guards.add(failure)
            self.step(f"if {failure}: {'return None' if is_early else 'raise Stale'}", is_early)

    def release(self, name: str) -> None:
        self._lines.append(_Line(f"del {name}", False))

    def compile(self, results: str) -> Recording:
        lines = sorted(self._lines, key=lambda line: not line.is_early)
        used, unused, kept = set(_VARIABLE.findall(results)), set(), []
        for line in reversed(lines):
            if line.only_for and line.only_for not in used:
                unused.add(f"del {line.only_for}")
                continue
            kept.append(line.text)
            if not line.text.startswith("del "):
                used.update(_VARIABLE.findall(line.text))
        body = [*(text for text in reversed(kept) if text not in unused), f"return {results}"]
        source = "\n    ".join(["def replay(numbers, tensors):", *body])
        exec(compile(source, "<hstu_ops recording>", "exec"), self._globals)
        replay = self._globals.pop("replay")
        replay.__doc__ = source  # for whoever debugs one
        return replay
