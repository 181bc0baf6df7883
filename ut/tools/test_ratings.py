"""The example's reader: each form of one table gives the same histories, and a doubtful file is refused."""

import bz2
import gzip
import os
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from examples.ratings import read_ratings

pytest.importorskip("pandas")

START = 978_300_000
# User 7 rated two films in one second, and user 9 has too few ratings.
RATINGS = [(7, 50, 4, 30), (8, 60, 3, 5), (7, 70, 5, 10), (9, 50, 1, 1), (7, 60, 2, 30), (8, 50, 3, 6), (8, 80, 1, 7)]
HISTORIES = [([2, 0, 1], [10, 30, 30]), ([1, 0, 3], [5, 6, 7])]
HEADER = "userId,movieId,rating,timestamp\n"


def lines(template):
    """Fields 0 to 3 are those of a rating; `unix`, `date` and `local` are its time from START on."""
    text = ""
    for rating in RATINGS:
        date = datetime.fromtimestamp(START + rating[3], UTC)
        local = date.astimezone(timezone(timedelta(hours=rating[2])))
        text += template.format(*rating, unix=START + rating[3], date=date, local=local.isoformat()) + "\n"
    return text


@pytest.fixture
def read(tmp_path):
    def read(content, name="ratings.csv", **layout):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(history.items.tolist(), history.times.tolist()) for history in read_ratings(path, **layout)]

    return read


def histories(start=0, unit=1):
    return [(items, [(start + time) * unit for time in times]) for items, times in HISTORIES]


FORMS = {
    "ml-100k": lines("{}\t{}\t{}\t{}"),
    "ml-1m": lines("{}::{}::{}::{}"),
    "ml-20m": HEADER + lines("{},{},{}.5,{}"),
    "recbole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + lines("{}\t{}\t{}\t{}"),
    "windows": "\ufeff" + (HEADER + lines("{},{},{},{}")).replace("\n", "\r\n"),
    "spreadsheet": "\nUser ID;Movie ID;Rating;Timestamp\n;;;\n" + lines("{};{};{},5;{}") + ";;;\n\n",
    "pandas": ",timestamp,item,title,user\n" + lines('0,{3}.0,{1},"Good, the ""Bad""\nand",{0}'),
    "spaces": lines(" {}  {} {} {} "),
    "bars": lines("{} | {} | {} | {}"),
    "quoted": lines('"{}"::"{}"::"{}"::"{}"'),
    "a separator ends each line": lines("{},{},{},{},"),
    "but not the header": HEADER + lines("{},{},{},{},"),
    "ids as floats": lines("{}.0,{}.0,{}.0,{}.0"),
    "ids spelt two ways": lines("{},{},{},{}").replace("7,60", "07,60.0"),
    "ids that resemble names": lines("user{},item{},{},{}"),
    "names with digits": "user1,item1,rating1,time1\n" + lines("{},{},{},{}"),
    "an empty last column": "user,item,time,note\n" + lines("{0},{1},{3},"),
    "a usual name beside a rarer one": "user,item,asin,time,time_ms\n" + lines("{0},{1},x,{3},0"),
    "joined logs": HEADER + lines("{},{},{},{}").replace("9,", HEADER + "9,"),
    "generative-recommenders": "user_id,movie_id,rating,unix_timestamp\n" + lines("{},{},{},{}"),
}
UNIX_FORMS = {
    "dates": HEADER + lines("{},{},{},{date:%Y-%m-%d %H:%M:%S}"),
    "dates with no header": lines("{}\t{}\t{}\t{date:%Y/%m/%d %H:%M:%S}"),
    "time zones": HEADER + lines("{},{},{},{local}"),
    "fractions of a second": HEADER + lines("{},{},{},{unix}.25"),
    "amazon 2014": lines("AQ00000000{0}F,00000137{1},{2}.0,{unix}"),
    "an isbn that ends in X": lines("{},00000137{},{},{unix}").replace("0000013770", "000001377X"),
    "amazon 2018": lines("B0000137{1},AQ00000000{0}F,{2}.0,{unix}"),
}
MILLISECOND_FORMS = {
    "amazon 2023": "user_id,parent_asin,rating,timestamp\n" + lines("AFKZ{},B0000137{},{}.0,{unix}000"),
    "kuairand": "user_id,video_id,date,hourmin,time_ms,is_click,play_time_ms,duration_ms\n"
    + lines("{},{},20001231,2200,{unix}000,1,{},9"),
}


@pytest.mark.parametrize("form", FORMS | UNIX_FORMS | MILLISECOND_FORMS)
def test_every_form_reads_alike(read, form):
    expected = histories(0 if form in FORMS else START, 1000 if form in MILLISECOND_FORMS else 1)
    assert read((FORMS | UNIX_FORMS | MILLISECOND_FORMS)[form]) == expected


@pytest.mark.parametrize(("name", "compress"), [("ratings.dat.gz", gzip.compress), ("ratings.bz2", bz2.compress)])
def test_a_compressed_file(read, name, compress):
    packed = compress(FORMS["ml-1m"].encode())
    assert read(packed, name) == HISTORIES
    with pytest.raises(ValueError, match=f"{name}: Compressed file ended"):
        read(packed[:-9], name)


def test_a_pipe():
    source, sink = os.pipe()
    with open(source), open(sink, "w") as writer:
        writer.write(FORMS["ml-20m"])
        writer.close()
        assert [(h.items.tolist(), h.times.tolist()) for h in read_ratings(f"/dev/fd/{source}")] == HISTORIES


@pytest.mark.parametrize(
    "text",
    [
        'index,user_id,sequence_item_ids,sequence_ratings,sequence_timestamps\n0,4,"5,6,5","1,1,1","3,1,2"\n1,2,6,1,9\n',
        'user_id,video_id,time_ms\n4,"[5, 6, 5]","[3, 1, 2]"\n2,[6],[9]\n',
    ],
    ids=["generative-recommenders", "recsys-examples"],
)
def test_a_line_may_list_a_whole_history(read, text):
    assert read(text) == [([1, 0, 0], [1, 2, 3])]


@pytest.mark.parametrize("second", ["978300000", "2000-12-31T22:00:00"])
def test_fractions_of_a_second_order_events(read, second):
    assert read(f"1,a,4,{second}.5\n1,b,4,{second}.25\n1,c,4,{second}\n") == [([2, 1, 0], [START] * 3)]


NUMBERED = {"user_column": "1", "item_column": "2", "time_column": "3"}


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (lines("{0}\t{1}\t{unix}\t{2}"), NUMBERED),
        (lines("{0},{1},{unix}"), NUMBERED),
        ("who,what,when\n" + lines("{0},{1},{unix}"), NUMBERED),
        ("who,item,time\n" + lines("{0},{1},{unix}"), {"user_column": "who"}),
        ("user,item,time,timestamp\n" + lines("{0},{1},0,{unix}"), {"time_column": "timestamp"}),
        (lines("{}||{}||{},5||{unix}"), {"separator": "||"}),
        (lines("{};{};{};{date:%d.%m.%Y %H:%M:%S}"), {"time_format": "%d.%m.%Y %H:%M:%S"}),
    ],
)
def test_a_layout_says_what_the_file_does_not(read, text, layout):
    assert read(text, **layout) == histories(START)


def test_chunks_share_their_numbering_and_count_lines(read, monkeypatch):
    monkeypatch.setattr("examples.event_log._CHUNK_ROWS", 16)
    rng = random.Random(0)
    events = [(rng.randrange(9), rng.randrange(30), rng.randrange(20)) for _ in range(100)]
    users, items = (list(dict.fromkeys(event[place] for event in events)) for place in (0, 1))
    by_user = [sorted((e for e in events if e[0] == user), key=lambda e: e[2]) for user in users]
    text = "\n" + HEADER + "".join(f"{user},{item},4,{time}\n" for user, item, time in events) + "\n" * 40
    assert read(text) == [([items.index(e[1]) for e in own], [e[2] for e in own]) for own in by_user]
    with pytest.raises(ValueError, match="line 143: the time must be a whole number"):
        read(text + "1,2,3,2000-12-31\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are no ratings"),
        (HEADER, "there are no ratings"),
        ("1,2,3,4\n", "no user has 3 ratings"),
        ("1,2,3,4\n\n1,2,3\n", "line 3 has 3 fields where 4 are expected"),
        ("user,item,time,rating\n1,978300701,4\n", "line 2 has 3 fields where 4 are expected"),
        (HEADER + "1,2,4,5,978300701\n", "line 2 has 5 fields where 4 are expected"),
        (HEADER + "1,2,3,4\n1,2,3,4,5,6\n", "line 3 has 6 fields; it must be a table like line 1"),
        ("1,2,3\n", "line 1 must be a rating .* --user-column"),
        ("who,what,stars,when\n1,2,3,4\n", "line 1 .* one user column"),
        ("movieId,title,genres\n", "line 1 .* one user column"),
        ("userId,movieId,rating\n1,2,3\n", "line 1 .* one time column"),
        ("user,item,time,timestamp\n1,2,3,4\n", "line 1 .* one time column"),
        (lines("{0}\t{1}\t{unix}\t{2}"), ".* column 3 looks like the time .* --time-column"),
        (lines("{0},{1},{3},{2}.5"), ".* column 3 looks like the time"),
        (lines("{0},{1},{date:%Y-%m-%d},{2}"), ".* column 3 looks like the time"),
        (lines("{unix}000,{0},{1},{1}"), ".* column 1 looks like the time"),
        (lines("{0},{unix},{2},{1}"), ".* column 2 looks like the time"),
        (HEADER + "1,2,3,8.81E+08\n", r"line 2: the time must be a whole number in plain digits.* got '8.81E\+08'"),
        (HEADER + "1,2,3,1.000\n", "line 2: the time must be a whole number"),
        (HEADER + "1,2,3,01/02/2024\n", "line 2: the time .* --time-format"),
        (HEADER + "1,2,3,2024-01-02\n1,2,3,2024\n", "line 3: the time must be an ISO 8601 date"),
        (HEADER + "1,2,3,2024-02-30\n", "line 2: the time must be an ISO 8601 date"),
        (HEADER + "1,2,3,2024-01-02T10:00+02:00\n1,2,3,2024-01-02T10:00\n", "line 3: the time must have a time zone"),
        (HEADER + "1,,3,4\n", "line 2: the item must be a name, or a whole number"),
        (HEADER + ",,3,\n", "line 2: the user must be a name"),
        (HEADER + "NULL,2,3,4\n", "line 2: the user must be a name"),
        (HEADER + "1,#REF!,3,4\n", "line 2: the item must be a name"),
        (HEADER + "1,2,3,4\n" * 10 + "1,about 2,3,4\n", "line 12: the item must be a name"),
        (HEADER + "1,1.23457E+11,3,4\n", "line 2: the item must be a name"),
        ('user,item,time\n1,"[1, 2]",[3]\n', "line 2: the user must have as many items as times"),
        ('user,item,time,title\n1,2,3,"The\n1,2,4,End\n', "unexpected end of data"),
        (HEADER.encode("utf-16"), "it must be UTF-8 text"),
    ],
)
def test_a_bad_file_is_named(read, text, message):
    with pytest.raises(ValueError, match=f"ratings.csv: {message}"):
        read(text)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"user_column": "who"}, "one column 'who'"),
        ({"time_column": "5"}, "one column '5'"),
        ({"item_column": "1"}, r"must be three columns, got \[1, 1, 4\]"),
        ({"time_format": "%d/%m/%Y"}, "line 2: the time must fit --time-format"),
    ],
)
def test_a_layout_that_does_not_fit_is_named(read, layout, message):
    with pytest.raises(ValueError, match=message):
        read(FORMS["ml-20m"], **layout)
