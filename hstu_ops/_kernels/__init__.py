"""The implementations of a call, and how to import them without importing Triton before it is needed."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Protocol, cast

import torch
from torch import Tensor

from hstu_ops._call import Batch, Call, Grads

_MODULES = {"pytorch": "pytorch", "triton": "portable", "hopper": "hopper"}


class Backend(Protocol):
    """What each backend module offers. It is only handed calls that have rows, heads and sequences."""

    def refusal(self, call: Call, backward: bool) -> str | None:
        """Why it cannot serve this pass, or None if it can."""

    def forward(self, call: Call) -> Tensor:
        """A new contiguous [q rows, heads, v_dim] tensor."""

    def backward(self, call: Call, dout: Tensor, grads: Grads) -> None:
        """Fill `grads`. `dout` has any strides."""


class SpecialisedBackend(Backend, Protocol):
    """A backend that beats the portable kernels on some calls only."""

    def is_faster(self, call: Call, backward: bool) -> bool: ...

    def record_forward(self, call: Call) -> tuple[Tensor, Callable[..., Tensor | None] | None]:
        """The result, and what repeats its launches, if anything can."""


@functools.cache
def load(kernel: str) -> Backend | str:
    """The backend of that kernel name, or why it cannot be imported."""
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{_MODULES[kernel]}"))
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and importlib.util.find_spec("triton") is None
        return "Triton is not installed" if is_missing else str(error)


@functools.cache
def _import_schedule_builder() -> Callable[[Batch, int, int], Tensor] | None:
    return None if isinstance(load("triton"), str) else importlib.import_module(f"{__name__}.schedule.table").build


def schedule_builder(device: torch.device) -> Callable[[Batch, int, int], Tensor] | None:
    """What builds a tile table from a batch and its query and key rows; None where no kernel can run."""
    if device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0")):
        return _import_schedule_builder()
    return None
