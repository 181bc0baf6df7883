"""What the published models' own code made of random weights: two layers of each, in eval mode, in fp32.

`paper*` is `HSTUJagged` and `stu*` is `STUStack`, of generative-recommenders db1bf8f on its PyTorch kernels. There
`cached_forward` fails when it updates the cache, so for `cached` its keys were given the dimension that it flattens.
`torcheasyrec*` is the `STUStack` of TorchEasyRec 54cac316 on its PyTorch kernels. `nvidia*` is of recsys-examples
43465aea: the fused layer on its Triton kernels in the interpreter, and the native one on its PyTorch attention, with
`nn.Linear` in place of Transformer Engine's. The fused one was given its `scaling_seqlen`: left at -1, its Triton
backward divides by -1.
"""

import torch

from ut.support.backends import DEVICE
from ut.support.paths import FIXTURES


def load_case(name):
    case = torch.load(FIXTURES / "published_models.pt", map_location=DEVICE)[name]
    case["inputs"]["x"].requires_grad_()
    return case
