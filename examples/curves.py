"""Draw a run's loss and metrics by epoch."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot(curves: dict[str, dict[int, float]], baselines: dict[str, float], path: Path) -> None:
    """One panel for each curve, with the most popular items' score as a dashed line where it has one."""
    figure = Figure(figsize=(4 * len(curves), 3.2), layout="constrained")
    for panel, (name, points) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        panel.plot(list(points), list(points.values()), marker=".", markersize=4, label="HSTU")
        if name in baselines:
            panel.axhline(baselines[name], color="grey", linestyle="--", label="most popular")
            panel.legend(frameon=False, loc="center right")
        panel.set_title(name, loc="left")
        panel.set_xlabel("epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
