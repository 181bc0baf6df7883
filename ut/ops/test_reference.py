"""The reference against masks drawn by hand and sums written as loops."""

import math

import pytest
import torch

from hstu_ops import RelativeBias, reference_cross_hstu_mha, reference_hstu_mha
from hstu_ops._reference import reference_mask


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


@pytest.mark.parametrize(("causal", "picture"), [(False, "xx.x .xxx .... x..."), (True, "x... .x.. .... x...")])
def test_key_ranges_narrow_the_mask(causal, picture):
    ranges = torch.tensor([[[3, 9], [-5, 2]], [[1, 3], [2, 4]], [[2, 2], [3, 1]], [[0, 1], [0, 1]]])
    ones, offsets = torch.ones(4, 1, 1), torch.tensor([0, 4])
    weights = reference_hstu_mha(1, 1.0, ones, ones, torch.eye(4)[:, None], offsets, causal, key_ranges=ranges)[:, 0]
    assert " ".join("".join("x" if weight else "." for weight in row) for row in weights) == picture
    assert len(weights.unique()) == 2  # a key in two ranges counts once


def test_cross_attention_counts_from_each_sequences_first_query_and_key():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 2, 3), (9, 1, 3), (9, 1, 5), (8,), (2, 9), (3, 1, 4, 5)]
    q, k, v, scale, time, dense = (torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes)
    q_offsets, k_offsets = [1, 5, 6, 7], [2, 4, 4, 9]
    query_times, key_times = torch.arange(8) * 3, torch.arange(9) ** 2
    ranges = torch.tensor([[[row % 2, 4]] for row in range(8)])

    expected = torch.zeros(8, 2, 5, dtype=torch.float64)
    for sequence in range(3):
        for i, row in enumerate(range(*q_offsets[sequence : sequence + 2])):
            for j, key in list(enumerate(range(*k_offsets[sequence : sequence + 2])))[row % 2 : 4]:
                bucket = min(math.floor(math.log(max(abs(3 * row - key**2), 1)) / 0.301), 8)
                score = 0.3 * q[row] @ k[key, 0] + dense[sequence, 0, i, j] + time[:, bucket]
                expected[row] += scale[row] * (score * score.sigmoid())[:, None] * v[key]

    bias = RelativeBias(time=time, key_times=key_times, query_times=query_times)
    keywords = {"key_ranges": ranges, "attn_scale": scale, "relative_bias": bias, "attn_bias": dense}
    out = reference_cross_hstu_mha(99, 0.3, q, k, v, torch.tensor(q_offsets), torch.tensor(k_offsets), **keywords)
    torch.testing.assert_close(out, expected, rtol=1e-12, atol=0)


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
