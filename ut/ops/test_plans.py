"""A plan serves every call of its signature, gives what a fresh one gives, and still refuses bad input."""

import contextlib
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from hstu_ops import build_schedule, delta_hstu_mha, hstu_mha, record_backends
from hstu_ops._kernels import dispatch, signature
from ut.support import layer_reference
from ut.support.backends import (
    BACKENDS,
    DEVICE,
    HOPPER,
    KERNELS,
    ON_GPU,
    POINTERS,
    PYTORCH,
    needs_gpu,
    needs_triton,
    on_backends,
    on_variants,
)
from ut.support.delta import delta_inputs, paged, run_delta
from ut.support.harness import as_keywords, differentiate, run, run_forward
from ut.support.inputs import Case, make_inputs
from ut.support.launches import on_a_fresh_plan, watching
from ut.support.small_calls import assert_equal
from ut.support.tolerance import assert_nearly_equal
from ut.support.variants import CAUSAL, DENSE_BIAS, RELATIVE, SINGLE, WINDOW

pytestmark = pytest.mark.usefixtures("fresh_plans")

# The lengths and the divisor.
BATCHES = [((40, 0, 7), 300), ((2,), 257)]
BATCHES += [((17, 16), 511), ((130, 0, 64) * 30, 16), ((5, 900, 3), 1)] if ON_GPU else []
# The interpreter is slow, and has no direct launch that descriptors could upset.
QUICK = BACKENDS if ON_GPU else [PYTORCH, POINTERS]


def case_of(variant, lengths, divisor=256, **fields):
    return Case(variant, lengths, tuple(min(length, 3) for length in lengths), max_seq_len=divisor, **fields)


def with_small_tables(case):
    inputs = make_inputs(case)
    inputs.pop("query_times", None)
    return inputs | {"position": torch.randn(1, 41, device=DEVICE), "time": torch.randn(1, 4, device=DEVICE)}


def assert_same(results, expected):
    """Only the sums of a bias's gradient have no fixed order."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        is_summed = name in ("dposition", "dtime") or name.endswith(("attn_bias", "position_bias", "time_bias"))
        (assert_nearly_equal if is_summed else assert_equal)(result, expected[name])


def assert_one_plan_serves(function, calls):
    expected = [on_a_fresh_plan(function, call) for call in calls]
    on_a_fresh_plan(function, calls[-1])
    with watching() as work:  # the first of these is recorded
        results = [function(call) for call in calls]
    for each, right in zip(results, expected, strict=True):
        assert_same(each, right)
    assert work.new_plans == 0
    assert not ON_GPU or work.through_triton == []
    return work


@pytest.mark.sanitizer
@on_variants([CAUSAL], QUICK)
@pytest.mark.parametrize("scheduled", [False, True])
def test_other_rows_sequences_and_divisors(backend, variant, scheduled):
    calls = [make_inputs(case_of(variant, *batch)) for batch in BATCHES]
    for call in calls if scheduled else []:
        call["schedule"] = build_schedule(call["seq_offsets"], len(call["q"]), call["num_targets"])
    work = assert_one_plan_serves(lambda call: run(backend, call), calls)
    assert bool(work.kernels) == (backend != PYTORCH)


@on_variants([RELATIVE], QUICK)
def test_other_batches_with_other_tables_and_times(backend, variant):
    calls = [with_small_tables(case_of(variant, *batch)) for batch in BATCHES]
    assert_one_plan_serves(lambda call: run(backend, call), calls)


@on_variants([DENSE_BIAS], QUICK)
def test_other_batches_with_another_dense_bias(backend, variant):
    calls = [make_inputs(case_of(variant, *batch)) for batch in [((40, 7), 300), ((17, 0, 16), 511)]]
    for call in calls:
        call["attn_bias"] = torch.randn(1, 1, 48, 48, dtype=variant.dtype, device=DEVICE)
    assert_one_plan_serves(lambda call: run(backend, call), calls)


@on_variants([CAUSAL], QUICK)
@pytest.mark.parametrize("page_size", [0, 32], ids=["contiguous", "paged"])
def test_other_delta_batches(backend, variant, page_size):
    calls = [delta_inputs(case_of(variant, *batch), [min(length, 5) for length in batch[0]]) for batch in BATCHES]
    for call in calls if page_size else []:
        call |= paged(call, page_size, pages=256)
        table = call["page_table"]  # spare ids would count as keys, to be split among programs
        call["page_table"] = table._replace(page_ids=table.page_ids[: table.page_offsets[-1]])
    assert_one_plan_serves(lambda call: {"out": run_delta(backend, call)}, calls)


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_other_numbers_of_key_splits(backend, variant):
    calls = [delta_inputs(case_of(variant, (length,)), [4]) for length in (800, 1300, 4096)]
    assert_one_plan_serves(lambda call: {"out": run_delta(backend, call)}, calls)


@needs_triton
def test_other_batches_through_a_stack():
    stack = layer_reference.make_stack(kernel="triton", position_bias_len=5, time_bias_buckets=4)
    calls = [layer_reference.make_batch(lengths) for lengths in [(9, 0, 14), (16,), (3, 33)][: 2 + ON_GPU]]
    work = assert_one_plan_serves(lambda batch: layer_reference.run(stack, batch), calls)
    assert {"hstu_norm_forward", "hstu_gate_backward"} <= set(work.kernels)


def every_other(x):
    return x.repeat_interleave(2)[::2]


def misaligned(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


CHANGES = [
    ("alpha", lambda alpha: 2 * alpha),
    ("max_attn_len", lambda window: window + 1),
    ("contextual_seq_len", lambda context: context + 1),
    ("min_full_attn_seq_len", lambda rows: rows + 2),
    ("causal", lambda causal: not causal),
    ("num_targets", lambda targets: None),
    ("num_targets", every_other),
    ("num_targets", lambda targets: (targets[:1] - 1).expand(len(targets))),
    ("seq_offsets", every_other),
    ("seq_offsets", misaligned),
    ("seq_offsets", torch.Tensor.int),
    ("k", lambda k: torch.cat([k, k], 2)[..., : k.shape[2]]),
    ("q", lambda q: q.mT.contiguous().mT),
    ("dout", lambda dout: dout[:1].expand_as(dout)),
]


def assert_each_equals_a_fresh_plan(function, calls):
    expected = [on_a_fresh_plan(function, call) for call in calls]
    signature.forget_plans()
    function(calls[0])  # so that the next call is recorded
    # The second round's launches are direct, and the third's are replays.
    for call, right in [*zip(calls, expected, strict=True)] * (1 + 2 * ON_GPU):
        assert_same(function(call), right)


@on_variants([WINDOW], QUICK)
@pytest.mark.filterwarnings("ignore:hstu_ops. enable_tma=True")
def test_a_changed_argument(backend, variant):
    inputs = make_inputs(case_of(variant, (200, 7, 90) if ON_GPU else (20, 7), context=2, window=5))
    calls = [inputs, *(inputs | {name: change(inputs[name])} for name, change in CHANGES)]
    if backend.is_interpreted:  # whose backward would take most of this file's time
        assert_each_equals_a_fresh_plan(lambda call: {"out": run_forward(backend, call)}, calls[:-1])
    else:
        assert_each_equals_a_fresh_plan(lambda call: run(backend, call), calls)


@on_variants([WINDOW], QUICK)
@pytest.mark.filterwarnings("ignore:hstu_ops. enable_tma=True")
def test_a_changed_dtype_or_alignment(backend, variant):
    case = case_of(variant, (20, 7), window=5)
    other = replace(case, variant=replace(variant, dtype=torch.float16 if ON_GPU else torch.float32))
    inputs = make_inputs(case)
    calls = [inputs, make_inputs(other), inputs | {"v": misaligned(inputs["v"])}]
    assert_each_equals_a_fresh_plan(lambda call: {"out": run_forward(backend, call)}, calls)


@on_variants([RELATIVE], QUICK)
def test_tables_and_times_of_other_strides_and_alignments(backend, variant):
    inputs = make_inputs(case_of(variant, (20, 7)))
    changes = [("position", misaligned), ("time", lambda table: table.repeat_interleave(2, 1)[:, ::2])]
    changes += [("key_times", every_other), *[("key_times", misaligned)] * (backend == POINTERS)]
    calls = [inputs, *(inputs | {name: change(inputs[name])} for name, change in changes)]
    assert_each_equals_a_fresh_plan(lambda call: {"out": run_forward(backend, call)}, calls)


@contextlib.contextmanager
def tf32():
    matmul = torch.backends.cuda.matmul
    name, value = ("fp32_precision", "tf32") if torch.__version__ >= "2.9" else ("allow_tf32", True)
    before = getattr(matmul, name)
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before)


@on_variants([SINGLE], [POINTERS])
def test_tf32_has_a_plan_of_its_own(backend, variant):
    inputs = make_inputs(case_of(variant, (40, 7)))
    exact = run_forward(backend, inputs)
    run_forward(backend, inputs)  # which is recorded
    with tf32():
        with watching() as work:
            rounded = run_forward(backend, inputs)
        assert work.new_plans == 1 and torch.equal(rounded, exact) != ON_GPU
    assert_equal(run_forward(backend, inputs), exact)


@on_variants([RELATIVE], KERNELS if ON_GPU else [POINTERS])
def test_deterministic_mode_has_plans_of_its_own(backend, variant):
    inputs = with_small_tables(case_of(variant, (500, 300) if ON_GPU else (20, 7)))
    expected = run(backend, inputs, deterministic=True)
    for _ in range(2):
        run(backend, inputs)
    torch.use_deterministic_algorithms(True)
    try:
        with watching() as work:
            results = run(backend, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert work.new_plans == 2
    assert_equal(results, expected)


@on_variants([RELATIVE], QUICK)
def test_every_check_of_sizes_fails_on_a_warm_plan(backend, variant):
    inputs = make_inputs(case_of(variant, (20, 7)))
    inputs["query_times"] = inputs["key_times"]
    expected = run_forward(backend, inputs)
    run_forward(backend, inputs)  # which is recorded
    wrong = {f"{name} must have shape": {name: inputs[name][:-1]} for name in ("k", "v", "num_targets")}
    wrong |= {f"{name} must have shape": {name: inputs[name][:-1]} for name in ("key_times", "query_times")}
    wrong["max_seq_len must be at least 1"] = {"max_seq_len": 0}
    wrong["at least one entry"] = {"seq_offsets": inputs["seq_offsets"][:0]}
    wrong["must not decrease"] = {"seq_offsets": inputs["seq_offsets"].flip(0), "validate": ON_GPU}
    wrong["divides the"] = dict.fromkeys("kv", inputs["k"][:, :1].expand(-1, 3, -1))
    for message, change in [*wrong.items()] * 2:
        with pytest.raises(ValueError, match=message):
            run_forward(backend, inputs | change)
    assert_equal(run_forward(backend, inputs), expected)


def test_the_checks_of_a_delta_call_and_of_dout_fail_on_a_warm_plan():
    x, offsets = torch.ones(10, 1, 4, device=DEVICE), torch.tensor([0, 4, 10], device=DEVICE)

    def backward(dout):
        return torch.ops.hstu_ops.mha_backward(dout, [False] * 3, 8, 0.5, x, x, x, offsets, backend="pytorch")

    for _ in range(2):
        backward(x)
        delta_hstu_mha(8, 0.5, x[:4], x, x, offsets, kernel="pytorch")
    with pytest.raises(ValueError, match="dout must have the output's shape"):
        backward(x[1:])
    with pytest.raises(ValueError, match="same number of rows"):
        delta_hstu_mha(8, 0.5, x[:3], x, x, offsets, kernel="pytorch")


def test_plans_are_bounded():
    x, offsets = torch.ones(1, 1, 1), torch.tensor([0, 1])
    for index in range(signature.MOST_PLANS + 5):
        hstu_mha(1, 1.0 + index, x, x, x, offsets)
    assert dispatch.plan_for.__wrapped__.cache_info().currsize == signature.MOST_PLANS
    assert all(cache.cache_info().currsize <= signature.MOST_PLANS for cache in signature._caches)


@on_variants([CAUSAL], QUICK)
def test_a_plan_keeps_no_tensor_alive(backend, variant):
    inputs = as_keywords(make_inputs(case_of(variant, (20, 7))) | backend.keywords)
    hstu_mha(**inputs)  # so that the next call is recorded
    watched = [weakref.ref(each.untyped_storage()) for each in (inputs["q"], inputs["seq_offsets"], hstu_mha(**inputs))]
    del inputs
    gc.collect()
    assert [each() for each in watched] == [None] * 3


@on_backends(BACKENDS if ON_GPU else [PYTORCH])  # the interpreter is not safe across threads
def test_new_threads_share_a_plan(backend):
    calls = [make_inputs(case_of(CAUSAL, (100 + 30 * index, 7), seed=index)) | backend.keywords for index in range(8)]
    expected = [on_a_fresh_plan(differentiate, hstu_mha, call) for call in calls]
    signature.forget_plans()
    repeats = 30 if ON_GPU and backend != PYTORCH else 1
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: differentiate(hstu_mha, call), calls * repeats))
    assert_equal(results, expected * repeats)


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_a_launch_goes_to_the_current_stream(backend, variant):
    inputs = make_inputs(case_of(variant, (200, 7)))
    expected, values = run_forward(backend, inputs), inputs["v"].clone()
    run_forward(backend, inputs)  # which is recorded
    inputs["v"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        inputs["v"].copy_(values)
        assert_equal(run_forward(backend, inputs), expected)


@on_variants([CAUSAL], QUICK)
def test_recording_backends_changes_no_path(backend, variant):
    inputs = make_inputs(case_of(variant, (20, 7)))
    run(backend, inputs)
    with watching() as unrecorded:
        run(backend, inputs)
    with watching() as recorded, record_backends() as served:
        run(backend, inputs)
    assert recorded == unrecorded and served == [("forward", backend.kernel), ("backward", backend.kernel)]


def kernels_of(backend):
    family = "hopper" if backend == HOPPER else "portable"
    return f"hstu_forward_{family}", f"hstu_backward_{family}"


@on_variants([CAUSAL, RELATIVE], KERNELS if ON_GPU else [POINTERS])
def test_a_pass_takes_one_launch_besides_its_own(backend, variant):
    inputs = (with_small_tables if variant.score_terms else make_inputs)(case_of(variant, (20, 7)))
    forward, backward = kernels_of(backend)
    run(backend, inputs)  # which may run the self-check
    with watching() as work:
        run(backend, inputs)
    expected = ["hstu_prologue", forward, "hstu_prologue", backward]
    if variant.score_terms:
        expected += [backward] * (backend != HOPPER) + ["hstu_collect_gradients"]
    assert work.kernels == expected


@needs_gpu
@on_variants([CAUSAL], KERNELS)
def test_a_profile_shows_those_kernels_and_no_others(backend, variant):
    inputs = make_inputs(case_of(variant, (200, 7))) | backend.keywords
    differentiate(hstu_mha, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        inputs["dout"].neg_()
        differentiate(hstu_mha, inputs)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not names:
        pytest.skip("the profiler cannot see this GPU")
    ours = sorted(name for name in names if re.search("hstu|kernel|Memcpy|Memset", name) and "neg" not in name)
    assert ours == sorted(["hstu_prologue", "hstu_prologue", *kernels_of(backend)])
