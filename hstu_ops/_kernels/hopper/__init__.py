"""Warp-specialised Gluon kernels for sm_90."""

from .launch import backward, forward, is_faster, refusal
from .replay import record_forward

__all__ = ["backward", "forward", "is_faster", "record_forward", "refusal"]
