"""What the backends are handed: one checked attention call, as plain frozen data."""

from typing import NamedTuple

from torch import Tensor

# The kernels count rows in 32 bits, and a ragged TMA descriptor spans this many.
MAX_ROWS = 2**30

SCHEDULE_TILE = 128
SCHEDULE_FIELDS = 8


class Pages(NamedTuple):
    """A page table. With one, k and v are [pages, page_size, heads, dim], and q holds delta rows.

    Row j of sequence b is row j % page_size of page `page_ids[page_offsets[b] + j // page_size]`. `seq_offsets` then
    gives only the lengths, and where each sequence lies in `key_times`; it ends within len(page_ids) * page_size.
    """

    page_ids: Tensor
    page_offsets: Tensor


class Batch(NamedTuple):
    """Where the sequences lie. Index tensors are contiguous, int32 or int64, and on q's device."""

    seq_offsets: Tensor
    num_targets: Tensor | None = None
    contextual_seq_len: int = 0
    context_lens: Tensor | None = None  # one per sequence; replaces contextual_seq_len
    delta_offsets: Tensor | None = None  # set when q holds only each sequence's last rows
    pages: Pages | None = None


class Mask(NamedTuple):
    """Who sees whom inside a sequence. Lengths are at most MAX_ROWS."""

    causal: bool = True
    max_attn_len: int = 0
    min_full_attn_seq_len: int = 0
    global_prefix_len: int = 0
    target_group_size: int = 1


class Score(NamedTuple):
    """Optional terms on each query-key pair."""

    position_bias: Tensor | None = None
    time_bias: Tensor | None = None
    key_times: Tensor | None = None
    query_times: Tensor | None = None  # one per row of q; set whenever time_bias is
    attn_bias: Tensor | None = None
    attn_mask: Tensor | None = None
    dropout_pr: float = 0.0
    dropout_seed: Tensor | None = None  # two int32 words on q's device; set whenever dropout_pr > 0


class Call(NamedTuple):
    """The inputs of one forward or backward pass. q, k, v and attn_scale have any strides."""

    q: Tensor
    k: Tensor
    v: Tensor
    alpha: float
    max_seq_len: int
    attn_scale: Tensor | None
    batch: Batch
    mask: Mask
    score: Score | None = None
    schedule: Tensor | None = None  # built earlier for this batch; None lets the backend build its own
    enable_tma: bool | None = None
    deterministic: bool = False


class Grads(NamedTuple):
    """Where a backward pass writes.

    dq, dk and dv are uninitialised, with a last stride of 1, and every row is written. The others are zeroed,
    contiguous accumulators of their inputs' shapes, fp32 (fp64 for fp64 inputs), or None when not wanted.
    """

    dq: Tensor
    dk: Tensor
    dv: Tensor
    position_bias: Tensor | None = None
    time_bias: Tensor | None = None
    attn_bias: Tensor | None = None


def schedule_shape(query_rows: int, sequences: int) -> tuple[int, int]:
    """Shape of the int32 tile table: a header, then room for every tile that any offsets could need."""
    return query_rows // SCHEDULE_TILE + sequences + 3, SCHEDULE_FIELDS
