"""Functions with other libraries' signatures, on this package's kernels."""

from hstu_ops.compat._varlen import hstu_attn_varlen_func

__all__ = ["hstu_attn_varlen_func"]
