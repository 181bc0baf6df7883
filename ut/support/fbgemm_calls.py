"""Calls with FBGEMM's arguments, and a dense fp64 statement of what its kernels compute."""

import itertools

import torch

from hstu_ops.compat import hstu_attn_varlen_func
from ut.support.backends import DEVICE, ON_GPU
from ut.support.tolerance import RELATIVE_ERROR_LIMITS

CAUSAL = (-1, 0)
HEADS = 2
# One kernel variant for each kind of mask on a GPU, and exact arithmetic without one.
DTYPE, DIM = (torch.float16, 64) if ON_GPU else (torch.float64, 8)
ERROR_LIMITS = RELATIVE_ERROR_LIMITS | {torch.float64: 1e-13}
EXACT = {"dtype": torch.float64, "device": "cpu"}
DIFFERENTIABLE = ("q", "k", "v", "rab")


def sees(i, j, keys, window, contexts, targets, group):
    history = keys - targets
    if 0 <= i < contexts and j < history:
        return True
    left, right = window
    if 0 <= left < i - j or 0 <= right < j - i:
        return False
    return i < history or j < history or (i - history) // group == (j - history) // group


def sees_by_func(i, j, right, bounds):
    starts, stops = [0, *bounds[1::2]], bounds[::2]
    return not 0 <= right < j - i and any(start <= j < stop for start, stop in zip(starts, stops, strict=True))


def dense_statement(call):
    def count(name, b, default=0):
        return default if call[name] is None else int(call[name][b])

    q, cache = call["q"], call.get("kv_cache")
    out = torch.zeros_like(q)
    spans = (itertools.pairwise(call[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    for b, ((q_start, q_end), (k_start, k_end)) in enumerate(zip(*spans, strict=True)):
        m, n = count("seqused_q", b, q_end - q_start), count("seqused_k", b, k_end - k_start)
        targets = count("num_targets", b)
        if cache is None:
            k, v = (call[name][k_start : k_start + n] for name in "kv")
        else:
            pages = cache[call["page_ids"][call["page_offsets"][b] : call["page_offsets"][b + 1]]]
            own = slice(q_start + m - targets, q_start + m)
            k, v = (torch.cat([pages[:, x].flatten(0, 1)[: n - targets], call["kv"[x]][own]]) for x in (0, 1))
        if call["func"] is None:
            rule = (n, call["window_size"], count("num_contexts", b), targets, call["target_group_size"])
            visible = [sees(i, j, *rule) for i in range(n - m, n) for j in range(n)]
        else:
            rows = enumerate(call["func"][0, :, q_start : q_start + m].T.tolist(), n - m)
            visible = [sees_by_func(i, j, call["window_size"][1], bounds) for i, bounds in rows for j in range(n)]
        visible = torch.tensor(visible).view(m, n)
        scores = torch.einsum("ihd,jhd->hij", q[q_start : q_start + m], k)
        if call["rab"] is not None:
            scores = scores + call["rab"][b, :, torch.arange(n - m, n).clamp(min=0), :n]
        weights = torch.nn.functional.silu(call["alpha"] * scores) * visible
        out[q_start : q_start + m] = torch.einsum("hij,jhd->ihd", weights, v)
    return out / (call["max_seqlen_q"] if call["scaling_seqlen"] == -1 else call["scaling_seqlen"])


def indices(values):
    return None if values is None else torch.tensor(list(values), dtype=torch.int32)


def offsets(lengths):
    return indices(itertools.accumulate(lengths, initial=0))


def jagged(lengths, used, padding):
    """Rows that do not count hold NaN."""
    x = torch.full((sum(lengths) + padding, HEADS, DIM), torch.nan)
    for start, count in zip(offsets(lengths).tolist(), used or lengths, strict=False):
        x[start : start + count].normal_()
    return x


def make_call(
    keys, queries=None, used_q=None, used_k=None, contexts=None, targets=None, group=1, window=CAUSAL,
    rab_heads=None, page_size=None, bounds=None, padding=0, scaling=-1, alpha=0.3, dtype=DTYPE, device=DEVICE,
):  # fmt: skip
    torch.manual_seed(0)
    is_self_attention, queries = queries is None, queries or keys
    longest = max(*keys, *queries)
    call = {
        "q": jagged(queries, used_q, padding),
        "k": jagged(keys, used_k, padding),
        "v": jagged(keys, used_k, padding),
        "cu_seqlens_q": offsets(queries),
        "cu_seqlens_k": offsets(keys),
        "seqused_q": indices(used_q),
        "seqused_k": indices(used_k),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": longest,
        "scaling_seqlen": scaling,
        "num_contexts": indices(contexts),
        "num_targets": indices(targets),
        "target_group_size": group,
        "window_size": window,
        "alpha": alpha,
        "rab": rab_heads and 3 * torch.randn(len(keys), rab_heads, longest, longest),
        "has_drab": rab_heads is not None,
        # Unsorted, different for each head, and past both ends of the sequences.
        "func": bounds and torch.randint(-2, max(keys) + 3, (HEADS, bounds, sum(queries) + padding + 9)).int(),
    }
    if page_size:
        targets = targets or [0] * len(keys)
        call |= make_cache([n - t for n, t in zip(used_k or keys, targets, strict=True)], page_size)
        for name in "kv":
            call[name] = jagged(queries, used_q, padding)
            for start, m, t in zip(offsets(queries).tolist(), used_q or queries, targets, strict=False):
                call[name][start : start + m - t] = torch.nan
    call = convert(call, device, dtype)
    return call | {"cu_seqlens_q": call["cu_seqlens_k"]} if is_self_attention else call


def make_cache(histories, page_size):
    counts = [-(-history // page_size) for history in histories]
    page_ids = torch.randperm(sum(counts) + 2).int() + 1
    cache = torch.full((len(page_ids) + 1, 2, page_size, HEADS, DIM), torch.nan)
    for first, history in zip(offsets(counts).tolist(), histories, strict=False):
        for row in range(0, history, page_size):
            cache[page_ids[first + row // page_size], :, : history - row].normal_()
    last_page_lens = indices((history - 1) % page_size + 1 for history in histories)
    return {"kv_cache": cache, "page_offsets": offsets(counts), "page_ids": page_ids, "last_page_lens": last_page_lens}


def convert(call, device, dtype):
    tensors = {name: x for name, x in call.items() if isinstance(x, torch.Tensor)}
    return call | {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in tensors.items()}


def ours(call):
    return hstu_attn_varlen_func(**call)


def results_of(function, call, gradients):
    if not gradients:
        return {"out": function(call)}
    leaves = {name: call[name].detach().requires_grad_() for name in DIFFERENTIABLE if call[name] is not None}
    out = function(call | leaves)
    # Exact in every dtype, and made on the device so that it can be captured.
    dout = (torch.arange(out.numel(), device=out.device).view(out.shape) ** 2 % 251 - 125).to(out.dtype) / 64
    grads = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach()} | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def assert_matches(results, call, context=""):
    expected = results_of(dense_statement, convert(call, "cpu", torch.float64), len(results) > 1)
    dtype = call["q"].dtype
    for name, exact in expected.items():
        assert (results[name].shape, results[name].dtype) == (exact.shape, dtype)
        actual = results[name].cpu().double()
        assert (actual - exact).norm() <= ERROR_LIMITS[dtype] * exact.norm(), (name, context)
        assert not actual[exact == 0].any(), (name, context)


LENGTHS = (150, 0, 1, 37)
RANKING = {"keys": LENGTHS, "contexts": (6, 0, 1, 30), "targets": (40, 0, 1, 20), "group": 3}
CASES = {
    "ranking": RANKING | {"scaling": 64, "padding": 5},
    "full": {"keys": LENGTHS, "window": (-1, -1)},
    "left_window": {"keys": LENGTHS, "window": (9, 0)},
    "diagonal": {"keys": LENGTHS, "window": (0, 0)},
    "unequal_window": {"keys": LENGTHS, "window": (3, 20)},
    "right_limit": {"keys": LENGTHS, "window": (-1, 2)},
    "rab": RANKING | {"rab_heads": HEADS},
    "shared_rab": RANKING | {"rab_heads": 1, "alpha": 1.0},
    "shorter": RANKING | {"queries": (50, 0, 1, 9), "padding": 3},
    "surplus": RANKING | {"queries": (290, 3, 1, 9)},
    "cross": {"keys": LENGTHS, "queries": (20, 3, 140, 0), "window": (-1, -1)},
    "func": RANKING | {"bounds": 3, "padding": 5},
    "func_alone": {"keys": LENGTHS, "queries": (20, 3, 140, 0), "window": (-1, -1), "bounds": 3},
    "used": RANKING | {"keys": (160, 4, 1, 40), "used_q": LENGTHS, "used_k": LENGTHS},
    "used_shorter": RANKING | {"keys": (151, 4, 1, 37), "queries": (70, 9, 1, 9), "used_q": (50, 0, 1, 0)},
    "used_keys": RANKING | {"keys": (160, 4, 1, 40), "queries": (50, 0, 1, 9), "used_k": LENGTHS},
}
PAGED = {"keys": (150, 0, 140, 5, 64), "queries": (50, 0, 138, 5, 7), "page_size": 32, "padding": 3}
PAGED_CASES = {
    "history_only": PAGED,
    "candidates": PAGED | {"targets": (20, 0, 137, 5, 0)},
    "surplus": PAGED | {"queries": (290, 3, 138, 9, 7), "targets": (20, 0, 137, 5, 0)},
    "groups_and_contexts": PAGED | {"targets": (20, 0, 135, 5, 0), "group": 3, "contexts": (110, 0, 4, 2, 1)},
}
