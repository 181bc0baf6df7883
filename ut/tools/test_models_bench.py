"""The benchmark of the published models, with our own stack in its peer's place."""

import dataclasses
import json

import pytest

from bench import models
from ut.support.backends import DEVICE

ARGUMENTS = f"--models ml-1m --rounds 1 --device {DEVICE}".split()


def test_it_checks_and_times_our_stack(monkeypatch, tmp_path):
    monkeypatch.setattr(models, "_their_paper", models._our_paper)
    models.main([*ARGUMENTS, "--json", str(tmp_path / "rows.json")])
    peer, *ours = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert (peer["contender"], ours[0]["contender"]) == ("peer", "ours")
    assert all(row["ms"] > 0 and row["error"] < 0.01 for row in ours)


def test_another_model_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(
        models, "_their_paper", lambda config: models._our_paper(dataclasses.replace(config, causal=False))
    )
    with pytest.raises(SystemExit, match="1"):
        models.main(ARGUMENTS)
    assert "WRONG RESULTS" in capsys.readouterr().out
