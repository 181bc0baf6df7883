"""How the example trains: its own recipe, and those of the HSTU paper (Zhai et al., 2024)."""

from dataclasses import dataclass, replace
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class Recipe:
    """The fields up to `table_lr` are also options of the command."""

    config: Path = CONFIGS / "ml-1m.toml"
    epochs: int = 30
    negatives: int = 0  # 0 is a softmax over all items
    lr: float = 3e-3
    table_lr: float | None = 0.05  # None is lr
    max_events: int | None = None  # None is the config's max_seq_len
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    is_paper: bool = False  # its initialisation, AdamW on the table, TF32, its order of ties and its ranking


_MOVIELENS = Recipe(
    epochs=101, negatives=128, lr=1e-3, table_lr=None, max_events=200, betas=(0.9, 0.98), weight_decay=0, is_paper=True
)
_BOOKS = replace(_MOVIELENS, epochs=201, negatives=512, max_events=50)

PAPER = {
    name + size: replace(recipe, config=CONFIGS / "paper" / f"{name}{size}.toml")
    for name, recipe in {"ml-1m": _MOVIELENS, "ml-20m": _MOVIELENS, "books": _BOOKS}.items()
    for size in ("", "-large")
}
