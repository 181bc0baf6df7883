"""The fallback: plain PyTorch on any device, in memory linear in the rows."""

import torch

from hstu_ops._call import Call
from hstu_ops._kernels.pytorch.passes import backward, forward

__all__ = ["backward", "forward", "refusal"]


def refusal(call: Call, backward: bool) -> str | None:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the PyTorch path reads the sequence lengths on the host, which a CUDA graph cannot capture"
    if call.q.is_mps and call.score is not None and call.score.time_bias is not None:
        return "the buckets of a time bias need float64, which MPS devices lack"
    return None
