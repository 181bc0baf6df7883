"""The tests can fail. Only the quickest faults are planted here; `python -m ut.fuzz.planted` plants them all."""

import pytest

from ut.fuzz.faults import FAULTS
from ut.fuzz.planted import run_with, source_with
from ut.support.backends import needs_triton
from ut.support.paths import ROOT


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_still_has_its_place_and_its_tests(name):
    fault = FAULTS[name]
    compile(source_with(fault), fault.path, "exec")
    for test in fault.tests:
        path, function = test.partition("[")[0].split("::")
        assert f"def {function}(" in (ROOT / path).read_text()


@needs_triton
@pytest.mark.parametrize(
    "name", ["zeroed_schedule", pytest.param("portable_output_unlike_its_fake", marks=pytest.mark.slow)]
)
def test_a_planted_fault_is_caught(name):
    is_caught, output = run_with(FAULTS[name])
    assert is_caught, output
