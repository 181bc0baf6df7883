"""Measure calls: device time, host time and peak memory."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")
Call = Callable[[], object]

_FLUSH_BYTES = 256 << 20  # several times any GPU's L2
_CYCLES_PER_MS = 2_000_000  # about


def synchronize(device: torch.device | str) -> None:
    """Wait for the device's queued work."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(
    calls: Mapping[Key, Call],
    device: torch.device | str = "cuda",
    *,
    repeats: int = 15,
    seed: int = 0,
    lead_ms: int = 1,
    before: Callable[[Key], object] = lambda key: None,
) -> dict[Key, float]:
    """Return each call's median time in milliseconds, after one untimed round.

    Every round runs the calls in a new order: a call heats the card, and slows those that follow it.
    The GPU spins for `lead_ms` before each call, which must be longer than the call takes on the host.
    `before` hears of each call before it runs, outside the timed span.
    """
    on_gpu = torch.device(device).type == "cuda"
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=device) if on_gpu else None
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    rng = random.Random(seed)
    for _ in range(1 + repeats):
        for key in rng.sample(list(calls), len(calls)):
            before(key)
            samples[key].append(_wall_ms(calls[key]) if flush is None else _gpu_ms(calls[key], flush, lead_ms))
    return {key: statistics.median(times[1:]) for key, times in samples.items()}


def wall_us(
    calls: Mapping[Key, Call], device: torch.device, rounds: int, repeats: int, waits: bool = True
) -> dict[Key, float]:
    """Return the median microseconds a call, over rounds of `repeats` calls in a row, after one untimed round.

    Every round takes the contenders in a new order. With `waits`, the device's work counts too.
    """
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    rng = random.Random(0)
    for _ in range(1 + rounds):
        for key in rng.sample(list(calls), len(calls)):
            synchronize(device)
            start = time.perf_counter()
            for _ in range(repeats):
                calls[key]()
            if waits:
                synchronize(device)
            samples[key].append(1e6 * (time.perf_counter() - start) / repeats)
    return {key: statistics.median(times[1:]) for key, times in samples.items()}


def host_us(call: Call, device: torch.device | str = "cuda", *, repeats: int = 50) -> float:
    """Return the median microseconds until a call returns, without waiting for its kernels."""
    synchronize(device)
    samples = [_wall_ms(call) for _ in range(repeats)]
    synchronize(device)
    return 1e3 * statistics.median(samples)


def peak_bytes(call: Call, device: torch.device | str = "cuda") -> int | None:
    """Return the most memory that a call holds at once, its results included. PyTorch counts none on a CPU."""
    if torch.device(device).type != "cuda":
        return None
    synchronize(device)  # autograd's thread may still hold the results of a backward that has just returned
    torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_allocated(device)
    call()
    synchronize(device)
    return torch.cuda.max_memory_allocated(device) - held


def _wall_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _gpu_ms(call: Call, flush: torch.Tensor, lead_ms: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.zero_()
    # The GPU spins while the host queues the call, so that launch gaps stay out of the span.
    torch.cuda._sleep(lead_ms * _CYCLES_PER_MS)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
