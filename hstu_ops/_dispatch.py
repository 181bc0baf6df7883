"""Picks the backend for a pass and runs it, or says why none fits."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from hstu_ops import _kernels, _replay
from hstu_ops._call import Batch, Call, Grads, schedule_shape
from hstu_ops._checks import key_rows_of
from hstu_ops._kernels import Backend, SpecialisedBackend

KERNELS = ("auto", "pytorch", "triton", "hopper")

_warned: set[str] = set()
# Not thread-local: autograd runs a GPU backward on a thread of its own.
_records: dict[int, list[tuple[str, str]]] = {}


@contextlib.contextmanager
def record_backends() -> Iterator[list[tuple[str, str]]]:
    """Collect a pair such as `("forward", "hopper")` for each pass that any thread runs inside the block."""
    record: list[tuple[str, str]] = []
    _records[id(record)] = record
    try:
        yield record
    finally:
        del _records[id(record)]


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"hstu_ops: {message}", stacklevel=2)


@functools.cache
def _hopper_for(device_index: int) -> SpecialisedBackend | None:
    if torch.version.hip is not None or torch.cuda.get_device_capability(device_index) != (9, 0):
        return None
    hopper = _kernels.load("hopper")
    if not isinstance(hopper, str):
        return cast(SpecialisedBackend, hopper)
    if not isinstance(_kernels.load("triton"), str):
        _warn_once(f"using the portable Triton kernels, as the Hopper kernels are unavailable: {hopper}")
    return None


def _named(kernel: str, call: Call, backward: bool) -> Backend:
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, got {kernel!r}")
    backend = _kernels.load(kernel)
    if isinstance(backend, str):
        reason: str | None = backend
    elif kernel == "hopper" and call.enable_tma is False:
        reason = "it always uses TMA, and enable_tma is False"
    elif (reason := backend.refusal(call, backward)) is None:
        return backend
    raise ValueError(f"kernel={kernel!r} cannot run this {'backward' if backward else 'forward'} pass: {reason}")


def _fastest(call: Call, backward: bool) -> tuple[str, Backend]:
    q = call.q
    if q.is_cuda:
        hopper = None if call.enable_tma is False else _hopper_for(q.get_device())
        if hopper is not None and hopper.refusal(call, backward) is None and hopper.is_faster(call, backward):
            return "hopper", hopper
        portable = _kernels.load("triton")
        if isinstance(portable, str):
            reason: str | None = portable
        elif (reason := portable.refusal(call, backward)) is None:
            return "triton", portable
        if q.dtype is not torch.float64:
            _warn_once(f"using the much slower PyTorch path: {reason}")
    elif not q.is_cpu:
        _warn_once(f"using the much slower PyTorch path: there are no kernels for {q.device.type} devices")
    return "pytorch", _named("pytorch", call, backward)


def _select(call: Call, kernel: str, backward: bool) -> Backend:
    if kernel == "auto":
        kernel, backend = _fastest(call, backward)
    else:
        backend = _named(kernel, call, backward)
    if _records:
        for record in list(_records.values()):
            record.append(("backward" if backward else "forward", kernel))
    return backend


def _has_work(call: Call) -> bool:
    has_keys = call.k.numel() > 0 and (call.batch.pages is None or key_rows_of(call) > 0)
    return has_keys and call.q.numel() > 0 and call.batch.seq_offsets.numel() > 1


def _fill_without_work(call: Call, result: Tensor) -> Tensor:
    """Zeros, as every row is padding; or NaN, if delta rows claim to end sequences that have no rows."""
    result.zero_()
    delta_offsets = call.batch.delta_offsets
    if delta_offsets is not None and 0 in (call.k.shape[0], key_rows_of(call)):
        result.masked_fill_(delta_offsets.diff().any(), torch.nan)
    return result


def forward(call: Call, kernel: str) -> Tensor:
    if _has_work(call):
        return _select(call, kernel, False).forward(call)
    return _fill_without_work(call, call.q.new_empty(*call.q.shape[:2], call.v.shape[-1]))


def is_observed() -> bool:
    return bool(_records)


def forward_and_remember(call: Call, kernel: str, key: tuple[Any, ...]) -> Tensor:
    """As `forward`, for a call that `_replay` may repeat under this signature."""
    if not _has_work(call):
        return forward(call, kernel)
    backend = _select(call, kernel, False)
    if not hasattr(backend, "record_forward"):
        return backend.forward(call)
    out, replay = cast(SpecialisedBackend, backend).record_forward(call)
    if replay is not None:
        _replay.remember(key, replay)
    return out


def backward(call: Call, kernel: str, dout: Tensor, grads: Grads) -> None:
    if _has_work(call):
        _select(call, kernel, True).backward(call, dout, grads)
    else:
        for grad in grads[:3]:
            _fill_without_work(call, grad)


def build_schedule(batch: Batch, rows: int) -> Tensor:
    """The tile table, or zeros of its shape where no kernel would read it."""
    offsets = batch.seq_offsets
    sequences = offsets.numel() - 1
    build = _kernels.schedule_builder(offsets.device) if rows and sequences else None
    if build is None:
        return offsets.new_zeros(schedule_shape(rows, sequences), dtype=torch.int32)
    return build(batch, rows, rows)
