"""The benchmarks of key ranges and of the host's time, at a tiny size on the CPU."""

import pytest
import torch

from bench import host, ranges


@pytest.fixture(autouse=True)
def _without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(ranges.contenders, "_find", _no_peer)


def _no_peer(*names):
    raise ranges.contenders.Unsupported("not installed")


def test_ranges_checks_and_times_every_case(capsys):
    assert ranges.main(["--repeats", "1", "--seed", "3"]) == 0
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if ", auto |" in line]
    assert {line[0] for line in lines} == set(ranges.CASES)
    assert all(float(ms) > 0 for line in lines for ms in line[3:9])


def test_a_kernel_that_ignores_its_ranges_fails_the_run(monkeypatch, capsys):
    right = ranges.hstu_mha
    monkeypatch.setattr(ranges, "hstu_mha", lambda key_ranges=None, **given: right(**given))
    assert ranges.main(["--cases", "sessions", "--repeats", "1"]) == 1
    assert "sessions, auto | failed: ValueError: a relative error" in capsys.readouterr().out


def test_host_times_every_job(monkeypatch, capsys):
    monkeypatch.setattr(host, "_BATCHES", 1)
    monkeypatch.setattr(host, "USERS", 2)
    host.main(["--rounds", "1"])
    lines = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[1:] if line]
    assert len(lines) == 24
    assert all(us == "us" or float(us) > 0 for _, us, _ in lines)
