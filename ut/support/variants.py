"""The properties of a call that select a compiled kernel.

Each variant costs seconds of compiling on each backend, so the GPU tests share this fixed set.
"""

from dataclasses import dataclass, replace

import torch
from torch import bfloat16, float16, float32, int32

from ut.support.backends import ON_GPU

MASKS = ("causal", "window", "groups")  # each allows what the one before it does. "cross" has none.
SCALES = (None, "scalar", "rows")
LAYOUTS = ("packed", "fused", "heads_first", "misaligned", "dims_first")
SCORE_TERMS = ("position", "time", "attn_bias", "attn_mask")


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    masks: str = "causal"
    scale: str | None = None
    layout: str = "packed"
    index_dtype: torch.dtype = torch.int64
    queries_per_key: int = 1
    context_per_sequence: bool = False
    score_terms: tuple[str, ...] = ()
    gpu_only: bool = False  # too slow for the interpreter
    ranges: int = 0  # for each row of `key_ranges`

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        parts = [dtype, f"{self.qk_dim}x{self.v_dim}", self.masks, self.scale, self.layout, *self.score_terms]
        parts += [f"{self.ranges}ranges"] * bool(self.ranges)
        return "-".join(part for part in parts if part not in (None, "packed"))

    @property
    def obstacle(self):
        return "needs a GPU" if self.gpu_only and not ON_GPU else None

    @property
    def is_cross(self):
        return self.masks == "cross"

    @property
    def is_aligned(self):
        """Whether TMA can read q, k and v in place."""
        whole_dims = all(dim * self.dtype.itemsize % 16 == 0 for dim in (self.qk_dim, self.v_dim))
        return whole_dims and self.layout not in ("misaligned", "dims_first")


CAUSAL = Variant(bfloat16, 128, 128, layout="fused", index_dtype=int32)
WINDOW = Variant(bfloat16, 128, 128, "window")
NARROW_WINDOW = Variant(bfloat16, 16, 16, "window")
NARROW_CAUSAL = Variant(bfloat16, 16, 32)
HALF_CAUSAL = Variant(float16, 64, 64)
HALF_WINDOW = Variant(float16, 64, 64, "window", layout="heads_first", index_dtype=int32)
HALF_GROUPS = Variant(float16, 64, 64, "groups", context_per_sequence=True)
ROW_SCALED = Variant(float16, 32, 64, "window", "rows")
WIDEST = Variant(bfloat16, 256, 256, "groups", "scalar", queries_per_key=2)
PAPER_DIMS = Variant(float32, 25, 50, "groups", "rows", "fused", queries_per_key=3)
SINGLE = Variant(float32, 64, 32)
MISALIGNED = Variant(float16, 8, 200, "causal", "scalar", "misaligned")

VARIANTS = [
    WIDEST,
    CAUSAL,
    WINDOW,
    NARROW_WINDOW,
    NARROW_CAUSAL,
    HALF_CAUSAL,
    HALF_WINDOW,
    HALF_GROUPS,
    ROW_SCALED,
    PAPER_DIMS,
    SINGLE,
    MISALIGNED,
    Variant(bfloat16, 192, 72, "window", "rows", "dims_first"),
    Variant(float16, 1, 1, "window"),
    Variant(torch.float64, 7, 5, "groups", "rows"),
]

RELATIVE = Variant(torch.bfloat16, 64, 64, score_terms=("position", "time"))
DENSE_BIAS = replace(HALF_CAUSAL, score_terms=("attn_bias",))
EVERY_TERM = replace(PAPER_DIMS, score_terms=SCORE_TERMS)
EVERY_TERM_IN_HALF = replace(EVERY_TERM, dtype=torch.float16, qk_dim=128, v_dim=72, queries_per_key=2)
WITH_EVERY_TERM = [EVERY_TERM, replace(EVERY_TERM_IN_HALF, gpu_only=True)]  # the Hopper kernels take no fp32
BUCKET_WIDTH = 0.301

ONE_RANGE = replace(WINDOW, ranges=1)
THREE_RANGES = replace(HALF_GROUPS, ranges=3)
EIGHT_RANGES = Variant(bfloat16, 32, 32, index_dtype=int32, score_terms=("position", "time"), ranges=8)
WITH_RANGES = [ONE_RANGE, THREE_RANGES, EIGHT_RANGES]

CROSS = Variant(bfloat16, 128, 128, "cross", index_dtype=int32)
CROSS_WITH_EVERY_TERM = Variant(
    bfloat16, 64, 32, "cross", "rows", queries_per_key=2, score_terms=SCORE_TERMS[1:], ranges=2
)
CROSSED = [CROSS, CROSS_WITH_EVERY_TERM]

# Those that the tests compile for paged keys and FBGEMM's fields, and for delta queries.
PAGED = [CAUSAL, HALF_GROUPS, THREE_RANGES]
PAGE_SIZES = {"causal": 64, "groups": 16}  # by their masks
DELTA_WITH_BACKWARD = [*PAGED, *WITH_EVERY_TERM]
DELTA_FORWARD_ONLY = [ROW_SCALED, WIDEST]
