"""The fuzzer's supervisor outlives a worker that crashes or hangs, and prints the example that did it."""

import os
import time

import pytest

from ut.fuzz.__main__ import parse
from ut.fuzz.report import Example, describe, exit_status
from ut.fuzz.supervisor import supervise

EXAMPLE = Example("equals_fp64", "pytorch", "equals_fp64(the, culprit)")


def passes(send, *_):
    send("started", EXAMPLE)
    send("passed")
    send("finished")


def crashes(send, *_):
    send("started", EXAMPLE)
    os._exit(7)


def hangs(send, *_):
    send("started", EXAMPLE)
    time.sleep(100)


def runs_nothing(send, *_):
    send("finished")


@pytest.mark.parametrize(
    ("search", "status", "text"),
    [
        (passes, 0, "1 passed, 0 failed"),
        (crashes, 1, "The worker died: exit code 7"),
        (hangs, 1, "It hung"),
        (runs_nothing, 2, "No example passed"),
    ],
)
def test_how_a_worker_ends_is_reported(search, status, text):
    findings = supervise(parse(["--jobs", "1", "--exitfirst", "--hang-seconds", "0.5"]), search)
    report = describe(findings)
    assert exit_status(findings) == status and text in report
    assert (EXAMPLE.call in report) == (status == 1)
