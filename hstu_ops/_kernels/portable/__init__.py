"""Triton kernels for NVIDIA GPUs from sm_80 on, AMD GPUs and Triton's interpreter."""

from .plan import is_preferred, plan, refusal

__all__ = ["is_preferred", "plan", "refusal"]
