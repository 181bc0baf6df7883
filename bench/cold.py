"""Time the first forward and backward call of a new process, with an empty Triton cache."""

import os
import tempfile
import time

import torch

from bench import timing
from bench.contenders import Contender, Unsupported
from bench.measure import Row, Settings, new_row
from bench.supervisor import Send, WorkerDied, messages
from bench.workloads import Workload, make_batch


def measure_cold(workload: Workload, contender: Contender, settings: Settings, timeout: float) -> Row:
    """Return a row whose `seconds` hold the import of Triton and all compiling, but not the start of CUDA."""

    def job(send: Send) -> None:
        os.environ["TRITON_CACHE_DIR"] = cache
        batch = make_batch(workload, settings.device, settings.seed)
        timing.synchronize(settings.device)
        start = time.perf_counter()
        try:
            entry = contender.bind(batch)
        except Unsupported as error:
            send("facts", {"status": "skipped", "reason": str(error)})
            return
        torch.autograd.grad(entry.forward(), entry.inputs, entry.dout)
        timing.synchronize(settings.device)
        send("facts", {"status": "ok", "seconds": time.perf_counter() - start})

    with tempfile.TemporaryDirectory() as cache:
        try:
            facts = dict(messages(job, timeout))["facts"]
        except WorkerDied as error:
            facts = {"status": "failed", "reason": str(error)}
    return new_row(workload, contender, "cold", **facts)
