"""HSTU attention for PyTorch, on jagged batches."""

from hstu_ops._dispatch import record_backends
from hstu_ops._flops import register_flop_formulas as _register_flop_formulas
from hstu_ops._functional import Kernel, RelativeBias, Schedule, build_schedule, delta_hstu_mha, hstu_mha
from hstu_ops._reference import reference_hstu_mha

__version__ = "0.1.0"

__all__ = [
    "Kernel",
    "RelativeBias",
    "Schedule",
    "build_schedule",
    "delta_hstu_mha",
    "hstu_mha",
    "record_backends",
    "reference_hstu_mha",
]

_register_flop_formulas()
