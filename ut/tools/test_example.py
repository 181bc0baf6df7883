"""The example: its metrics, its options, and that it learns."""

import math
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from examples.ratings import History
from ut.support.needs_torchrec import require_torchrec
from ut.support.paths import ROOT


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


def test_flags_describe_any_other_file(next_item, tmp_path, capsys):
    pytest.importorskip("pandas")
    path = tmp_path / "log.txt"
    path.write_text("".join(f"0{day}/01/2024\t{user}\tx;y\tfilm {day}\n" for user in "ab" for day in range(1, 5)))
    layout = r"--user-column 2 --item-column 4 --time-column 1 --separator \t --time-format %d/%m/%Y"
    next_item.main([str(path), "--epochs", "0", *layout.split()])
    assert capsys.readouterr().out.startswith("2 users, 4 items, 8 events")


def test_a_mismatched_fbgemm_is_explained(monkeypatch):
    class Mismatched:
        def find_spec(self, name, *_):
            if name == "torchrec":
                raise OSError("fbgemm_gpu_config.so: undefined symbol")

    monkeypatch.delitem(sys.modules, "torchrec", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Mismatched(), *sys.meta_path])
    with pytest.raises(ImportError, match=f"beside torch {re.escape(torch.__version__)}.* releases that match"):
        runpy.run_path(str(ROOT / "examples/next_item.py"))


def test_a_missing_file_is_one_line(next_item, tmp_path, capsys):
    pytest.importorskip("pandas")
    with pytest.raises(SystemExit, match="1"):
        next_item.main([str(tmp_path / "u.data")])
    assert re.fullmatch(r"error: .*No such file.*u\.data'\n", capsys.readouterr().err)
