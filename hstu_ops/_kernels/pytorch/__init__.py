"""The fallback: plain PyTorch on any device, in memory linear in the rows."""

from typing import Any

import torch

from hstu_ops._call import Call
from hstu_ops._kernels.recording.recorder import opaque
from hstu_ops._kernels.registry import Plan, refuse
from hstu_ops._kernels.signature import Signature

from .passes import backward, forward


def refusal(signature: Signature) -> str | None:
    if signature.call.q.device.type == "mps" and signature.call.time_bias is not None:
        return "the buckets of a time bias need float64, which MPS devices lack"
    return None


def is_preferred(signature: Signature) -> bool:
    return True


def plan(signature: Signature) -> Plan:
    is_backward = signature.grads is not None

    @opaque
    def run(call: Call, results: Any) -> None:
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            reason = "the PyTorch path reads the sequence lengths on the host, which a CUDA graph cannot capture"
            raise refuse("pytorch", is_backward, reason)
        (backward if is_backward else forward)(call._replace(deterministic=signature.regime.deterministic), results)

    return run
