"""Each user's events in order of time: from a ratings file, or made up."""

import gzip
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

MIN_EVENTS = 3  # two to learn from and one to hold out


class History(NamedTuple):
    """One user's events, oldest first. Items are numbered from 0."""

    items: Tensor
    times: Tensor


def read_ratings(path: Path, **layout: str | None) -> list[History]:
    """Every rating is one event. The keywords are the fields of `event_log.Layout`."""
    from examples.event_log import Layout, read_events  # synthetic data needs no pandas

    try:
        table = read_events(path, Layout(**layout))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: it must be UTF-8 text, or that in a .gz or .bz2 file") from None
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: {error}") from None
    # On several columns the sort is stable, so events of the same time keep the file's order.
    events = torch.tensor(table.sort_values(["user", "time", "fraction"])[["user", "item", "time"]].to_numpy())
    by_user = events.split(events[:, 0].bincount().tolist())
    histories = [History(rows[:, 1], rows[:, 2]) for rows in by_user if len(rows) >= MIN_EVENTS]
    if not histories:
        raise ValueError(f"{path}: no user has {MIN_EVENTS} ratings")
    return histories


def shuffle_ties(histories: list[History]) -> list[History]:
    """Put events of the same time in a random order, which is the same on every run.

    A file that is sorted by item would otherwise tell a model that the next id is larger.
    """
    generator, shuffled = torch.Generator().manual_seed(0), []
    for items, times in histories:
        order = torch.randperm(len(items), generator=generator)
        shuffled.append(History(items[order[times[order].argsort(stable=True)]], times))
    return shuffled


def synthetic_ratings(users: int = 1000, items: int = 300) -> list[History]:
    """Four times in five, the next item is a fixed successor of the last. Otherwise it is drawn by popularity."""
    generator = torch.Generator().manual_seed(0)
    successors = torch.randperm(items, generator=generator).tolist()
    popularity = 1 / torch.arange(1.0, items + 1)
    histories = []
    for length in torch.randint(5, 40, (users,), generator=generator).tolist():
        events = torch.multinomial(popularity, length, replacement=True, generator=generator).tolist()
        for index, chance in enumerate(torch.rand(length - 1, generator=generator).tolist()):
            if chance < 0.8:
                events[index + 1] = successors[events[index]]
        gaps = torch.randint(60, 86400, (length,), generator=generator)
        histories.append(History(torch.tensor(events), 1_700_000_000 + gaps.cumsum(0)))
    return histories
