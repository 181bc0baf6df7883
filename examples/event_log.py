"""Read a table of who met which item when. pandas splits it; this finds the three columns and checks their values."""

import csv
import fileinput
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

_CHUNK_ROWS = 200_000  # as text, a whole data set would take many times its file's size
_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
# Header names, in lower case and without punctuation or RecBole's ":type". The first group that matches counts.
_NAMES = {
    "user": ({"user", "userid"}, {"reviewerid"}),
    "item": ({"item", "itemid", "movie", "movieid"}, {"videoid", "asin", "parentasin", "sequenceitemids"}),
    "time": ({"timestamp", "time"}, {"unixtimestamp", "timems", "unixreviewtime", "sequencetimestamps"}),
}
_NAME_THE_COLUMNS = "give --user-column, --item-column and --time-column"

_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(?:\.0{1,2})?")  # not 1.000, which is a thousand in some countries
# 8.81E+08 is no id and no time: the spreadsheet that wrote it has dropped digits.
_NO_ID = re.compile(
    r"|nan|null|none|na|n/a|-?inf(inity)?|#(n/a|\w+[!?]|div/0!)|\\n|-?\d+[.,]\d+(e[+-]?\d+)?|\de[+-]\d+", re.IGNORECASE
)
_NUMERIC_TIME = r"-?[0-9]{1,18}(?:\.0{1,2})?|[0-9]{9,18}\.[0-9]+|[12][0-9]{18}"  # the last, nanoseconds
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"
_TIME_ZONE = r"\d:\d\d.*(?:Z|[+-]\d\d:?\d*)$"
_TOP_RATING = 10


class Layout(NamedTuple):
    """What a file's first line does not say. A column is a name in the header, or a number from 1."""

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    separator: str | None = None
    time_format: str | None = None


def read_events(path: Path, layout: Layout) -> pd.DataFrame:
    """Columns user, item, time and its fraction, in the file's order. Ids count from 0 as they first appear."""
    users: dict[int | str, int] = {}
    items: dict[int | str, int] = {}
    parts, first_time = [], ""
    with fileinput.hook_compressed(path, "r", encoding="utf-8-sig") as file:
        for cells in _event_cells(_tables(file, layout.separator), layout):
            first_time = first_time or cells["time"].iloc[0]
            ids = {"user": _number_ids(cells["user"], users), "item": _number_ids(cells["item"], items)}
            parts.append(pd.DataFrame(ids | _parse_times(cells["time"], first_time, layout.time_format)))
    if not parts:
        raise ValueError("there are no ratings")
    return pd.concat(parts)


def _tables(file: IO[str], separator: str | None) -> Iterator[pd.DataFrame]:
    """Runs of rows as text, indexed by line. Past the end of a line, cells are missing and not empty."""
    file = file if file.seekable() else io.StringIO(file.read())
    start, first = next(((n, line) for n, line in enumerate(file) if line.strip(' \t\n;,|"')), (0, ""))
    if not first:
        return
    file.seek(0)
    separator = separator or next((mark for mark in _SEPARATORS if mark in first.strip()), ",")
    csv.field_size_limit(2**31 - 1)  # one cell may list a user's whole history
    chunks = pd.read_csv(
        file,
        sep=separator if len(separator) == 1 else re.escape(separator),
        engine="python",  # the C engine pads a short line, whose values may then be in the wrong columns
        names=range(first.count(separator) + 2),
        skiprows=start,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        chunksize=_CHUNK_ROWS,
    )
    try:
        for table in chunks:
            yield table.set_axis(table.index + start + 1)
    except pd.errors.ParserError as error:
        # The count that pandas expects includes our spare columns.
        cause = re.sub(r"Expected \d+ fields in (line \d+), saw (\d+).*", r"\1 has \2 fields", str(error))
        raise ValueError(f"{cause}; it must be a table like line {start + 1}, {first[:200]!r}, quoted as CSV") from None


def _event_cells(tables: Iterator[pd.DataFrame], layout: Layout) -> Iterator[pd.DataFrame]:
    """The user, item and time of each event, as text."""
    top = next(tables, None)
    if top is None:
        return
    first = [cell.strip().strip('"') for cell in top.iloc[0].dropna()]
    width = max((place + 1 for place, cell in enumerate(first) if cell), default=0)
    columns, has_header = _find_columns(first[:width], top, layout)
    header = [first[place] for place in columns]
    for table in itertools.chain([top], tables):
        cells = pd.DataFrame({role: _stripped(table[place]) for role, place in zip(_NAMES, columns, strict=True)})
        is_filled = cells.ne("").any(axis=1)
        is_filled[~is_filled] = table[~is_filled].apply(_stripped).ne("").any(axis=1).to_numpy(bool)
        _check_widths(table[is_filled], width)
        # Logs that were joined end to end repeat their header.
        cells = cells[is_filled & ~(cells.eq(header).all(axis=1) & has_header)]
        if len(cells):
            is_listed = header[2].startswith("sequence_") or cells["time"].iloc[0].startswith("[")
            yield _unlist(cells) if is_listed else cells


def _stripped(cells: pd.Series) -> pd.Series:
    texts = [cell.strip().strip('"') if isinstance(cell, str) else "" for cell in cells.tolist()]
    return pd.Series(texts, cells.index, object)


def _check_widths(table: pd.DataFrame, width: int) -> None:
    is_bad = table[width - 1].isna()
    for place in table.columns[width:]:
        is_bad |= _stripped(table[place]).ne("")
    if is_bad.any():
        fields = table.loc[line := is_bad.idxmax()].dropna().tolist()
        raise ValueError(f"line {line} has {len(fields)} fields where {width} are expected: {fields}")


def _unlist(cells: pd.DataFrame) -> pd.DataFrame:
    """The peers' preprocessors write one line for each user, with lists of items and of times."""
    lists = {role: cells[role].str.strip("[]").str.split(r"\s*,\s*", regex=True) for role in ("item", "time")}
    _refuse(cells["user"], lists["item"].map(len) != lists["time"].map(len), "must have as many items as times")
    return cells.assign(**lists).explode(["item", "time"])


def _find_columns(first: list[str], top: pd.DataFrame, layout: Layout) -> tuple[list[int], bool]:
    """The places of the user, the item and the time, and whether the first line is a header."""
    given = {role: getattr(layout, f"{role}_column") for role in _NAMES}
    matches = {role: _matching_columns(role, given[role], first) for role in _NAMES}
    has_rating = len(first) == 4 and re.search(r"\d", "".join(first[2:]))
    if has_rating and not any(given.values()) and not all(matches.values()):
        return _unnamed_columns(top.iloc[:, :4].apply(_stripped)), False
    for role, places in matches.items():
        if len(places) != 1:
            wanted = f"one column {given[role]!r}" if given[role] else f"one {role} column"
            raise ValueError(
                f"line {top.index[0]} must be a rating (user, item, rating, time) or a header with {wanted}, got "
                f"{str(first)[:300]}; {_NAME_THE_COLUMNS}, each a name or a number from 1, and if need be --separator"
            )
    columns = [places[0] for places in matches.values()]
    if len(set(columns)) < len(columns):
        raise ValueError(f"the user, item and time must be three columns, got {[place + 1 for place in columns]}")
    is_numbered = (layout.time_column or "").isdecimal()
    return columns, not (is_numbered and any(re.search(r"\d", first[place]) for place in columns))


def _matching_columns(role: str, given: str | None, header: list[str]) -> list[int]:
    if given:
        return [place for place, name in enumerate(header) if given == (str(place + 1) if given.isdecimal() else name)]
    names = [re.sub(r":.*|[^a-z]", "", name.lower()) for name in header]
    groups = ([place for place, name in enumerate(names) if name in group] for group in _NAMES[role])
    return next(filter(None, groups), [])


def _unnamed_columns(table: pd.DataFrame) -> list[int]:
    """User, item, rating and time, unless the values say otherwise."""
    table = table[table.ne("").all(axis=1)]
    numbers = table.apply(pd.to_numeric, errors="coerce")
    clocks = [place for place in table if len(table) and _looks_like_times(table[place], numbers[place])]
    if numbers[3].max() <= _TOP_RATING < numbers[2].max():
        clocks.append(2)
    if clocks and 3 not in clocks:
        raise ValueError(
            f"without a header the columns are user, item, rating and time, but column {clocks[-1] + 1} looks like the "
            f"time and column 4 does not: {table.iloc[0].tolist()}; {_NAME_THE_COLUMNS}, as numbers from 1"
        )
    # Amazon Reviews 2018 has the item first. A reviewer's id begins with A, and a product's never does.
    is_amazon_2018 = table[0].str.fullmatch(r"[\dB][\dA-Z]{9}") & table[1].str.fullmatch(r"A[\dA-Z]{8,}")
    return [1, 0, 3] if is_amazon_2018.mean() > 0.5 else [0, 1, 3]


def _looks_like_times(cells: pd.Series, numbers: pd.Series) -> bool:
    """Dates, or Unix times from 1989 to 2039 in any of the usual units."""
    unix_times = (numbers.between(6e8 * unit, 2.2e9 * unit).mean() > 0.9 for unit in (1, 1e3, 1e6, 1e9))
    return bool(re.match(r"\d+[-/.]\d+[-/.]\d+", cells.iloc[0])) or any(unix_times)


def _number_ids(cells: pd.Series, numbers: dict[int | str, int]) -> np.ndarray:
    """Extends `numbers`. 27, 027 and 27.0 are one id."""
    codes, texts = pd.factorize(cells.to_numpy())
    ids = [int(whole[1]) if (whole := _WHOLE_NUMBER.fullmatch(text)) else text for text in texts]
    is_name = np.array([isinstance(each, str) for each in ids])
    is_bad = is_name & [bool(_NO_ID.fullmatch(text)) for text in texts]
    if is_name[codes].mean() < 0.1:  # among numbers, an ISBN may end in X, but "about 27" is a damaged cell
        is_bad |= is_name & [not re.fullmatch(r"[\w-]+", text, re.ASCII) for text in texts]
    _refuse(cells, is_bad[codes], "must be a name, or a whole number in plain digits")
    return np.array([numbers.setdefault(each, len(numbers)) for each in ids])[codes]


def _parse_times(cells: pd.Series, first: str, time_format: str | None) -> dict[str, np.ndarray]:
    """Numbers keep their unit, and dates become Unix seconds. All must be of the kind of the file's first."""
    advice = "for other dates give --time-format, such as '%d/%m/%Y %H:%M'"
    if not time_format and not re.match(_ISO_DATE, first):
        rule = f"must be a whole number in plain digits, or on every line a date such as 2000-12-31 22:01:40 ({advice})"
        _refuse(cells, ~cells.str.fullmatch(_NUMERIC_TIME), rule)
        parts = [cell.partition(".") for cell in cells.tolist()]
        return {
            "time": np.array([int(whole) for whole, _, _ in parts]),
            "fraction": np.array([float("0." + digits) for _, _, digits in parts], np.float32),
        }
    dates = pd.to_datetime(cells, format=time_format or "ISO8601", utc=True, errors="coerce")
    if time_format:
        _refuse(cells, dates.isna(), f"must fit --time-format {time_format!r}")
    else:
        _refuse(
            cells, dates.isna() | ~cells.str.match(_ISO_DATE), f"must be an ISO 8601 date like the first ({advice})"
        )
        has_other_zone = cells.str.contains(_TIME_ZONE) != bool(re.search(_TIME_ZONE, first))
        _refuse(cells, has_other_zone, f"must have a time zone if, and only if, the first has one ({first!r})")
    seconds, microseconds = np.divmod(dates.dt.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64), 10**6)
    return {"time": seconds, "fraction": (microseconds / 1e6).astype(np.float32)}


def _refuse(cells: pd.Series, is_bad: pd.Series | np.ndarray, rule: str) -> None:
    if is_bad.any():
        row = np.argmax(is_bad)
        raise ValueError(f"line {cells.index[row]}: the {cells.name} {rule}, got {cells.iloc[row]!r}")
