"""Runs the same tests on the GPU when there is one, and on Triton's interpreter when there is not."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from ut.support import older_gpu
from ut.support.interpreter import use_interpreter

# `ut.support.backends` asks what the GPU is, so it is imported only after `--as-gpu` has had its say.
ON_GPU = torch.cuda.is_available()
POSED_HERE, POSE_VERDICT = pytest.StashKey[bool](), pytest.StashKey[str]()

if not ON_GPU:
    use_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# An example may wait for a compile, so nothing has a deadline. `--hypothesis-profile=thorough` searches and shrinks.
_UNHURRIED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("thorough", max_examples=200, derandomize=False, phases=list(Phase), **_UNHURRIED)
settings.register_profile(
    "quick", max_examples=12 if ON_GPU else 3, derandomize=True, phases=[Phase.explicit, Phase.generate], **_UNHURRIED
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--random-batches",
        type=int,
        default=int(os.environ.get("HSTU_OPS_RANDOM_BATCHES", "28" if ON_GPU else "4")),
        help="how many random batches test_random_batches.py gives each backend",
    )
    parser.addoption("--random-batches-seed", type=int, default=0, help="picks another set of random batches")
    parser.addoption("--as-gpu", **older_gpu.OPTION)
    parser.addoption("--slow", action="store_true", help="without a GPU, also run the cases that take longest")
    parser.addoption("--replayed", action="store_true", help="take every result from a replay of a recording")


def pytest_configure(config):
    if config.option.as_gpu and not older_gpu.posed_card():  # xdist's workers inherit the pose
        if not ON_GPU or torch.cuda.get_device_capability() != (9, 0):
            raise pytest.UsageError("--as-gpu needs an H100 or another sm_90 GPU")
        older_gpu.pose_as(config.option.as_gpu)
        config.stash[POSED_HERE] = True
    if config.option.replayed:
        from ut.support.launches import replay_every_call

        replay_every_call()
    config.addinivalue_line("markers", "sanitizer: few and small enough to run under compute-sanitizer")
    config.addinivalue_line("markers", "slow: without a GPU, it runs only with --slow")
    config.addinivalue_line("markers", "tma: its TMA cases are not slow, as all others are in the interpreter")
    config.addinivalue_line("markers", "compiles: builds kernels, so it runs early and others find them cached")
    if getattr(config.option, "maxschedchunk", 0) is None:
        config.option.maxschedchunk = 1  # or xdist hands all the compiling tests to the first few workers


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs on every backend, unless it names its own."""
    from ut.support.backends import BACKENDS

    names_its_own = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not names_its_own:
        metafunc.parametrize("backend", BACKENDS, ids=str)


def pytest_collection_modifyitems(config, items):
    from ut.support.backends import TMA, Backend
    from ut.support.variants import Variant

    for item in items:
        is_slow = item.get_closest_marker("slow") is not None
        for value in item.callspec.params.values() if hasattr(item, "callspec") else ():
            if isinstance(value, (Backend, Variant)) and value.obstacle:
                item.add_marker(pytest.mark.skip(reason=value.obstacle))
            is_slow |= value is TMA and item.get_closest_marker("tma") is None
        if is_slow and not (ON_GPU or config.option.slow):
            item.add_marker(pytest.mark.skip(reason="needs a GPU or --slow"))
    if ON_GPU:
        items.sort(key=lambda item: item.get_closest_marker("compiles") is None)


def pytest_sessionfinish(session):
    if POSED_HERE in session.config.stash:
        is_proved, session.config.stash[POSE_VERDICT] = older_gpu.verdict()
        if not is_proved and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if POSE_VERDICT in config.stash:
        terminalreporter.write_line(config.stash[POSE_VERDICT])


@pytest.fixture
def fresh_plans():
    """For a test that patches what a planner reads."""
    from hstu_ops._kernels.signature import forget_plans

    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def monkeypatch(fresh_plans, monkeypatch):
    """Plans and recordings outlive a patch, and would hide one."""
    return monkeypatch


@pytest.fixture
def release_gpu_memory():
    """Hands a large test's memory back, since other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.hookimpl(trylast=True)  # once the test's patches are undone
def pytest_runtest_teardown():
    """After a fault on the GPU every later test in the process would fail too, so have xdist start another."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
