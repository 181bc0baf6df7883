"""Check and time every contender on one workload."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bench import check, timing
from bench.contenders import Contender, Entry, Unsupported
from bench.workloads import PASSES, Workload, make_batch

Row = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """How to measure."""

    device: str = "cuda"
    passes: tuple[str, ...] = PASSES
    repeats: int = 15
    seed: int = 0


class WrongResult(Exception):
    """A result is further from fp64 than the tolerance."""


def new_row(workload: Workload, contender: Contender, pass_name: str, **facts: object) -> Row:
    """Return one line of results. Its `status` is "ok", "skipped", "wrong", "failed" or "crashed"."""
    names = {"workload": workload.name, "contender": contender.name, "family": contender.family}
    return {**names, "role": contender.role, "pass": pass_name, **facts}


def measure(
    workload: Workload,
    contenders: list[Contender],
    settings: Settings,
    *,
    host_time: bool = False,
    announce: Callable[[str], object] = lambda name: None,
) -> list[Row]:
    """Return a row for each contender and pass. `announce` hears a contender's name before each use of it."""
    device = settings.device
    batch = make_batch(workload, device, settings.seed)
    samples = check.exact_samples(batch)
    timing.synchronize(device)
    rows: dict[tuple[str, str], Row] = {}
    calls: dict[tuple[str, str], timing.Call] = {}
    for contender in contenders:
        announce(contender.name)
        # The backward needs a right forward, so the forward is checked even where it is not timed.
        waiting = list(settings.passes)
        try:
            entry = contender.bind(batch)
            for pass_name, call, errors in _checked(entry, samples if contender.role != "yardstick" else []):
                if pass_name in waiting:
                    rows[contender.name, pass_name] = new_row(
                        workload,
                        contender,
                        pass_name,
                        status="ok",
                        errors=errors,
                        flops=round(entry.work * batch.flops(pass_name)),
                        bytes=batch.bytes(pass_name) * entry.dout.numel() // batch.dout.numel(),
                        q_bytes=entry.dout.nbytes,
                        peak_bytes=timing.peak_bytes(call, device),
                    )
                    calls[contender.name, pass_name] = call
                    waiting.remove(pass_name)
                if not waiting:
                    break
        except Exception as error:
            timing.synchronize(device)  # raises if the contender took the CUDA context with it
            status = {Unsupported: "skipped", WrongResult: "wrong"}.get(type(error), "failed")
            reason = f"{type(error).__name__}: {error}" if status == "failed" else str(error)
            for pass_name in waiting:
                rows[contender.name, pass_name] = new_row(workload, contender, pass_name, status=status, reason=reason)

    for pass_name in settings.passes:
        timed = {name: call for (name, of_pass), call in calls.items() if of_pass == pass_name}
        times = timing.time_calls(timed, device, repeats=settings.repeats, seed=settings.seed, before=announce)
        for name, ms in times.items():
            row = rows[name, pass_name]
            row["ms"] = ms
            if host_time and pass_name == "forward":
                announce(name)
                row["host_us"] = timing.host_us(timed[name], device)
                with torch.no_grad():
                    row["host_us_no_grad"] = timing.host_us(timed[name], device)
    return list(rows.values())


def _checked(entry: Entry, samples: list[check.Sample]) -> Iterator[tuple[str, timing.Call, dict[str, float]]]:
    """Yield each pass with its call and errors, once its results are right."""
    yield "forward", entry.forward, _verify({"out": entry.forward()}, samples)
    backward = functools.partial(torch.autograd.grad, entry.forward(), entry.inputs, entry.dout, retain_graph=True)
    yield "backward", backward, _verify(dict(zip(("dq", "dk", "dv"), backward(), strict=True)), samples)


def _verify(results: dict[str, torch.Tensor], samples: list[check.Sample]) -> dict[str, float]:
    if not samples:
        return {}
    errors = check.relative_errors(results, samples)
    # The allocator hands these blocks to the next contender, which must not pass by leaving them unwritten.
    with torch.inference_mode():
        for result in results.values():
            result.fill_(math.nan)
    if not all(error <= check.TOLERANCE for error in errors.values()):
        raise WrongResult("relative error " + ", ".join(f"{name} {error:.2g}" for name, error in errors.items()))
    return errors
