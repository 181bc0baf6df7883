"""What a call must do when the values in its index tensors are malformed."""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

from hstu_ops import _index_values
from hstu_ops._kernels.signature import forget_plans
from ut.support.backends import ON_GPU
from ut.support.harness import as_keywords, attention_of, differentiate, poisoned_allocations


@contextmanager
def unchecked_values():
    """On a CPU the check would keep the input from the kernels. Recordings hold the check that they were made with."""
    with ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(mock.patch.object(_index_values, "check_values", lambda call: None))
            stack.callback(forget_plans)
            forget_plans()
        yield


def assert_malformed(backend, inputs, message="", attention=None):
    """NaN everywhere, and named when validated. The gradients count if the inputs have a `dout`."""
    inputs, attention = inputs | backend.keywords, attention or attention_of(inputs)
    # Ones, since NaN would pass where nothing is written.
    with unchecked_values(), poisoned_allocations(fill=1.0):
        results = differentiate(attention, inputs) if "dout" in inputs else {"out": attention(**as_keywords(inputs))}
    unmarked = [each for each in ("out", "dq", "dk", "dv") if each in results and not results[each].isnan().all()]
    assert not unmarked, f"{unmarked} are not all NaN ({message})"

    try:
        attention(**as_keywords(inputs), validate=True)
    except ValueError as error:
        assert re.search(f"{message}.* for sequence", str(error)), f"validate says something else: {error}"
    else:
        raise AssertionError(f"validate accepts it ({message})")
