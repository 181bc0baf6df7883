"""The layer's row kernels compile for each kind of GPU, on a machine that has none."""

import os
import subprocess
import sys

import pytest
import torch

from ut.support.paths import ROOT

# Each target takes another kind of layer: its width, norm groups, dtype and whether it has dropout.
LAYERS = {
    "sm_80": (50, 2, torch.float32, False),
    "sm_90": (512, 1, torch.bfloat16, True),
}
if not pytest.importorskip("triton").__version__.startswith("3.4"):  # which needs ROCm's own linker
    LAYERS["gfx942"] = (512, 4, torch.float16, True)


def compile_for_every_target():
    """Turns launches into compiles, so it needs a process of its own, without the interpreter."""
    from bench.offline import compiling_for
    from hstu_ops._kernels.rowwise import plan as rowwise
    from hstu_ops._kernels.rowwise.operands import Form, Weights

    for target, (width, groups, dtype, drops) in LAYERS.items():
        x = torch.zeros(64, width, dtype=dtype)
        weights = Weights(*[x[0]] * len(Weights._fields))
        weights = weights._replace(output_weight=x.new_zeros(3 * width, 1))
        form = Form(groups, groups, 0.1, torch.tensor([1]) if drops else None)
        dresidual = x
        if target == "sm_80":  # with its switches off their defaults
            weights, dresidual = Weights(None, None, x, None, None, None, x.new_zeros(width, 1)), None
            form = form._replace(gating="product")
        with compiling_for(target) as kernels:
            rowwise.normalize_backward(rowwise.normalize(x, weights, form), dresidual, x, weights, form)
            gated = rowwise.apply_gate(x, x, weights, form)
            rowwise.gate_backward(gated, x, x, x, weights, form)
        print(*(kernel.metadata.shared for kernel in kernels))


def test_the_row_kernels_compile_and_fit():
    options = {"cwd": ROOT, "env": os.environ | {"TRITON_INTERPRET": "0"}}
    shared_bytes = subprocess.check_output([sys.executable, "-m", __name__], **options).split()
    assert len(shared_bytes) == 4 * len(LAYERS)
    assert max(map(int, shared_bytes)) <= 48 << 10


if __name__ == "__main__":
    compile_for_every_target()
