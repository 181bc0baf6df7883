"""Draw results as bars: a row of panels for each metric, and a column for each pass."""

import math
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from bench.results import METRICS, Results

_SHADES = {"ours": "Blues", "peer": "Oranges", "yardstick": "Greys"}


def plot(results: Results, path: Path) -> None:
    """Write a PNG of the results, which must hold a time."""
    colours: dict[str, object] = {}
    for role, shades in _SHADES.items():
        families = results.families(role)
        colours |= {name: colormaps[shades](0.85 - 0.6 * i / len(families)) for i, name in enumerate(families)}
    passes, names = results.passes(), list(results.workloads)
    cases = [(name, pass_name, family) for name in names for pass_name in passes for family in colours]
    metrics = [metric for metric in METRICS if any(results.metric(metric, *case) for case in cases)]

    figure = Figure(figsize=(7.5 * len(passes), 1 + 2.6 * len(metrics)), layout="constrained")
    panels = figure.subplots(len(metrics), len(passes), squeeze=False)
    width = 0.84 / len(colours)
    for metric, row in zip(metrics, panels, strict=True):
        for pass_name, panel in zip(passes, row, strict=True):
            for place, (family, colour) in enumerate(colours.items()):
                heights = [results.metric(metric, name, pass_name, family) or math.nan for name in names]
                centres = [group + (place + 0.5) * width - 0.42 for group in range(len(names))]
                panel.bar(centres, heights, width, color=colour, label=family)
            panel.set_title(f"{pass_name.capitalize()}, {METRICS[metric]}", loc="left", fontsize=11)
            panel.set_xticks(range(len(names)), names, fontsize=8)
            panel.set_axisbelow(True)
            panel.grid(axis="y", alpha=0.3)
            panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results.machine["device"])
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4 * len(passes), frameon=False)
    figure.savefig(path, dpi=110)
