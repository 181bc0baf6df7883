"""Warp-specialised Gluon kernels for sm_90."""

from .plan import is_preferred, plan, refusal

__all__ = ["is_preferred", "plan", "refusal"]
