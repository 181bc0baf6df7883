"""What a call must do when the values in its index tensors are malformed."""

import re
from unittest import mock

from hstu_ops import _index_values
from ut.support.harness import as_keywords, attention_of, differentiate, poisoned_allocations


def assert_malformed(backend, inputs, message="", attention=None):
    """NaN everywhere, and named when validated. The gradients count if the inputs have a `dout`."""
    inputs, attention = inputs | backend.keywords, attention or attention_of(inputs)
    # On a CPU the check would keep the input from the kernels. Ones, since NaN would pass where nothing is written.
    with mock.patch.object(_index_values, "check_values"), poisoned_allocations(fill=1.0):
        results = differentiate(attention, inputs) if "dout" in inputs else {"out": attention(**as_keywords(inputs))}
    unmarked = [each for each in ("out", "dq", "dk", "dv") if each in results and not results[each].isnan().all()]
    assert not unmarked, f"{unmarked} are not all NaN ({message})"

    try:
        attention(**as_keywords(inputs), validate=True)
    except ValueError as error:
        assert re.search(f"{message}.* for sequence", str(error)), f"validate says something else: {error}"
    else:
        raise AssertionError(f"validate accepts it ({message})")
