"""What the PyTorch path costs, and the parts of it that only it defines."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hstu_ops import RelativeBias, hstu_mha
from hstu_ops._call import Call, Grads
from hstu_ops._kernels.pytorch import passes as fallback
from hstu_ops._kernels.pytorch.tiles import visible_tiles
from ut.support.backends import DEVICE


class Meter(TorchDispatchMode):
    """Counts the operators that run, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.operators, self.peak_bytes, self._live = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self._live.update(each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each))
        self.operators += 1
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._live))
        return result


def make_call(lengths, heads=1, dim=4, targets=None, context=0, **fields):
    x = torch.randn(sum(lengths), heads, dim, device=DEVICE)
    offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    targets = None if targets is None else torch.tensor(targets, device=DEVICE)
    return Call(8, 0.5, x, x, x, offsets, targets, contextual_seq_len=context, **fields)


def measure(call):
    with Meter() as meter:
        fallback.forward(call, out := torch.empty_like(call.q))
        fallback.backward(call, Grads(out, *(torch.empty_like(out) for _ in range(3))))
    return meter


def test_one_long_sequence_among_short_ones_takes_no_quadratic_memory():
    length = 32768 if DEVICE.type == "cuda" else 8192  # a GPU takes larger steps
    scores_bytes = 4 * length**2
    assert measure(make_call([length] + [1] * 511)).peak_bytes < scores_bytes / 4


def test_thousands_of_short_sequences_take_no_step_each():
    few, many = (measure(make_call([1, 3, 7, 12, 20] * copies)).operators for copies in (2, 2000))
    assert many < 2 * few < 10_000 // 2


def pairs_computed(call):
    return sum(tiles.hidden.numel() for tiles in visible_tiles(call))


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_makes_the_work_linear(causal):
    options = {"causal": causal, "max_attn_len": 256, "global_prefix_len": 16, "context": 4}
    short, long = (pairs_computed(make_call([length], **options)) for length in (5000, 20000))
    assert long < 4.5 * short


def test_ranges_cost_only_the_tiles_that_they_leave():
    """Each row sees the tile of its own position and the one opposite, in either order."""
    row = torch.arange(4096, device=DEVICE)
    starts = torch.stack([row, 4095 - row], 1)
    starts = torch.where(row[:, None] % 2 == 0, starts, starts.flip(1))
    ranges = torch.stack([starts, starts + 1], 2)
    assert pairs_computed(make_call([4096], causal=False, key_ranges=ranges)) == 4096 * 2 * 128
    assert pairs_computed(make_call([4096], key_ranges=ranges)) == 4096 * 128 * 3 // 2
    assert pairs_computed(make_call([4096], causal=False, keys_before=0, keys_after=1)) == (4096 + 3968) * 128


def test_targets_cost_only_the_history_and_their_diagonal():
    assert pairs_computed(make_call([4096], targets=[3968])) == 3968 * (128 + 128) + 128 * 128


def mix(x):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x % 2**32 ^ x % 2**32 >> shift) * factor % 2**32
    return x


def test_the_dropout_draw_is_the_documented_hash():
    seed, start, length, heads = (-123456789, 2**31 - 3), 3, 9, 2
    words = torch.tensor(seed, dtype=torch.int32, device=DEVICE)
    call = make_call([start, length], heads, dropout_pr=0.4, dropout_seed=words, causal=False)
    ones = torch.ones_like(call.q)
    one_hot = torch.eye(start + length, device=DEVICE)[:, None].expand(-1, heads, -1)
    kept = torch.ops.hstu_ops.mha(*call._replace(q=ones, k=ones, v=one_hot, backend="pytorch"))[start:, :, start:] != 0

    def is_kept(row, head, key):
        return mix(mix(mix(seed[0] ^ row) + head) ^ mix(seed[1] + key)) >> 8 >= round(0.4 * 2**24)

    expected = [[[is_kept(start + i, h, j) for j in range(length)] for h in range(heads)] for i in range(length)]
    assert kept.tolist() == expected


@pytest.mark.parametrize("is_cross", [False, True])
def test_dropout_draws_by_the_row_of_q_and_the_position_of_the_key(is_cross):
    words, offsets = torch.tensor([5, 6], dtype=torch.int32, device=DEVICE), torch.tensor([1, 2, 6], device=DEVICE)
    call = make_call([3, 9], dropout_pr=0.4, dropout_seed=words, causal=False, delta_offsets=offsets, is_cross=is_cross)
    ones, one_hot = torch.ones_like(call.q), torch.eye(12, device=DEVICE)[:, None]
    kept = torch.ops.hstu_ops.mha(*call._replace(q=ones[:6], k=ones, v=one_hot, backend="pytorch"))[2:, 0, 3:] != 0
    draws = [[mix(mix(mix(5 ^ row)) ^ mix(6 + key)) >> 8 for key in range(9)] for row in range(2, 6)]
    assert kept.tolist() == (torch.tensor(draws) >= round(0.4 * 2**24)).tolist()


def test_gradients_with_dropout_and_biases_match_finite_differences():
    torch.manual_seed(0)
    shapes = [(9, 2, 3), (9, 1, 3), (9, 1, 2), (2, 5), (1, 4), (1, 2, 6, 6), (9,)]
    leaves = [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in shapes]
    offsets, times = torch.tensor([0, 3, 9], device=DEVICE), torch.arange(9, device=DEVICE)

    def attend(q, k, v, position, time, dense, scale):
        torch.manual_seed(1)
        terms = {"relative_bias": RelativeBias(position, time, times), "attn_bias": dense, "attn_scale": scale}
        return hstu_mha(8, 0.5, q, k, v, offsets, dropout_pr=0.3, kernel="pytorch", deterministic=True, **terms)

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)
