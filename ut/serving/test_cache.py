"""The paged cache's bookkeeping: append, free, reuse, and what a failure leaves behind."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hstu_ops import CacheFullError, PagedKVCache, delta_hstu_mha, reference_hstu_mha
from ut.support.backends import DEVICE
from ut.support.layer_reference import SMALL

CONFIG = dataclasses.replace(SMALL, num_layers=2, hidden_dim=8)


def new_cache(num_pages):
    return PagedKVCache(CONFIG, num_pages, 4, device=DEVICE)


def rows_of(value, count):
    return torch.full((count, 2, 8), float(value), device=DEVICE)


def append(cache, users, counts, value):
    with cache.append(users, counts) as rows:
        for layer in range(2):
            rows.write(layer, rows_of(value, sum(counts)), -rows_of(value, sum(counts)))


def held(cache, user):
    """One value for each row of the user's pages, read in FBGEMM's layout."""
    k, v = cache.kv[1, cache.page_table([user]).page_ids].unbind(1)
    assert torch.equal(k, -v)
    return k[:, :, 0, 0].flatten().tolist()


def test_appends_fill_pages_in_order():
    cache = new_cache(5)
    append(cache, ["a", "b", "c"], [3, 0, 4], 1)
    append(cache, ["a"], [2], 2)
    table = cache.page_table(["a", "b", "c"])
    assert [each.tolist() for each in table] == [[1, 3, 2], [0, 2, 2, 3], [1, 0, 4]]
    assert table.seq_offsets(4).diff().tolist() == cache.lengths(["a", "b", "c"]) == [5, 0, 4]
    assert held(cache, "a") == [1, 1, 1, 2, 2, 0, 0, 0]
    assert cache.free_pages == 2 and "b" in cache and "d" not in cache


def test_a_reused_page_shows_nothing_of_its_last_owner():
    cache = new_cache(2)
    append(cache, ["a"], [8], torch.inf)
    cache.free(["a", "a"])
    assert cache.free_pages == 2 and cache.users() == []
    append(cache, ["b"], [5], 1)
    assert held(cache, "b") == [1] * 5 + [0] * 3


def test_a_full_cache_is_left_unchanged():
    cache = new_cache(3)
    append(cache, ["a"], [6], 1)
    before = [tensor.clone() for tensor in cache.snapshot(["a"])]
    with pytest.raises(CacheFullError, match="needs 2 more pages of 4 rows, and 1 of 3 are free"):
        append(cache, ["a", "b"], [3, 1], 2)
    assert all(map(torch.equal, before, cache.snapshot(["a"])))
    assert cache.users() == ["a"] and cache.free_pages == 1


@pytest.mark.parametrize("rest", ["wrong_shape", "no_layer", "nothing"])
def test_a_failed_append_is_undone(rest):
    cache = new_cache(4)
    append(cache, ["a"], [2], 1)
    message = {"wrong_shape": "v must have the shape", "no_layer": "layer must be in", "nothing": r"left out \[0\]"}
    with pytest.raises((ValueError, RuntimeError), match=message[rest]), cache.append(["a", "b"], [5, 1]) as rows:
        rows.write(1, rows_of(2, 6), rows_of(-2, 6))
        if rest != "nothing":
            rows.write(2 if rest == "no_layer" else 0, rows_of(2, 6), rows_of(2, 1))
    assert (cache.users(), cache.free_pages, held(cache, "a")) == (["a"], 3, [1, 1, 0, 0])
    with pytest.raises(RuntimeError, match="inside the block"):
        rows.write(0, rows_of(2, 6), rows_of(2, 6))


def test_freeing_an_unknown_user_frees_nobody():
    cache = new_cache(1)
    append(cache, ["a"], [1], 1)
    with pytest.raises(KeyError, match="'b' is not in the cache"):
        cache.free(["a", "b"])
    assert cache.users() == ["a"]


def test_a_user_is_off_limits_while_it_is_appended_to():
    cache = new_cache(2)
    append(cache, ["a"], [1], 1)
    with cache.append(["a"], [1]) as rows:
        for call in cache.free, cache.snapshot, lambda users: append(cache, users, [1], 3):
            with pytest.raises(RuntimeError, match="still appending to user 'a'"):
                call(["a"])
        for layer in range(2):
            rows.write(layer, rows_of(2, 1), rows_of(-2, 1))
    assert held(cache, "a") == [1, 2, 0, 0]


def test_a_snapshot_is_overwritten_only_where_the_users_fit():
    cache = new_cache(4)
    append(cache, ["a", "b"], [1, 9], 1)
    small, roomy = cache.snapshot(["a"]), cache.snapshot(["a"], max_pages=3)
    assert cache.snapshot(["b"], out=roomy) is roomy
    assert all(map(torch.equal, roomy, cache.snapshot(["b"])))
    for users, out, message in (
        (["b"], small, "hold 3 pages, and the snapshot's max_pages is 1"),
        (["a", "a"], roomy, "of 1 users, got 2"),
        ([], new_cache(1).snapshot([]), "of this cache"),
    ):
        with pytest.raises(ValueError, match=message):
            cache.snapshot(users, out=out)


def test_threads_never_share_a_page():
    cache, interval = new_cache(8), sys.getswitchinterval()

    def churn(user):
        for turn in range(20):
            append(cache, [user], [1 + turn % 8], user)
            assert set(held(cache, user)) <= {user, 0}
            cache.free([user])

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)
    assert cache.free_pages == 8


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PagedKVCache(CONFIG, 1, dtype="x"), TypeError, "dtype must be a floating dtype, .* got 'x'"),
        (lambda: PagedKVCache(CONFIG, 1, dtype=torch.int32), TypeError, "dtype must be a floating dtype"),
        (lambda: PagedKVCache(CONFIG, 1, device=torch.float16), TypeError, "device must be a torch.device"),
        (lambda: PagedKVCache(CONFIG, 2**64), ValueError, "num_pages and page_size must be at most"),
        (lambda: new_cache(1).append(["a"], 1), TypeError, "counts must be a list"),
        (lambda: new_cache(1).append(["a"], None), TypeError, "counts must be a list"),
        (lambda: new_cache(1).free(torch.ones(1, 1)), TypeError, "users must be a flat list of hashable keys"),
        (lambda: new_cache(1).snapshot(None), TypeError, "users must be a list"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_your_own_layers_can_keep_and_save_pages_in_e4m3():
    old, new = (PagedKVCache(CONFIG, 3, size, device=DEVICE, dtype=torch.float8_e4m3fn) for size in (4, 16))
    k, v = torch.randn(2, 6, 2, 8, device=DEVICE).to(old.dtype)
    with old.append(["a"], [6]) as rows:
        for layer in range(2):
            rows.write(layer, k, v)
    new.load_state_dict(old.state_dict())
    pages = {"seq_offsets": rows.seq_offsets, "page_table": new.page_table(["a"]), **new.keys_and_values(1)}
    expected = reference_hstu_mha(8, 0.3, k.float(), k.float(), v.float(), rows.seq_offsets)
    assert (delta_hstu_mha(8, 0.3, k, **pages) - expected).norm() < 0.01 * expected.norm()
