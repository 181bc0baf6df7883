"""The kernels that check a snapshot and its weights compile, on a machine that has no GPU."""

import os
import subprocess
import sys

import pytest
import torch

from ut.support.paths import ROOT

pytest.importorskip("triton")


def compile_both():
    """It needs a process of its own, without the interpreter."""
    from bench.offline import compiling_for
    from hstu_ops import HSTUConfig, PagedKVCache
    from hstu_ops.serving import _audit_kernels

    weights = [torch.nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.bfloat16, torch.float, torch.double)]
    snapshot = PagedKVCache(HSTUConfig(8, 1, 8, 8, 8), 1).snapshot([])
    with compiling_for("sm_90") as kernels:
        _audit_kernels.audit(snapshot[3:], 64, _audit_kernels.checksum(weights, 0), -(2**63))
    print(*(kernel.name for kernel in kernels))


def test_both_compile():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    names = subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, env=environment, text=True)
    assert names.split() == ["hstu_checksum", "hstu_audit"]


if __name__ == "__main__":
    compile_both()
