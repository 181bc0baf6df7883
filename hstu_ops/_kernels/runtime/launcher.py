"""Launch a kernel without Triton's per-call inspection of every argument, which costs more than the launch."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .target import INTERPRETED

_SCALAR_TYPES = (tl.int32, tl.int64, tl.float32)
_ON_AMD = torch.version.hip is not None


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    maxnreg: int | None = None

    def as_keywords(self) -> dict[str, int]:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return given | {"enable_fp_fusion": True}


class Launch(NamedTuple):
    kernel: Any  # the jit function
    compiled: Any
    programs: int
    operands: tuple[Any, ...]
    scalars: tuple[float, ...]


class _ThreadState(threading.local):
    launches: list[Launch] | None = None
    has_context = False


_thread = _ThreadState()


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches that this thread makes inside the block."""
    launches = _thread.launches = []
    try:
        yield launches
    finally:
        _thread.launches = None


class Launcher:
    """A kernel whose parameters are operands, then scalars, then constexprs.

    Operands are tensors, TMA descriptors, tuples or None. Scalars are annotated with their Triton type and never
    specialised, so no length or stride causes a compile. A descriptor's block shape must follow from the constexprs.
    """

    def __init__(self, jit: Callable[..., Any], function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        scalars = [p.name for p in parameters if any(p.annotation is kind for kind in _SCALAR_TYPES)]
        self.kernel = jit(function, do_not_specialize=scalars)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        device: int,
        programs: int,
        operands: tuple[Any, ...],
        scalars: tuple[float, ...],
        constants: tuple[Any, ...],
        options: Options,
    ) -> None:
        if not _thread.has_context and device >= 0:
            # A new thread has no CUDA context until it does device work, and TMA descriptors cannot be encoded without.
            torch.zeros(1, device=device)
            _thread.has_context = True
        traits: list[Any] = [device, constants, options]
        arguments = []
        reusable = not INTERPRETED and device >= 0 and torch._C._cuda_getDevice() == device
        for operand in operands:
            if isinstance(operand, Tensor):
                address = operand.data_ptr()
                traits += (operand.dtype, address % 16 == 0)
                if _ON_AMD:  # where Triton uses 32-bit offsets into smaller buffers
                    traits.append(operand.untyped_storage().nbytes() < 2**31)
                operand = address
            elif operand is None:
                traits.append(None)
            elif isinstance(operand, tuple):
                traits.append(_traits_of(operand))
            else:
                traits.append(operand.base.dtype)
            arguments.append(operand)
        key = tuple(traits)
        compiled = self._compiled.get(key) if reusable else None
        if compiled is None:
            _hash_callees_first(self.kernel)
            compiled = self.run_through_triton(device, programs, (*operands, *scalars, *constants), options)
            if reusable:
                self._compiled[key] = compiled
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            head = (programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)
            compiled.run(*head, *arguments, *scalars, *constants)
        if _thread.launches is not None:
            _thread.launches.append(Launch(self.kernel, compiled, programs, operands, scalars))

    def run_through_triton(self, device: int, programs: int, arguments: tuple[Any, ...], options: Options) -> Any:
        with torch.cuda.device(device):
            return self.kernel[(programs,)](*arguments, **options.as_keywords())


def _traits_of(member: Any) -> Any:
    """All that Triton may specialise on in a tuple. Unlike scalars, its integers cannot opt out."""
    if isinstance(member, tuple):
        return tuple(map(_traits_of, member))
    if isinstance(member, Tensor):
        return member.dtype, member.data_ptr() % 16 == 0, _ON_AMD and member.untyped_storage().nbytes() < 2**31
    return float if isinstance(member, float) else (member == 1, member % 16 == 0, -(2**31) <= member < 2**31)


def _hash_callees_first(function: Any) -> None:
    """Before Triton 3.9, a kernel's key in the disk cache depends on which of its callees other kernels have used."""
    if getattr(function, "hash", "") is None:  # a jit function that has no key yet
        for name in function.fn.__code__.co_names:
            _hash_callees_first(function.fn.__globals__.get(name))
        _ = function.cache_key


def launcher(jit: Callable[..., Any]) -> Callable[[Callable[..., None]], Launcher]:
    """Decorate a kernel's entry point, in place of `triton.jit` or `gluon.jit`."""
    return lambda function: Launcher(jit, function)
