"""The benchmark of each term on the score, on a tiny batch."""

import pytest

pytest.importorskip("triton")
from bench import terms
from bench.workloads import Workload
from ut.support.backends import DEVICE, ON_GPU

TINY = Workload("tiny", 3, 1, 64, 32, "uniform", dtype="bfloat16" if ON_GPU else "float16")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, under the interpreter


def test_it_checks_and_times_every_term():
    lines = terms.measure(TINY, list(terms.TERMS), ["pytorch"], 1, str(DEVICE))
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert [row[1] for row in rows] == list(terms.TERMS)
    assert all(float(ms) > 0 for row in rows for ms in row[2:])


def test_a_kernel_that_ignores_its_term_fails_the_run(monkeypatch):
    right = terms.hstu_mha
    monkeypatch.setattr(terms, "hstu_mha", lambda **given: right(**given, training=given["kernel"] == "pytorch"))
    with pytest.raises(SystemExit, match="dropout, triton: out has a relative error"):
        terms.measure(TINY, ["dropout"], ["triton"], 1, str(DEVICE))
