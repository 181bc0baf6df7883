"""The device that the tests run on, and the backends that it has."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest
import torch

ON_GPU = torch.cuda.is_available()
ON_HOPPER = ON_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@dataclass(frozen=True)
class Backend:
    name: str
    kernel: str
    enable_tma: bool | None = None

    def __str__(self):
        return self.name

    @property
    def keywords(self):
        return {"kernel": self.kernel, "enable_tma": self.enable_tma}

    @property
    def is_interpreted(self):
        return self.kernel == "triton" and not ON_GPU

    def serves(self, variant):
        if self.kernel == "hopper":
            whole_dims = variant.qk_dim % 8 == 0 and variant.v_dim % 8 == 0
            return variant.dtype.itemsize == 2 and whole_dims
        if self.enable_tma and not variant.is_aligned:  # it would only repeat the pointer loads
            return False
        return self.kernel == "pytorch" or variant.dtype != torch.float64

    def adapt(self, variant):
        """The variant itself, but in fp16 where the interpreter would get bf16 arithmetic wrong."""
        if self.is_interpreted and variant.dtype == torch.bfloat16:
            return replace(variant, dtype=torch.float16)
        return variant


PYTORCH = Backend("pytorch", "pytorch")
POINTERS = Backend("triton_pointers", "triton", enable_tma=False)
TMA = Backend("triton_tma", "triton", enable_tma=True)
HOPPER = Backend("hopper", "hopper")


def _triton_has_gluon():
    major, minor = pytest.importorskip("triton").__version__.split(".")[:2]
    return (int(major), int(minor)) >= (3, 6)


PORTABLE = [POINTERS, TMA] if find_spec("triton") else []
KERNELS = [*PORTABLE, HOPPER] if PORTABLE and ON_HOPPER and _triton_has_gluon() else PORTABLE
BACKENDS = [PYTORCH, *KERNELS]


def on_backends(backends):
    return pytest.mark.parametrize("backend", backends, ids=str)


def on_variants(variants, backends=BACKENDS):
    """Runs a test for each pair of a variant and a backend that serves it."""
    pairs = [(backend, backend.adapt(each)) for each in variants for backend in backends if backend.serves(each)]
    return pytest.mark.parametrize(("backend", "variant"), pairs, ids=str)
