"""What a run found, and how it is printed."""

from collections import Counter
from dataclasses import dataclass, field
from textwrap import indent
from typing import NamedTuple


class Example(NamedTuple):
    property: str
    backend: str
    call: str  # Python, with the names of ut.fuzz.replay


class Failure(NamedTuple):
    example: Example
    message: str
    is_shrunk: bool = False


@dataclass
class Findings:
    passed: Counter = field(default_factory=Counter)  # by property and backend
    failures: list[Failure] = field(default_factory=list)
    cut_off: list[tuple[Example, float]] = field(default_factory=list)  # with the seconds that each had run
    errors: list[str] = field(default_factory=list)  # of the fuzzer itself, outside any example


def exit_status(findings):
    return 1 if findings.failures else 2 if findings.errors or not findings.passed else 0


def describe(findings):
    parts = [
        f"CUT OFF after {seconds:.1f} s by the end of the budget; run it to rule out a hang:\n\n{_pasteable(example)}"
        for example, seconds in findings.cut_off
    ]
    parts += [
        f"FAILED {example.property} on {example.backend} ({'shrunk' if is_shrunk else 'not fully shrunk'}):\n"
        f"{indent(message.strip(), '  ')}\n\n{_pasteable(example)}"
        for example, message, is_shrunk in _one_of_each_kind(findings.failures)
    ]
    parts += [f"ERROR: {error}" for error in dict.fromkeys(findings.errors)]
    parts.append(_table(findings.passed) if findings.passed else "No example passed.")
    parts.append(f"{findings.passed.total()} passed, {len(findings.failures)} failed, {len(findings.cut_off)} cut off")
    return "\n" + "\n\n".join(parts)


def _pasteable(example):
    return f"from ut.fuzz.replay import *\n{example.call}"


def _one_of_each_kind(failures):
    """Workers tend to find the same fault. A crash or a hang is another kind than a wrong result."""
    best_last = sorted(failures, key=lambda failure: (failure.is_shrunk, -len(failure.example.call)))
    return {(*failure.example[:2], failure.message.partition(":")[0]): failure for failure in best_last}.values()


def _table(passed):
    properties, backends = (sorted(set(names)) for names in zip(*passed, strict=True))
    rows = [["examples passed", *backends]]
    rows += [[name, *(str(passed[name, backend] or "-") for backend in backends)] for name in properties]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
