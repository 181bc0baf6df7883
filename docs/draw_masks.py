"""Draws docs/masks.png from the reference's mask: `python docs/draw_masks.py`."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hstu_ops._reference import reference_mask

LENGTH = 14
PANELS: dict[str, dict[str, Any]] = {
    "Causal": {},
    "Targets": {"num_targets": 4},
    "Window": {"max_attn_len": 3},
    "Window with full rows": {"max_attn_len": 3, "min_full_attn_seq_len": 3},
    "Context": {"contextual_seq_len": 3, "num_targets": 4},
    "Not causal": {"causal": False, "num_targets": 4},
    "Global prefix": {"max_attn_len": 3, "global_prefix_len": 2},
    "Target groups": {"num_targets": 6, "target_group_size": 3},
}
COLOURS = {
    "hidden": "#eceff1",
    "a history row sees the key": "#0072b2",
    "a context row sees it": "#009e73",
    "a target sees it": "#e69f00",
}


def draw_panel(axes: Axes, title: str, arguments: dict[str, Any]) -> None:
    row_colour = torch.ones(LENGTH, 1, dtype=torch.long)
    row_colour[: arguments.get("contextual_seq_len", 0)] = 2
    row_colour[LENGTH - arguments.get("num_targets", 0) :] = 3
    cells = reference_mask(LENGTH, **arguments) * row_colour
    edges = torch.arange(LENGTH + 1) - 0.5
    palette = ListedColormap(list(COLOURS.values()))
    axes.pcolormesh(edges, edges, cells, cmap=palette, vmin=-0.5, vmax=3.5, edgecolors="white", linewidth=0.8)

    settings = "\n".join(f"{name}={value}" for name, value in arguments.items()) or "the default"
    axes.set_title(title, fontweight="bold", pad=32)
    axes.text(0.5, 1.075, settings, transform=axes.transAxes, ha="center", va="center", family="monospace", size=9.5)
    axes.set(aspect="equal", ylim=(LENGTH - 0.5, -0.5), xticks=[0, LENGTH - 1], yticks=[0, LENGTH - 1])
    axes.set_xlabel("key j", labelpad=-10)
    axes.set_ylabel("row i", labelpad=-12)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(11.5, 7.4), layout="constrained")
    for axes, (title, arguments) in zip(figure.subplots(2, 4).flat, PANELS.items(), strict=True):
        draw_panel(axes, title, arguments)
    legend = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
    figure.legend(handles=legend[1:] + legend[:1], loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).with_name("masks.png"), dpi=120)


if __name__ == "__main__":
    main()
