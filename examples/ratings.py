"""Each user's events in order of time: from a MovieLens ratings file, or made up."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

MIN_EVENTS = 3  # two to learn from and one to hold out

# Header names, in lower case and without punctuation or RecBole's ":type".
_COLUMN_NAMES = {
    "user": ("user", "userid"),
    "item": ("item", "itemid", "movie", "movieid"),
    "timestamp": ("timestamp", "time"),
}
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0{1,2})?")  # not 1.000, which is a thousand in some countries


class History(NamedTuple):
    """One user's events, oldest first. Items are numbered from 0."""

    items: Tensor
    times: Tensor


def read_ratings(path: Path) -> list[History]:
    """Read user, item, rating, timestamp lines, or the columns that a header names. Every rating is one event."""
    users: dict[int, int] = {}
    items: dict[int, int] = {}
    flat = array("q")
    try:
        for user, item, time in _events(path):
            flat.extend((users.setdefault(user, len(users)), items.setdefault(item, len(items)), time))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not flat:
        raise ValueError(f"{path}: there are no ratings")
    events = torch.frombuffer(flat, dtype=torch.int64).view(-1, 3)
    for column in (2, 0):  # stable, so that events of the same second keep the file's order
        events = events[events[:, column].argsort(stable=True)]
    by_user = events.split(events[:, 0].bincount().tolist())
    histories = [History(rows[:, 1], rows[:, 2]) for rows in by_user if len(rows) >= MIN_EVENTS]
    if not histories:
        raise ValueError(f"{path}: no user has {MIN_EVENTS} ratings")
    return histories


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


def _events(path: Path) -> Iterator[list[int]]:
    rows = _rows(path)
    number, first = next(rows, (0, []))
    if not first:
        return
    if len(first) == 4 and first[0].isdigit():
        columns, rows = [0, 1, 3], itertools.chain([(number, first)], rows)
    else:
        columns = _header_columns(number, first)
    for number, fields in rows:
        if len(fields) != len(first):
            raise ValueError(f"line {number} has {len(fields)} fields where {len(first)} are expected: {fields}")
        yield [_whole_number(number, name, fields[index]) for name, index in zip(_COLUMN_NAMES, columns, strict=True)]


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line that is not blank: its number and its fields."""
    with path.open(encoding="utf-8-sig") as file:
        # csv takes only one character as a delimiter.
        lines, ahead = itertools.tee(line.replace("::", "\t").rstrip(" \n") for line in file)
        first = next((line.strip() for line in ahead if line.strip()), "")
        del ahead  # or tee would keep every line for it
        delimiter = next((mark for mark in "\t;,|" if mark in first), " ")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            fields = [field.strip() for field in row]
            if any(fields):
                yield reader.line_num, fields


def _header_columns(number: int, header: list[str]) -> list[int]:
    names = [re.sub(r":.*|[^a-z]", "", name.lower()) for name in header]
    columns = []
    for column, aliases in _COLUMN_NAMES.items():
        matches = [index for index, name in enumerate(names) if name in aliases]
        if len(matches) != 1:
            raise ValueError(
                f"line {number} must be a rating (user, item, rating, timestamp) or a header with one {column} "
                f"column, got {header}"
            )
        columns += matches
    return columns


def _whole_number(line: int, column: str, text: str) -> int:
    # 8.81E+08 is refused: the spreadsheet that wrote it has dropped digits.
    if not (match := _WHOLE_NUMBER.fullmatch(text)):
        raise ValueError(f"line {line}: the {column} must be a whole number in plain digits, got {text!r}")
    return int(match[1])
