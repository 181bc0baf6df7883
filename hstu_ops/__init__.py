"""HSTU attention for PyTorch, on jagged batches."""

from hstu_ops import masks as masks
from hstu_ops._functional import Kernel, RelativeBias, cross_hstu_mha, delta_hstu_mha, hstu_mha
from hstu_ops._kernels.dispatch import record_backends
from hstu_ops._page_table import PageTable
from hstu_ops._reference import reference_cross_hstu_mha, reference_hstu_mha
from hstu_ops._schedule import Schedule, build_schedule
from hstu_ops.modules import (
    CacheFullError,
    CacheSnapshot,
    CacheStatistics,
    HSTUAttention,
    HSTUConfig,
    HSTULayer,
    HSTUStack,
    PagedKVCache,
    PositionEmbedding,
    RecencyEmbedding,
    StaleHistoryError,
    join_sequences,
    split_sequences,
    take_last,
    take_targets,
)

__version__ = "0.2.0"

__all__ = [
    "CacheFullError",
    "CacheSnapshot",
    "CacheStatistics",
    "HSTUAttention",
    "HSTUConfig",
    "HSTULayer",
    "HSTUStack",
    "Kernel",
    "PageTable",
    "PagedKVCache",
    "PositionEmbedding",
    "RecencyEmbedding",
    "RelativeBias",
    "Schedule",
    "StaleHistoryError",
    "build_schedule",
    "cross_hstu_mha",
    "delta_hstu_mha",
    "hstu_mha",
    "join_sequences",
    "record_backends",
    "reference_cross_hstu_mha",
    "reference_hstu_mha",
    "split_sequences",
    "take_last",
    "take_targets",
]
