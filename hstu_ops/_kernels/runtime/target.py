"""What a device offers the kernels."""

from functools import cache
from typing import NamedTuple

import torch
import triton

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
INTERPRETED: bool = triton.knobs.runtime.interpret


class Target(NamedTuple):
    vendor: str  # "cuda", "hip" or "interpreter"
    capability: int  # 90 for sm_90; 0 unless the vendor is "cuda"
    shared_bytes: int
    processors: int


def target_of(device: torch.device) -> Target | None:
    """Describe the device, or return None where Triton cannot run."""
    return _describe(device)


@cache
def _describe(device: torch.device) -> Target | None:
    if INTERPRETED:
        return Target("interpreter", 0, 0, 4) if device.type in ("cpu", "cuda") else None
    if device.type != "cuda":
        return None
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    vendor = "hip" if torch.version.hip else "cuda"
    return Target(vendor, major * 10 + minor, limits["max_shared_mem"], limits["multiprocessor_count"])
