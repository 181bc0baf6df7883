"""Triton kernels for NVIDIA GPUs from sm_80 on, AMD GPUs and Triton's interpreter."""

from .launch import backward, forward, refusal

__all__ = ["backward", "forward", "refusal"]
