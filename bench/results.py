"""The results file, and the figures that follow from it. Nothing here needs a GPU."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.measure import Row

METRICS = {"ms": "ms", "tflops": "TFLOP/s", "floor": "share of the floor", "memory": "peak memory, times q's bytes"}


@dataclass
class Results:
    """One run. `ceilings` holds the card's "tflops" and "tbps", or nothing where they are unknown."""

    machine: dict[str, str]
    settings: dict[str, Any]
    ceilings: dict[str, float]
    workloads: dict[str, dict[str, Any]]
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            return cls(**json.loads(path.read_text(encoding="utf-8")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a results file: {error}") from None

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1), encoding="utf-8")
        draft.replace(path)

    def families(self, *roles: str) -> list[str]:
        """Return the contender families that ran on anything, of the given roles or of all."""
        ran = (row for row in self.rows if row["status"] != "skipped" and (not roles or row["role"] in roles))
        return list(dict.fromkeys(row["family"] for row in ran))

    def passes(self) -> list[str]:
        """Return the passes that have a time."""
        return [name for name in self.settings["passes"] if any("ms" in r and r["pass"] == name for r in self.rows)]

    def fastest(self, workload: str, pass_name: str, *families: str) -> Row | None:
        """Return the fastest timed row among the families' variants."""
        rows = (row for row in self.rows if (row["workload"], row["pass"]) == (workload, pass_name))
        return min((r for r in rows if r["family"] in families and "ms" in r), key=lambda r: r["ms"], default=None)

    def metric(self, name: str, workload: str, pass_name: str, family: str) -> float | None:
        """Return one of METRICS for a family's fastest variant."""
        row = self.fastest(workload, pass_name, family)
        if row is None:
            return None
        values = {"ms": row["ms"], "tflops": row["flops"] / row["ms"] / 1e9}
        if self.ceilings:
            floor_ms = max(row["flops"] / self.ceilings["tflops"], row["bytes"] / self.ceilings["tbps"]) / 1e9
            values["floor"] = floor_ms / row["ms"]
        if row["peak_bytes"] is not None:
            values["memory"] = row["peak_bytes"] / row["q_bytes"]
        return values.get(name)

    def speedup(self, workload: str, pass_name: str, family: str, rivals: list[str]) -> float | None:
        """Return the time of the fastest rival over the family's."""
        ours, theirs = self.fastest(workload, pass_name, family), self.fastest(workload, pass_name, *rivals)
        return theirs["ms"] / ours["ms"] if ours and theirs else None

    def core_speedups(self, pass_name: str, family: str, rivals: list[str]) -> tuple[float, float, int] | None:
        """Return the geometric mean and the worst of the speedups on the core suite, and how many there are."""
        core = (name for name, workload in self.workloads.items() if workload["suite"] == "core")
        ratios = [ratio for name in core if (ratio := self.speedup(name, pass_name, family, rivals))]
        return (statistics.geometric_mean(ratios), min(ratios), len(ratios)) if ratios else None

    def cost_per_pair(self, workload: str, pass_name: str, family: str) -> float | None:
        """Return the time per visible pair, over that of the workload's baseline."""
        rate = self.metric("tflops", workload, pass_name, family)
        baseline = self.metric("tflops", self.workloads[workload]["baseline"], pass_name, family)
        return baseline / rate if rate and baseline else None
