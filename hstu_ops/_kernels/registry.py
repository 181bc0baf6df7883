"""The backends in order of preference, and which of them serves a call, or why none does."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch

from hstu_ops._call import Call
from hstu_ops._private_apis.pytorch import constant_for_compiler

from .signature import Signature

KERNELS = ("auto", "pytorch", "triton", "hopper")
_MODULES = {"hopper": "hopper", "triton": "portable", "pytorch": "pytorch"}

# Takes a call and its output or `Grads`, and fills them. It is only handed calls that have rows, heads and sequences.
Plan = Callable[[Call, Any], None]

_warned: set[str] = set()


class Backend(Protocol):
    """What each backend's package offers."""

    def refusal(self, signature: Signature) -> str | None:
        """Why it cannot serve this pass, or None if it can."""

    def is_preferred(self, signature: Signature) -> bool:
        """Whether it is faster than the backends after it."""

    def plan(self, signature: Signature) -> Plan: ...


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"hstu_ops: {message}", stacklevel=2)


@functools.cache
def load(kernel: str) -> Backend | str:
    """The backend of that name, or why it cannot be imported."""
    try:
        return cast(Backend, importlib.import_module(f"{__package__}.{_MODULES[kernel]}"))
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and importlib.util.find_spec("triton") is None
        return "Triton is not installed" if is_missing else str(error)


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    """Why no Triton kernel can run on this device, or None if they can."""
    if isinstance(reason := load("triton"), str):
        return reason
    from .runtime.probe import obstacle_on

    return obstacle_on(device)


@constant_for_compiler
def runs_on_triton(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a layer's row steps do. Where this says no on a GPU, the attention warns or raises for the same cause."""
    if kernel == "pytorch" or dtype is torch.float64 or (kernel == "auto" and device.type != "cuda"):
        return False
    # A named kernel keeps the fused op on any device, so that it can be exported from one and run on another.
    return not isinstance(load("triton"), str) if kernel != "auto" else device_refusal(device) is None


def _refusal(name: str, signature: Signature) -> str | None:
    backend = load(name)
    if isinstance(backend, str):
        return backend
    return (None if name == "pytorch" else device_refusal(signature.call.q.device)) or backend.refusal(signature)


def refuse(kernel: str, backward: bool, reason: str) -> ValueError:
    return ValueError(f"kernel={kernel!r} cannot run this {'backward' if backward else 'forward'} pass: {reason}")


def _is_hopper(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


def _fastest(signature: Signature) -> str:
    q = signature.call.q
    if q.device.type == "cpu":
        return "pytorch"
    if q.device.type != "cuda":
        warn_once(f"using the much slower PyTorch path: there are no kernels for {q.device.type} devices")
        return "pytorch"
    if _is_hopper(q.device) and signature.call.enable_tma is not False and device_refusal(q.device) is None:
        if isinstance(hopper := load("hopper"), str):
            warn_once(f"using the portable Triton kernels, as the Hopper kernels are unavailable: {hopper}")
        elif hopper.refusal(signature) is None and hopper.is_preferred(signature):
            return "hopper"
    if (reason := _refusal("triton", signature)) is None:
        return "triton"
    if q.dtype is not torch.float64:
        warn_once(f"using the much slower PyTorch path: {reason}")
    return "pytorch"


def choose(signature: Signature) -> tuple[str, Backend]:
    """The name and the backend that serve these calls."""
    name = signature.call.backend
    if name not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, got {name!r}")
    if name == "auto":
        name = _fastest(signature)
    if (reason := _refusal(name, signature)) is not None:
        raise refuse(name, signature.grads is not None, reason)
    return name, cast(Backend, load(name))
