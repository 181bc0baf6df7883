"""A recorded launch, kept as the CUDA driver's own argument block, so that repeating it converts nothing."""

import ctypes
from ctypes import POINTER, byref, c_float, c_int32, c_int64, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hstu_ops._kernels.runtime.launcher import Launch

_SCALAR_TYPES: dict[str, Any] = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
_MAP_BYTES = 128  # a CUtensorMap's size, and its alignment
_MAP_DTYPES = {torch.float16: 6, torch.bfloat16: 9}
_L2_PROMOTION_128B = 2
_SCRATCH_POINTERS = 2  # Triton appends them to every kernel; ours use neither


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("programs", c_uint),
        ("other_grid", c_uint * 2),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@cache
def cuda() -> ctypes.CDLL:
    """The driver. Its functions return 0 on success."""
    library = ctypes.CDLL("libcuda.so.1")
    library.cuTensorMapReplaceAddress.argtypes = (c_void_p, c_void_p)
    library.cuLaunchKernelEx.argtypes = (POINTER(_Config), c_void_p, c_void_p, c_void_p)
    return library


class PackedLaunch:
    """Set `config`'s fields, the `value` of `arguments` and the addresses in `maps`, then call `run`."""

    def __init__(self, launch: Launch) -> None:
        compiled, parameters = launch.compiled, launch.kernel.params
        self.arguments: dict[str, Any] = {}
        self.maps: dict[str, int] = {}
        self._kept: list[Any] = [compiled]
        layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        addresses = []
        for parameter, operand in zip(parameters, launch.operands, strict=False):
            if isinstance(operand, Tensor):
                addresses.append(self._add(parameter.name, c_uint64(operand.data_ptr())))
            elif operand is not None:
                addresses.append(self._add_map(parameter.name, operand, next(layouts)))
                # A descriptor's shape and strides follow it.
                addresses += [self._keep(c_int32(size)) for size in operand.shape]
                addresses += [self._keep(c_int64(stride)) for stride in operand.strides]
        for parameter, scalar in zip(parameters[len(launch.operands) :], launch.scalars, strict=False):
            addresses.append(self._add(parameter.name, _SCALAR_TYPES[parameter.annotation_type](scalar)))
        addresses += [self._keep(c_uint64(0))] * _SCRATCH_POINTERS

        block = (32 * compiled.metadata.num_warps, 1, 1)
        self.config = _Config(launch.programs, (1, 1), block, compiled.metadata.shared)
        pointers = self._keep((c_void_p * len(addresses))(*addresses))
        self._call = (byref(self.config), c_void_p(compiled.function), c_void_p(pointers), None)
        self._launch = cuda().cuLaunchKernelEx

    def run(self, stream: int) -> int:
        self.config.stream = stream
        return self._launch(*self._call)

    def _keep(self, value: Any) -> int:
        self._kept.append(value)
        return ctypes.addressof(value)

    def _add(self, name: str, value: Any) -> int:
        self.arguments[name] = value
        return ctypes.addressof(value)

    def _add_map(self, name: str, descriptor: Any, layout: dict[str, Any]) -> int:
        base, rank = descriptor.base, len(descriptor.shape)
        address = self.maps[name] = (
            -(-self._keep(ctypes.create_string_buffer(2 * _MAP_BYTES)) // _MAP_BYTES) * _MAP_BYTES
        )
        # The driver lists axes from the innermost, and leaves out that one's stride.
        shape = (c_uint64 * rank)(*descriptor.shape[::-1])
        strides = (c_uint64 * rank)(*(stride * base.element_size() for stride in descriptor.strides[-2::-1]))
        box, steps = (c_uint * rank)(*layout["block_size"][::-1]), (c_uint * rank)(*[1] * rank)
        head = (c_void_p(address), _MAP_DTYPES[base.dtype], rank, c_void_p(base.data_ptr()))
        error = cuda().cuTensorMapEncodeTiled(
            *head, shape, strides, box, steps, 0, layout["swizzle"], _L2_PROMOTION_128B, 0
        )
        if error:
            raise RuntimeError(f"the CUDA driver refused a TMA descriptor for {name}, with error {error}")
        return address
