"""Draws docs/masks.png and docs/key_ranges.png from the package's own masks: `python docs/draw_masks.py`."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hstu_ops import masks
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
OFFSETS, TARGETS = torch.tensor([0, LENGTH]), torch.tensor([3])
TIMES = torch.tensor([0, 1, 1, 2, 20, 20, 20, 22, 40, 41, 41, 42, 42, 90])
# The ranges, what they are made from, and the attention's own arguments.
RANGED_PANELS: dict[str, tuple[torch.Tensor, str, dict[str, Any]]] = {
    "sessions": (masks.sessions(OFFSETS, torch.tensor([7] * 5 + [2] * 3 + [9] * 6)), "three ids", {"causal": False}),
    "sessions_by_gap": (masks.sessions_by_gap(OFFSETS, TIMES, 10, TARGETS), "max_gap=10", {"num_targets": 3}),
    "earlier_events": (masks.earlier_events(OFFSETS, TIMES, TARGETS), "times with ties", {"num_targets": 3}),
    "semi_local": (masks.semi_local(OFFSETS, LENGTH, 3, 2, TARGETS), "window=3, prefix=2", {"num_targets": 3}),
}
COLOURS = {
    "hidden": "#eceff1",
    "a history row sees the key": "#0072b2",
    "a context row sees it": "#009e73",
    "a target sees it": "#e69f00",
}


def draw_panel(
    axes: Axes, title: str, arguments: dict[str, Any], ranges: torch.Tensor | None = None, source: str = ""
) -> None:
    row_colour = torch.ones(LENGTH, 1, dtype=torch.long)
    row_colour[: arguments.get("contextual_seq_len", 0)] = 2
    row_colour[LENGTH - arguments.get("num_targets", 0) :] = 3
    cells = reference_mask(LENGTH, **arguments) * row_colour
    if ranges is not None:
        keys = torch.arange(LENGTH)
        cells *= ((ranges[..., :1] <= keys) & (keys < ranges[..., 1:])).any(1)
    edges = torch.arange(LENGTH + 1) - 0.5
    palette = ListedColormap(list(COLOURS.values()))
    axes.pcolormesh(edges, edges, cells, cmap=palette, vmin=-0.5, vmax=3.5, edgecolors="white", linewidth=0.8)

    settings = "\n".join(f"{name}={value}" for name, value in arguments.items()) or "the default"
    settings = f"{source}\n{settings}".strip()
    axes.set_title(title, fontweight="bold", pad=32)
    axes.text(0.5, 1.075, settings, transform=axes.transAxes, ha="center", va="center", family="monospace", size=9.5)
    axes.set(aspect="equal", ylim=(LENGTH - 0.5, -0.5), xticks=[0, LENGTH - 1], yticks=[0, LENGTH - 1])
    axes.set_xlabel("key j", labelpad=-10)
    axes.set_ylabel("row i", labelpad=-12)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def save(figure: Figure, name: str, labels: list[str]) -> None:
    legend = [Patch(color=COLOURS[label], label=label) for label in labels]
    figure.legend(handles=legend[1:] + legend[:1], loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).with_name(name), dpi=120)


def main() -> None:
    figure = Figure(figsize=(11.5, 7.4), layout="constrained")
    for axes, (title, arguments) in zip(figure.subplots(2, 4).flat, PANELS.items(), strict=True):
        draw_panel(axes, title, arguments)
    save(figure, "masks.png", list(COLOURS))

    figure = Figure(figsize=(11.5, 4.2), layout="constrained")
    for axes, (title, (ranges, source, arguments)) in zip(figure.subplots(1, 4), RANGED_PANELS.items(), strict=True):
        draw_panel(axes, title, arguments, ranges, source)
    save(figure, "key_ranges.png", [label for label in COLOURS if "context" not in label])


if __name__ == "__main__":
    main()
