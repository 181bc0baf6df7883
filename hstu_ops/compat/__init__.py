"""Functions and modules with other libraries' signatures, on this package's kernels."""

from hstu_ops.compat._stu import STU, STULayer, STULayerConfig, STUStack
from hstu_ops.compat._varlen import cuda_hstu_attn_varlen, hstu_attn_qkvpacked_func, hstu_attn_varlen_func

__all__ = [
    "STU",
    "STULayer",
    "STULayerConfig",
    "STUStack",
    "cuda_hstu_attn_varlen",
    "hstu_attn_qkvpacked_func",
    "hstu_attn_varlen_func",
]
