"""SiLU and its slope, of half the score: silu(2h) = h + h * tanh(h)."""

import torch
import triton
import triton.language as tl

from hstu_ops._kernels.runtime.target import Target

# A half score at which the weight and its slope are exactly zero, in both forms.
HIDDEN = tl.constexpr(-1.0e4)


def uses_fast_tanh(target: Target, dtype: torch.dtype) -> bool:
    """NVIDIA's one-instruction tanh is accurate enough only for weights that are then rounded to 16 bits."""
    return target.vendor == "cuda" and dtype != torch.float32


@triton.jit
def silu_and_excess(half: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The fast form: the weight, and its derivative by `half` less one, which one fma applies to a gradient."""
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    # Triton's unary minus is a subtraction from zero, which would cost an instruction.
    return tl.fma(half, tanh, half), tl.fma(half, tl.fma(tanh * -1.0, tanh, 1.0), tanh)


@triton.jit
def silu_and_slope(half: tl.tensor, gain: tl.tensor, FAST_TANH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the weight, and its derivative by `half` times `gain`. The compiler drops whichever is not used."""
    if FAST_TANH:
        weight, excess = silu_and_excess(half)
        slope = excess * gain + gain
    else:
        decay = tl.exp(-2.0 * tl.abs(half))
        inverse = 2.0 / (1.0 + decay)
        gate = tl.where(half < 0, decay * inverse, inverse)
        weight = half * gate
        slope = (gate + half * (decay * inverse * inverse)) * gain
    return weight, slope
