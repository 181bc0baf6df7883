"""Turn results into Markdown tables that also read well in a terminal."""

import functools
from collections import defaultdict
from collections.abc import Callable

from bench.results import METRICS, Results

_FORMATS = {"ms": ".3f", "tflops": ".0f", "floor": ".0%", "memory": ".2f"}
_REASON_CHARACTERS = 300  # the results file has the rest


def markdown(results: Results) -> str:
    """Return the whole report. Times and speedups come last, where a terminal leaves them in view."""
    machine = ", ".join(f"{key}: {value}" for key, value in results.machine.items())
    sections = [f"{machine}."]
    for metric in reversed(METRICS):
        for name in results.passes():
            cell = functools.partial(results.metric, metric)
            sections.append(_grid(results, name, METRICS[metric], results.families(), cell, _FORMATS[metric]))
    for name in results.passes():
        title = "time per visible pair, times the baseline's"
        sections.append(_grid(results, name, title, results.families(), results.cost_per_pair, ".2f"))
        cell = functools.partial(results.speedup, rivals=results.families("peer"))
        sections.append(_grid(results, name, "speedup over the best peer", results.families("ours"), cell, ".2f"))
    sections += [_accuracy(results), _speedups(results), _cold(results), _untimed(results)]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(title: str, header: list[str], lines: list[list[str]]) -> str:
    """Lay out the lines that have any figure; without one, there is no table."""
    lines = [line for line in lines if any(line[1:])]
    if not lines:
        return ""
    widths = [max(2, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in [header, rule, *lines])
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _text(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _grid(
    results: Results,
    pass_name: str,
    title: str,
    families: list[str],
    cell: Callable[[str, str, str], float | None],
    spec: str,
) -> str:
    lines = [[who, *(_text(cell(name, pass_name, who), spec) for name in results.workloads)] for who in families]
    return _table(f"{pass_name.capitalize()}, {title}", ["", *results.workloads], lines)


def _accuracy(results: Results) -> str:
    names = ("out", "dq", "dk", "dv")
    lines = []
    for family in results.families():
        cases = ((workload, name) for workload in results.workloads for name in results.passes())
        errors = [row["errors"] for case in cases if (row := results.fastest(*case, family))]
        line = [_text(max((e[name] for e in errors if name in e), default=None), ".2g") for name in names]
        rows = [row for row in results.rows if row["family"] == family and "host_us" in row]
        line += [_text(min((row[key] for row in rows), default=None), ".0f") for key in ("host_us", "host_us_no_grad")]
        lines.append([family, *line])
    title = "Worst relative error against fp64, and host time of a forward call"
    return _table(title, ["", *names, "host us", "host us, no grad"], lines)


def _speedups(results: Results) -> str:
    rivals = {"Meta Triton": ["meta-triton"], "best peer": results.families("peer")}
    columns = [(name, rival) for name in results.passes() for rival in rivals]
    total = sum(workload["suite"] == "core" for workload in results.workloads.values())

    def cell(family: str, pass_name: str, rival: str) -> str:
        if (summary := results.core_speedups(pass_name, family, rivals[rival])) is None:
            return ""
        mean, worst, count = summary
        return f"{mean:.2f}x ({worst:.2f}x)" + (f" on {count} of {total}" if count < total else "")

    lines = [[family, *(cell(family, *column) for column in columns)] for family in results.families("ours")]
    title = f"Speedup on {total} core workloads: geometric mean (worst)"
    return _table(title, ["", *(f"{name}, over {rival}" for name, rival in columns)], lines)


def _cold(results: Results) -> str:
    seconds = {(row["contender"], row["workload"]): row["seconds"] for row in results.rows if "seconds" in row}
    lines = [
        [who, *(_text(seconds.get((who, name)), ".1f") for name in results.workloads)]
        for who in dict.fromkeys(who for who, _ in seconds)
    ]
    return _table("First forward and backward call on an empty cache, seconds", ["", *results.workloads], lines)


def _untimed(results: Results) -> str:
    groups = defaultdict(list)
    for row in results.rows:
        if row["status"] != "ok":
            groups[row["status"], " ".join(row["reason"].split())[:_REASON_CHARACTERS]].append(row)
    lines = []
    for (status, reason), rows in groups.items():
        who, where, when = (", ".join(dict.fromkeys(r[key] for r in rows)) for key in ("contender", "workload", "pass"))
        lines.append(f"- {status}: {who} on {where} ({when}): {reason}")
    return "### Not timed\n\n" + "\n".join(lines) if lines else ""
