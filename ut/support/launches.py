"""Watches the plans and the launches that calls make, and runs code in a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from hstu_ops._kernels import signature
from ut.support.backends import HAS_TRITON
from ut.support.paths import ROOT


@dataclass
class Work:
    kernels: list[str] = field(default_factory=list)  # each launch's kernel
    through_triton: list[str] = field(default_factory=list)  # of those that were not direct
    new_plans: int = 0


def _plans_made():
    return sum(planner.cache_info().misses for planner in signature._planners)


@contextmanager
def watching():
    work, before = Work(), _plans_made()
    if HAS_TRITON:
        from hstu_ops._kernels.runtime.launcher import Launch

        def noting(method, names):
            def note(self, programs, given):
                names.append(self._kernel.function.fn.__name__)
                return method(self, programs, given)

            return note

        launch, public = noting(Launch.__call__, work.kernels), noting(Launch.through_triton, work.through_triton)
        with mock.patch.multiple(Launch, __call__=launch, through_triton=public):
            yield work
    else:
        yield work
    work.new_plans = _plans_made() - before


def on_a_fresh_plan(function, *args, **keywords):
    """A plan's first launches are Triton's own."""
    signature.forget_plans()
    return function(*args, **keywords)


def run_python(code, *arguments, **environment):
    """What the code prints. A variable that is None is unset."""
    environment = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.strip()
