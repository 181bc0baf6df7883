"""Warp-specialised Gluon kernels for sm_90."""

from .launch import backward, forward, is_faster, refusal

__all__ = ["backward", "forward", "is_faster", "refusal"]
