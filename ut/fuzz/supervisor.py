"""Runs the workers and keeps the time. It never touches the GPU, so it outlives whatever an example does to one.

A worker sends `(event, *details)`, where each event is a method of `_Worker`.
"""

import itertools
import multiprocessing
import time
from multiprocessing.connection import wait

from ut.fuzz.report import Failure, Findings

POLL_SECONDS = 0.1


def _search(*arguments):
    from ut.fuzz.worker import search

    search(*arguments)


def supervise(options, search=_search):
    """Calls `search(send, options, number, last_start)` in each worker, and returns by the end of the budget."""
    findings, numbers = Findings(), itertools.count()
    deadline = time.monotonic() + options.seconds
    last_start = deadline - min(options.seconds / 10, options.hang_seconds)  # so that only the slow are cut off

    def new_worker():
        return _Worker(findings, search, options, next(numbers), last_start)

    def has_enough():
        return findings.passed.total() >= options.examples or (options.exitfirst and findings.failures)

    workers = []
    try:
        workers += (new_worker() for _ in range(options.jobs))
        while workers and time.monotonic() < deadline and not has_enough():
            wait([worker.connection for worker in workers], POLL_SECONDS)
            for worker in list(workers):
                worker.attend(options.hang_seconds)
                if worker.has_ended:
                    workers.remove(worker)
                    if worker.example and time.monotonic() < last_start:  # the example ended it
                        workers.append(new_worker())
    except KeyboardInterrupt:
        pass  # what was found so far is still worth printing
    finally:
        for worker in workers:
            worker.process.kill()
    for worker in workers:
        worker.keep_failure()
        if worker.example and not worker.is_compiling and worker.since < last_start < deadline <= time.monotonic():
            findings.cut_off.append((worker.example, deadline - worker.since))
    return findings


def _serve(connection, search, *arguments):
    search(lambda *message: connection.send(message), *arguments)


class _Worker:
    def __init__(self, findings, *arguments):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, far_end = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(far_end, *arguments), daemon=True)
        self.process.start()
        far_end.close()
        self.findings, self.example, self.failure = findings, None, None
        self.since, self.is_compiling, self.has_ended = time.monotonic(), False, False

    def attend(self, hang_seconds):
        try:
            while not self.has_ended and self.connection.poll():
                event, *details = self.connection.recv()
                getattr(self, event)(*details)
        except (EOFError, OSError):
            self.process.join(1)
            self.broke(f"The worker died: exit code {self.process.exitcode}")
        if self.example and not (self.has_ended or self.is_compiling) and time.monotonic() - self.since > hang_seconds:
            self.broke(f"It hung: no result in {hang_seconds:g} s")

    def keep_failure(self):
        if self.failure:
            self.findings.failures.append(self.failure)
        self.failure = None

    def started(self, example):
        self.example, self.since = example, time.monotonic()

    def compiling(self, is_compiling):
        self.is_compiling, self.since = is_compiling, time.monotonic()

    def passed(self):
        if not self.failure:  # the shrinker's attempts are not new examples
            self.findings.passed[self.example[:2]] += 1
        self.example = None

    def failed(self, message):
        self.example, self.failure = None, Failure(self.example, message)

    def shrunk(self, example, message):
        self.failure = Failure(example, message, is_shrunk=True)
        self.keep_failure()

    def broke(self, message):
        if self.example:
            self.findings.failures.append(Failure(self.example, message))
        else:
            self.findings.errors.append(message)
        self.finished()

    def finished(self):
        self.keep_failure()
        self.process.kill()
        self.has_ended = True
