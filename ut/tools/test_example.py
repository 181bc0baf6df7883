"""The example: its ratings reader, its metrics, and that it learns."""

import math
import os
import re
import subprocess
import sys

import pytest
import torch

from examples.ratings import History, read_ratings
from ut.support.needs_torchrec import require_torchrec
from ut.support.paths import ROOT

# User 7 rated two films in one second, and user 9 has too few ratings.
RATINGS = [(7, 50, 4, 30), (8, 60, 3, 5), (7, 70, 5, 10), (9, 50, 1, 1), (7, 60, 2, 30), (8, 50, 3, 6), (8, 80, 1, 7)]
HEADER = "userId,movieId,rating,timestamp\n"


def lines(template):
    return "".join(template.format(*rating) + "\n" for rating in RATINGS)


FORMS = {
    "ml-100k": lines("{}\t{}\t{}\t{}"),
    "ml-1m": lines("{}::{}::{}::{}"),
    "ml-20m": HEADER + lines("{},{},{}.5,{}"),
    "recbole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + lines("{}\t{}\t{}\t{}"),
    "windows": "\ufeff" + (HEADER + lines("{},{},{},{}")).replace("\n", "\r\n"),
    "spreadsheet": "\nUser ID;Movie ID;Rating;Timestamp\n;;;\n" + lines("{};{};{},5;{}") + ";;;\n\n",
    "pandas": ",timestamp,item,title,user\n" + lines('0,{3}.0,{1},"Good, the Bad",{0}'),
    "spaces": lines("{}  {} {} {} "),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(tmp_path, form):
    path = tmp_path / "ratings"
    path.write_bytes(FORMS[form].encode())
    histories = [(history.items.tolist(), history.times.tolist()) for history in read_ratings(path)]
    assert histories == [([2, 0, 1], [10, 30, 30]), ([1, 0, 3], [5, 6, 7])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are no ratings"),
        (HEADER, "there are no ratings"),
        ("1,2,3,4\n", "no user has 3 ratings"),
        ("1,2,3,4\n\n1,2,3\n", "line 3 has 3 fields where 4 are expected"),
        ("1,2,3\n", "line 1 must be a rating"),
        ("movieId,title,genres\n", "line 1 .* one user column"),
        ("userId,movieId,rating\n1,2,3\n", "line 1 .* one timestamp column"),
        (HEADER + "1,2,3,8.81E+08\n", r"line 2: the timestamp must be a whole number in plain digits, got '8.81E\+08'"),
        (HEADER + "1,,3,4\n", "line 2: the item must be a whole number"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    path = tmp_path / "ratings.csv"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"ratings.csv: {message}"):
        read_ratings(path)


@pytest.fixture(scope="module")
def next_item():
    require_torchrec()
    from examples import next_item

    return next_item


def test_the_metrics_rank_all_unseen_items(next_item):
    # Item 0 scores highest. Without each user's earlier items, the last ones rank 1st, 3rd, 10th, 11th and 1st.
    sequences = [[0, 1, 2], [1, 19, 3], [18, 19, 9], [18, 19, 10], [0, 5, 0]]
    histories = [History(torch.tensor(items), torch.arange(3)) for items in sequences]
    scores = -torch.arange(20)
    metrics = next_item.evaluate(lambda users: scores.expand(len(users), -1), histories, 2, torch.device("cpu"))
    assert metrics == pytest.approx((4 / 5, (2 + 1 / 2 + 1 / math.log2(11)) / 5))


def test_a_batch_keeps_the_newest_events_and_hides_the_label(next_item):
    batch = next_item.make_batch([History(torch.arange(5), 10 * torch.arange(5))], 2, 6, 3, torch.device("cpu"))
    history = batch.features["history"]
    assert (history.values().tolist(), history.lengths().tolist()) == ([1, 2, 3], [3, 0])
    assert (batch.next_items.tolist(), batch.times.tolist()) == ([2, 3, 4], [10, 20, 30])


def assert_learned(output):
    """Four events in five follow the pattern, and popularity finds only some of them."""
    baseline, learned = (float(re.search(rf"^{name} +(\S+)", output, re.M)[1]) for name in ("most popular", "HSTU"))
    assert 0.05 < baseline < 0.4 and 0.6 < learned < 0.95


def test_it_learns_the_synthetic_pattern(next_item, capsys):
    next_item.main(["--epochs", "3"])
    assert_learned(capsys.readouterr().out)


def test_it_learns_under_torchrun(next_item):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "examples.next_item", "--epochs=3", "--batch-size=111"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    # 1,000 users leave the last step of each epoch a part of a batch.
    assert_learned(subprocess.check_output(command, cwd=ROOT, env=environment, text=True))


def test_a_missing_file_is_one_line(next_item, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        next_item.main([str(tmp_path / "u.data")])
    assert re.fullmatch(r"error: .*No such file.*u\.data'\n", capsys.readouterr().err)
