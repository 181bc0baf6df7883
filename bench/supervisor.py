"""Measure in a worker process, and start another when a contender crashes or hangs it.

An illegal access ends a process's CUDA context for good, so no `except` can do this job. Workers are forked, which
spares each the import of torch; the calling process must therefore never touch CUDA.
"""

import multiprocessing
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from bench.contenders import Contender
from bench.measure import Row, Settings, measure, new_row
from bench.workloads import Workload

Send = Callable[[str, Any], None]
_MOST_CRASHES = 2  # after these, a contender sits out the rest of the run


class WorkerDied(Exception):
    """The worker raised, was killed by a signal, or fell silent."""


def messages(job: Callable[[Send], object], timeout: float) -> Iterator[tuple[str, Any]]:
    """Run `job(send)` in a new process and yield what it sends, with at most `timeout` seconds between messages."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(job, sender))
    worker.start()
    sender.close()
    try:
        while receiver.poll(timeout):
            kind, value = receiver.recv()
            if kind == "end":
                return
            if kind == "raised":
                raise WorkerDied(value)
            yield kind, value
        raise WorkerDied(f"no answer in {timeout:g} s")
    except EOFError:
        worker.join()
        raise WorkerDied(f"the process ended with status {worker.exitcode}") from None
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _work(job: Callable[[Send], object], sender: Connection) -> None:
    last: tuple[str, str | None] = ("end", None)
    try:
        job(lambda kind, value: sender.send((kind, value)))
    except Exception as error:
        traceback.print_exc(limit=-4)
        last = ("raised", f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sender.send(last)
    os._exit(0)  # destructors can hang on a lost CUDA context


def measure_all(
    workloads: list[Workload],
    contenders: list[Contender],
    settings: Settings,
    timeout: float,
    announce: Callable[[str], object] = lambda text: None,
) -> Iterator[list[Row]]:
    """Yield the rows of each workload in turn. Host time is taken on the first."""
    pending = list(workloads)
    reasons: dict[tuple[str, str], str] = {}  # by workload and contender

    def excuse(workload: Workload, contender: Contender) -> dict[str, str]:
        if reason := reasons.get((workload.name, contender.name)):
            return {"status": "crashed", "reason": reason}
        if Counter(name for _, name in reasons)[contender.name] >= _MOST_CRASHES:
            return {"status": "skipped", "reason": "it crashed on earlier workloads"}
        return {}

    def job(send: Send) -> None:
        for workload in pending:
            rows = measure(
                workload,
                [contender for contender in contenders if not excuse(workload, contender)],
                settings,
                host_time=workload is workloads[0] and settings.device != "cpu",
                announce=lambda name: send("running", name),
            )
            send("rows", rows)

    def finish(rows: list[Row], otherwise: dict[str, str]) -> list[Row]:
        workload = pending.pop(0)
        return rows + [
            new_row(workload, contender, pass_name, **facts)
            for contender in contenders
            if (facts := excuse(workload, contender) or otherwise)
            for pass_name in settings.passes
        ]

    while pending:
        running = None
        try:
            for kind, value in messages(job, timeout):
                if kind == "running":
                    running = value
                    announce(f"{pending[0].name}: {running}")
                else:
                    running = None
                    yield finish(value, {})
        except WorkerDied as error:
            if running is not None:
                reasons[pending[0].name, running] = str(error)
            elif pending:
                yield finish([], {"status": "failed", "reason": f"drawing the batch or its exact results: {error}"})
