"""The reference against masks drawn by hand and sums written as loops."""

import math

import pytest
import torch

from hstu_ops import RelativeBias
from hstu_ops._reference import reference_hstu_mha, reference_mask


@pytest.mark.parametrize(
    ("arguments", "picture"),
    [
        ({}, "x.... xx... xxx.. xxxx. xxxxx"),
        ({"num_targets": 2}, "x.... xx... xxx.. xxxx. xxx.x"),
        ({"max_attn_len": 1}, "x.... xx... .xx.. ..xx. ...xx"),
        ({"max_attn_len": 1, "num_targets": 2}, "x.... xx... .xx.. ..xx. ..x.x"),
        ({"max_attn_len": 1, "min_full_attn_seq_len": 1}, "x.... xx... .xx.. ..xx. xxxxx"),
        ({"contextual_seq_len": 2, "num_targets": 1}, "xxxx. xxxx. xxx.. xxxx. xxxxx"),
        ({"causal": False, "max_attn_len": 1}, "xx... xxx.. .xxx. ..xxx ...xx"),
        ({"max_attn_len": 1, "global_prefix_len": 2}, "x.... xx... xxx.. xxxx. xx.xx"),
        ({"num_targets": 4, "target_group_size": 3}, "x.... xx... xxx.. xxxx. x...x"),
        ({"num_targets": 3, "target_group_size": 2, "causal": False}, "xxxxx xxxxx xxx.. xxxx. xx..x"),
        ({"contextual_seq_len": 3, "num_targets": 3, "target_group_size": 2}, "x.... .x... ..x.. ...x. ....x"),
    ],
    ids=str,
)
def test_mask(arguments, picture):
    rows = reference_mask(5, **arguments).tolist()
    assert " ".join("".join("x" if visible else "." for visible in row) for row in rows) == picture


def test_output_is_the_scaled_sum_of_biased_weights():
    generator = torch.Generator().manual_seed(0)
    shapes = [(7, 4, 3), (7, 2, 3), (7, 2, 5), (7,), (4, 3), (1, 9), (2, 4, 4, 4)]
    q, k, v, scale, position, time, dense = (torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes)
    times = [0, 5, 5, 7, 1, 2, 5000]
    offsets = [1, 3, 7]

    expected = torch.zeros(7, 4, 5, dtype=torch.float64)
    for sequence in range(2):
        start, end = offsets[sequence : sequence + 2]
        for head, i, j in torch.cartesian_prod(torch.arange(4), *[torch.arange(start, end)] * 2).tolist():
            bucket = min(math.floor(math.log(max(abs(times[i] - times[j]), 1)) / 0.301), 8)
            score = 0.3 * q[i, head] @ k[j, head // 2] + dense[sequence, head, i - start, j - start]
            score += position[head, max(-1, min(j - i, 1)) + 1] + time[0, bucket]
            expected[i, head] += scale[i] * score / (1 + math.exp(-score)) * v[j, head // 2]

    bias = RelativeBias(position=position, time=time, key_times=torch.tensor(times))
    keywords = {"causal": False, "attn_scale": scale, "relative_bias": bias, "attn_bias": dense}
    out = reference_hstu_mha(99, 0.3, q, k, v, torch.tensor(offsets), **keywords)
    torch.testing.assert_close(out, expected, rtol=1e-12, atol=0)
