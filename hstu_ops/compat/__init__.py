"""Functions with other libraries' signatures, on this package's kernels."""

from hstu_ops.compat._varlen import cuda_hstu_attn_varlen, hstu_attn_qkvpacked_func, hstu_attn_varlen_func

__all__ = ["cuda_hstu_attn_varlen", "hstu_attn_qkvpacked_func", "hstu_attn_varlen_func"]
