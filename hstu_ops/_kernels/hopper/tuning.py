"""How each head width uses shared memory. `python -m bench.tune --backends hopper` checks and times the choices."""

from typing import NamedTuple

from hstu_ops._call import Call, Grads, dense_terms, has_ranges, has_terms


class Config(NamedTuple):
    """Fields of `Traits`."""

    block_n: int
    held_stages: int
    stream_stages: int
    ctas_per_sm: int
    converter_registers: int = 0


# At width 64 the tanh takes as long as the matmuls, and it takes four consumers on an SM to keep both busy.
_FORWARD = {64: Config(64, 2, 9, 2), 128: Config(64, 3, 8, 1), 256: Config(64, 1, 5, 1)}
# Larger blocks wait on fewer barriers, and waste more on the diagonal.
_LONG_FORWARD = _FORWARD | {128: Config(128, 2, 5, 1)}
# The backward streams and holds through the same descriptors, so its block_n is always 64.
_BACKWARD = {64: Config(64, 4, 16, 1), 128: Config(64, 4, 6, 1), 256: Config(64, 2, 3, 1)}
_SCORING_FORWARD = _FORWARD | {64: Config(64, 4, 16, 1)}
# A converter holds a whole 8-bit tile in its registers, and leaves the consumers fewer.
_E4M3 = {64: Config(64, 4, 16, 1, 48), 128: Config(64, 3, 10, 1, 56), 256: Config(64, 1, 6, 1, 56)}
_PLAIN_E4M3 = _E4M3 | {64: Config(64, 2, 10, 2, 40)}
_LONG_E4M3 = Config(128, 2, 6, 1, 72)
_INT8 = _E4M3 | {128: Config(64, 2, 10, 1, 56), 256: Config(64, 1, 5, 1, 56)}
# Each tile costs the converter a fixed time, so blocks are large whatever the length.
_PLAIN_INT8 = _INT8 | {64: Config(128, 2, 12, 1, 72), 128: Config(128, 2, 5, 1, 72)}


def config_for(backward: bool, width: int, is_long: bool) -> Config:
    return (_BACKWARD if backward else _LONG_FORWARD if is_long else _FORWARD)[width]


def scoring_config_for(backward: bool, width: int) -> Config:
    """Terms on the score need registers, so blocks are short and an SM has one program."""
    return (_BACKWARD if backward else _SCORING_FORWARD)[width]


def eight_bit_config_for(call: Call, width: int, is_long: bool) -> Config:
    """Key ranges have lists of short blocks. They, pages and terms all need more registers."""
    if call.k_scale is not None:
        return (_INT8 if has_terms(call) or has_ranges(call) else _PLAIN_INT8)[width]
    if width == 128 and is_long:
        return _LONG_E4M3
    return (_E4M3 if has_ranges(call) or call.page_ids is not None else _PLAIN_E4M3)[width]


def hands_off_faster(width: int) -> bool:
    """For long sequences. At width 64, storing and loading the scores' gradients costs more than finding them again."""
    return width > 64


def scores_faster(call: Call, grads: Grads | None, width: int) -> bool:
    """Than the portable kernels, as `python -m bench.terms` finds.

    Those load dense terms ahead of the matmul, and all their warps share one copy of the time bias's long code. The
    narrower the heads, the less the matmuls count.
    """
    if width == 64:
        return grads is not None and call.time_bias is None and not dense_terms(call) and call.dropout_pr == 0
    if width == 128:
        return not dense_terms(call) if grads is None else call.time_bias is None and grads.attn_bias is None
    return True
