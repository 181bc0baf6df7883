"""The faults that `python -m ut.fuzz.planted` plants, and what must catch each."""

from typing import NamedTuple

from ut.support.backends import HOPPER, Backend

END = ""  # as the text to replace: add to the end of the file


class Fault(NamedTuple):
    path: str
    edits: dict[str, str]  # each text that the file holds once, and its replacement
    symptom: str  # in the failure, so that a copy that is broken in some other way does not count
    tests: tuple[str, ...] = ()  # each must fail. With none, the fuzzer must
    backend: Backend | None = None  # without which nothing can see it


_WRONG_VALUES = "FAILED equals_fp64"
_ZEROED_SCHEDULE = """
def build_schedule(*args, _build=build_schedule, **kwargs):
    schedule = _build(*args, **kwargs)
    schedule.table.zero_()
    return schedule
"""
_VARYING_LAST_BIT = """
def hstu_mha(*args, q, _attend=hstu_mha, _calls=[], **kwargs):
    def vary(dq):
        dq = dq.clone()
        dq.view(__import__("torch").int16)[5, 0, 0] ^= len(_calls) > 1 and not kwargs.get("deterministic")
        return dq

    _calls.append(None) if not kwargs.get("deterministic") else _calls.clear()
    q = q.view_as(q)
    q.register_hook(vary)
    return _attend(*args, q=q, **kwargs)
"""
_HEADS_FIRST_OUTPUT = """
def plan(signature, _plan=plan):
    def run(call, results, _run=_plan(signature)):
        _run(call, results)
        if signature.grads is None:
            results.set_(results.transpose(0, 1).contiguous().transpose(0, 1))

    return run
"""
_RECOMPILES = "ut/kernels/test_recompiles.py::test_"
_HOPPER_CHOICE = "ut/ops/test_dispatch.py::test_terms_go_to_hopper_where_it_was_measured_faster"

FAULTS = {
    "window_off_by_one": Fault(
        "hstu_ops/_kernels/masks/hstu.py", {"own - mask.window, 0)": "own - mask.window + 1, 0)"}, _WRONG_VALUES
    ),
    "context_lost_in_backward": Fault(
        "hstu_ops/_kernels/masks/runs.py",
        {"tl.where(has_history, mask.context, 0)": "tl.where(has_history, 0, 0)"},
        _WRONG_VALUES,
    ),
    "no_bounds_mask": Fault(
        "hstu_ops/_kernels/portable/tile_io.py",
        {"tl.load(addresses, inside, 0.0)": "tl.load(addresses)"},
        _WRONG_VALUES,
    ),
    "wrong_silu_slope": Fault(
        "hstu_ops/_kernels/score/activation.py",
        {"tl.fma(tanh * -1.0, tanh, 1.0)": "1.0 - tanh", "(decay * inverse * inverse)": "(decay * inverse)"},
        _WRONG_VALUES,
    ),
    "zeroed_schedule": Fault(
        "hstu_ops/__init__.py",
        {END: _ZEROED_SCHEDULE},
        "Tensor-likes are not equal",
        ("ut/ops/test_schedule.py::test_a_schedule_changes_no_result[triton_pointers-eagerly]",),
    ),
    "varying_last_bit": Fault(
        "hstu_ops/__init__.py",
        {END: _VARYING_LAST_BIT},
        "['dq'] == []",
        ("ut/kernels/test_determinism.py::test_repeated_backward[fastest-pytorch-bfloat16-128x128-window]",),
    ),
    "specialised_integers": Fault(
        "hstu_ops/_kernels/runtime/launcher.py",
        {
            "jit(function, do_not_specialize=scalars,": (
                "jit(function.__annotations__.update(dict.fromkeys(scalars, object)) or function,"
            )
        },
        "AssertionError",
        (f"{_RECOMPILES}windows_and_contexts_take_no_compiles",),
    ),
    "dead_compile_counter": Fault(
        "ut/support/count_compiles.py",
        {"counts[source.name] += 1": "pass"},
        "assert (0 >= 2)",
        (
            f"{_RECOMPILES}the_counter_sees_both_passes_compile",
            f"{_RECOMPILES}windows_and_contexts_take_no_compiles",
            f"{_RECOMPILES}batch_sizes_and_lengths_take_a_handful_of_compiles",
            f"{_RECOMPILES}lengths_and_table_sizes_take_a_handful_of_compiles",
        ),
    ),
    "slower_kernel_chosen": Fault(
        "hstu_ops/_kernels/hopper/tuning.py",
        {" and grads.attn_bias is None": ""},
        "auto takes the slower kernel",
        (_HOPPER_CHOICE,),
    ),
    "hopper_fails_to_import": Fault(
        "hstu_ops/_kernels/hopper/__init__.py",
        {END: "from . import misspelt\n"},
        "misspelt",
        (
            _HOPPER_CHOICE,
            "ut/kernels/test_cache_keys.py::test_constants_of_one_name_have_one_value",
            "ut/kernels/test_compile.py::test_hopper_kernels_keep_wgmma_asynchronous[installed]",
        ),
    ),
    "portable_output_unlike_its_fake": Fault(
        "hstu_ops/_kernels/portable/__init__.py",
        {END: _HEADS_FIRST_OUTPUT},
        "test_faketensor failed",
        ("ut/ops/test_opcheck.py::test_forward[triton_pointers-plain]",),
    ),
    "stale_descriptor": Fault(
        "hstu_ops/_kernels/runtime/driver.py",
        {"!= tensor_map.address:": "== 0:"},
        "AssertionError",
        ("ut/ops/test_direct_launch.py::test_the_driver_gets_each_calls_own_arguments",),
    ),
    "setting_left_out_of_the_signature": Fault(
        "hstu_ops/_kernels/dispatch.py",
        {"call.q.dtype is torch.float32 and setting(_allows_tf32)": "False"},
        "new_plans",
        ("ut/ops/test_plans.py::test_tf32_has_a_plan_of_its_own",),
    ),
    "no_headroom": Fault(
        "hstu_ops/_kernels/score/accumulators.py",
        {"- _EXACT_EXPONENT, 0)": "- 1000, 0)"},
        "Tensor-likes are not close",
        ("ut/kernels/test_sums_and_casts.py::test_integer_sums_cannot_wrap",),
    ),
    "hopper_output_unlike_its_fake": Fault(
        "hstu_ops/_kernels/hopper/__init__.py",
        {END: _HEADS_FIRST_OUTPUT},
        "test_faketensor failed",
        ("ut/ops/test_opcheck.py::test_forward[hopper-plain]",),
        HOPPER,
    ),
}
