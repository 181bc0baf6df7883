"""Two small kernels tell whether Triton works on a device, and whether a direct launch does what Triton's does."""

import os
import subprocess
from typing import Any

import torch
import triton
import triton.language as tl
from triton.errors import TritonError

from hstu_ops._kernels.registry import warn_once
from hstu_ops._kernels.signature import Spec
from hstu_ops._private_apis import triton as internals
from hstu_ops._private_apis.pytorch import current_cuda_stream

from .arguments import Given, Region, allocate_regions
from .descriptor import coordinates, describe
from .driver import MISMATCHES, Mismatch
from .launcher import CompileOptions, Launch, kernel
from .target import target_of

_PROGRAMS = 3
_SIDE = tl.constexpr(32)

_trusted: dict[int, bool] = {}


@kernel(triton.jit)
def hstu_probe(
    out: tl.tensor,
    absent: tl.tensor,
    members: tl.tuple,
    rows: tl.tensor,
    narrow: tl.int32,
    wide: tl.int64,
    real: tl.float32,
    TMA: tl.constexpr,
) -> None:
    """Writes a tile for each program that depends on every kind of argument that the other kernels take."""
    index = tl.arange(0, _SIDE)[:, None] * _SIDE + tl.arange(0, _SIDE)[None, :]
    if TMA:
        tile = rows.load(coordinates(0, _SIDE, 0, 0)).reshape(_SIDE, _SIDE)
    else:
        tile = tl.load(rows + index)
    nested = members[0] + members[1] * members[2] + members[3] * members[4][0] + tl.load(members[5])
    total = tile * real + narrow + wide // 2**32 + nested + tl.num_programs(0)
    tl.store(out + tl.program_id(0) * _SIDE * _SIDE + index, total)


def covers_tma(device_index: int) -> bool:
    """On later GPUs, Triton patches each descriptor to avoid a fault of the driver, so there it launches them."""
    return target_of(torch.device("cuda", device_index)).capability == 90 and internals.VERSION >= (3, 5)


def _bind(device: torch.device) -> Launch:
    side = _SIDE.value
    bound: dict[str, Any] = {"absent": None, "wide": 5 << 32}
    bound["members"] = 1, 48, 7, 0.25, (Given("member"), ()), Region("word", torch.int32)
    bound["TMA"] = covers_tma(device.index or 0)
    if bound["TMA"]:
        spec = Spec(torch.float16, device, (None, 1, side)).packed()
        bound["rows"] = describe(internals.TensorDescriptor, "rows", spec, side, side)
    return hstu_probe.bind(device, CompileOptions(), bound)


def _inputs(device: torch.device, seed: int) -> dict[str, Any]:
    size = _SIDE.value**2
    given: dict[str, Any] = {"narrow": 100 * seed, "real": 0.5 + seed, "member": 3 + 2 * seed}
    given["out"] = torch.zeros(_PROGRAMS * size, dtype=torch.float32, device=device)
    given["rows"] = torch.arange(seed, seed + size, dtype=torch.float16, device=device)
    allocate_regions(given, given["out"], {"word": 4})
    given["scratch"].zero_()[:1].fill_(seed)
    return given


@triton.jit
def _hstu_assembler_probe(out: tl.tensor) -> None:
    tl.store(out, 0)


def obstacle_on(device: torch.device) -> str | None:
    """Why Triton cannot run kernels on this device, or None if it can."""
    if internals.INTERPRETER_CAME_LATE:
        return "TRITON_INTERPRET was set after Triton was imported: set it before importing hstu_ops"
    if internals.INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and Triton needs a GPU (or TRITON_INTERPRET=1 for the CPU)"
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and major < 8:
        return f"the GPU is sm_{major}{minor}, and the kernels need sm_80 or newer"
    try:
        # With no tensor and no launch, as a tracer or a CUDA graph may be watching.
        with torch.cuda.device(device):
            _hstu_assembler_probe.warmup(torch.int32, grid=(1,))
    except (TritonError, RuntimeError, AssertionError, OSError, ImportError, subprocess.SubprocessError) as error:
        return _explain(error, f"sm_{major}{minor}")
    return None


def _explain(error: Exception, gpu: str) -> str:
    cause = " ".join(str(error).split())[:300]
    if type(error).__name__ == "PTXASError":
        return f"the assembler of Triton {triton.__version__} cannot build for {gpu}; a newer Triton may ({cause})"
    return f"Triton cannot build kernels here; it needs a C compiler, Python.h and a writable cache folder ({cause})"


def trusts_direct_launches(device_index: int) -> bool:
    """Decided once for each device, by the first launch that no CUDA graph is capturing."""
    if device_index not in _trusted:
        oldest, newest = internals.KNOWN_LAUNCHERS
        if internals.INTERPRETED or torch.version.hip or os.environ.get("HSTU_OPS_DIRECT_LAUNCH") == "0":
            _trusted[device_index] = False
        elif not oldest <= internals.VERSION <= newest:
            distrust_direct_launches(device_index, "this release is not one that hstu_ops knows")
        else:
            with torch.cuda.device(device_index):
                if torch.cuda.is_current_stream_capturing():
                    return False
                try:
                    _compare_launches(torch.device("cuda", device_index))
                    _trusted.setdefault(device_index, True)
                except (*MISMATCHES, TritonError) as mismatch:
                    distrust_direct_launches(device_index, str(mismatch))
    return _trusted[device_index]


def distrust_direct_launches(device_index: int, cause: str) -> None:
    _trusted[device_index] = False
    warn_once(f"launching through Triton {triton.__version__}, which takes more time on the host, because {cause}")


def _compare_launches(device: torch.device) -> None:
    """Pack a launch for some arguments, and run it on others beside Triton's own."""
    launch, first, second, third = _bind(device), _inputs(device, 0), _inputs(device, 1), _inputs(device, 1)
    tensors, direct = launch.pack(launch.through_triton(_PROGRAMS, first), first)
    launch.through_triton(_PROGRAMS, second)
    addresses = [third[name].data_ptr() for name in tensors]
    if error := direct.run(_PROGRAMS, current_cuda_stream(device.index), addresses, direct.numbers_of(third)):
        raise Mismatch(f"the driver refused a direct launch, with error {error}")
    # An event, since a program that has made syncs an error should not fail on this one.
    differs = (second["out"] != third["out"]).any().to("cpu", non_blocking=True)
    torch.cuda.current_stream(device).record_event().synchronize()
    if differs:
        raise Mismatch("a direct launch gave another result than Triton's own")
