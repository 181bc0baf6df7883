"""Given BACKEND TARGET VARIANT..., compiles both passes and prints what they use as JSON."""

import json
import sys
from importlib import import_module

import torch

from bench.offline import compiling_for, usage_of
from hstu_ops._call import Batch, Call, Grads, Mask, Score

ROWS = 200
EVERY_MASK = Mask(False, 5, 3, 2, 2)


def make_call(dtype, qk_dim, v_dim, mask=Mask(), attn_scale=None, key_heads=2, score=None):  # noqa: B008
    q, k, v = (
        torch.zeros(ROWS, *shape, dtype=dtype) for shape in ((2, qk_dim), (key_heads, qk_dim), (key_heads, v_dim))
    )
    batch = Batch(torch.tensor([0, ROWS]), torch.tensor([3]))
    return Call(q, k, v, 0.1, ROWS, attn_scale, batch, mask, score, enable_tma=None if dtype == torch.float32 else True)


def every_score(dtype):
    times, dense = torch.arange(ROWS), torch.zeros(1, 2, ROWS, ROWS, dtype=dtype)
    seed = torch.zeros(2, dtype=torch.int32)
    return Score(torch.zeros(2, 99), torch.zeros(2, 128), times, times, dense, dense > 0, 0.1, seed)


VARIANTS = {
    "64": lambda: make_call(torch.bfloat16, 64, 64),
    "128": lambda: make_call(torch.bfloat16, 128, 128),
    "256": lambda: make_call(torch.bfloat16, 256, 256),
    "every_mask": lambda: make_call(torch.float16, 24, 40, EVERY_MASK, torch.ones(ROWS), key_heads=1),
    "fp32_256": lambda: make_call(torch.float32, 256, 200, attn_scale=torch.ones(())),
    "every_score": lambda: make_call(torch.bfloat16, 128, 128, score=every_score(torch.bfloat16)),
}


def main(backend_name, target, *variants):
    backend = import_module(f"hstu_ops._kernels.{backend_name}")
    report = {}
    for name in variants:
        call = VARIANTS[name]()
        terms = (call.score.position_bias, call.score.time_bias, call.score.attn_bias.float()) if call.score else ()
        with compiling_for(target) as kernels:
            backend.backward(call, backend.forward(call), Grads(call.q, call.k, call.v, *terms))
        for kernel in kernels:
            usage = usage_of(kernel)._asdict() if kernel.name == "attention_kernel" else {}
            report[f"{name} {kernel.name} {kernel.hash[:8]}"] = {"shared_bytes": kernel.metadata.shared, **usage}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
