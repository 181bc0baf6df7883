"""What is particular to the int8 cache. The tests of its other abilities take `either_cache`."""

import dataclasses
import io

import pytest
import torch

from hstu_ops import HSTUConfig, PagedKVCache, delta_hstu_mha, reference_hstu_mha
from ut.support.backends import DEVICE, ON_GPU
from ut.support.int8_cache import extreme_rows, half_step, values_in
from ut.support.layer_reference import LAYER_KERNELS, SMALL, assert_close, make_stack
from ut.support.serving import APPENDABLE, Server

USERS = ["a", "b", "idle"]


def int8_cache(config=SMALL, num_pages=8, page_size=4):
    return PagedKVCache(config, num_pages, page_size, device=DEVICE, dtype=torch.int8)


def stored(rows):
    """The state of a cache that was given these as k and as v."""
    cache = int8_cache(HSTUConfig(8, rows.shape[1], rows.shape[2], rows.shape[2], 8), len(rows))
    with cache.append(["a"], [len(rows)]) as new:
        new.write(0, rows.to(DEVICE), rows.to(DEVICE))
    return cache.state_dict()


@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_value_of_any_size_is_within_half_a_step_and_stays_finite(dtype):
    rows = extreme_rows(dtype, 2, 24)
    state = stored(rows)
    values, scale = values_in(state, "k")[0], state["k_scale"][0, :, :, None].double()
    assert values.to(dtype).isfinite().all() and not values[rows == 0].any()
    assert (scale <= 2 * half_step(rows)).all() and state["k"].min() == -127
    # The last step is given up where it would pass the dtype's range. fp32 may round a tie either way.
    is_cut = (127 * scale > torch.finfo(dtype).max) & (rows.abs() > 126 * scale)
    assert ((values - rows).abs() <= torch.where(is_cut, 1, 0.5) * (1 + 2**-14) * scale.clamp(min=2**-133)).all()
    assert is_cut.any()


def test_the_scale_is_rounded_up_before_it_is_used():
    state = stored(torch.tensor([[[127.25, -127.25, 64.1, 1.5], [127, 0.5, 1.5, -2.5]]]))
    assert state["v_scale"].flatten().tolist() == [1 + 2**-7, 1]
    assert state["v"].flatten().tolist() == [126, -126, 64, 1, 127, 0, 2, -2]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_row_that_is_not_finite_reaches_its_own_user_and_head_alone(name, poison):
    def attend(users, counts, k, v):
        with cache.append(users, counts) as rows:
            rows.write(0, k, v)
            where = {"seq_offsets": rows.seq_offsets, "page_table": rows.page_table}
            return delta_hstu_mha(8, 0.3, q[: len(users)], **where, **cache.keys_and_values(0))

    cache, q = int8_cache(num_pages=2), torch.randn(2, 2, 8, device=DEVICE)
    rows = {"k": torch.randn(6, 2, 8, device=DEVICE), "v": torch.randn(6, 2, 6, device=DEVICE)}
    clean = attend(["a", "b"], [4, 2], **rows)
    cache.free(["a", "b"])
    rows[name][2, 1, 3] = poison
    out = attend(["a", "b"], [4, 2], **rows)
    assert not out[0, 1].isfinite().any() and torch.equal(out[0, 0], clean[0, 0]) and torch.equal(out[1], clean[1])
    cache.free(["a"])
    assert attend(["heir"], [1], rows["k"][:1], rows["v"][:1]).isfinite().all()
    assert all(each.isfinite().all() for each in cache.keys_and_values(0).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_own_layers_take_either_cache_by_the_same_code(dtype):
    cache = PagedKVCache(dataclasses.replace(SMALL, num_layers=2, hidden_dim=8), 4, 4, device=DEVICE, dtype=dtype)
    with cache.append(["a"], [7]) as rows:
        for layer in range(2):
            q, k, v = torch.randn(3, 7, 2, 8, device=DEVICE)
            rows.write(layer, k, v)
            where = {"seq_offsets": rows.seq_offsets, "page_table": rows.page_table}
            out = delta_hstu_mha(8, 0.3, q, **where, **cache.keys_and_values(layer))
    if dtype is torch.int8:
        k, v = (values_in(cache.state_dict(), name)[1].to(DEVICE) for name in "kv")
    assert_close(
        {"out": out}, {"out": reference_hstu_mha(8, 0.3, q.double(), k.double(), v.double(), rows.seq_offsets)}
    )


def test_integers_are_never_taken_for_values():
    cache, rows = int8_cache(), torch.ones(1, 2, 8, device=DEVICE)
    for name in "k", "v", "kv":
        with pytest.raises(AttributeError, match=r"keys_and_values\(layer\) gives both"):
            getattr(cache, name)
    for k, v, error, message in (
        (rows.char(), rows[..., :6].char(), TypeError, "quantises k and v itself"),
        (rows, rows[..., :6].half(), ValueError, "v must have the shape, dtype and device"),
    ):
        with pytest.raises(error, match=message), cache.append(["a"], [1]) as new:
            new.write(0, k, v)
    with pytest.raises(ValueError, match=r"layer must be in \[0, 1\), got -1"):
        cache.keys_and_values(-1)
    server = Server(make_stack(kernel="pytorch"), int8=True)
    server.prefill(["a"], [5])
    snapshot, new = server.cache.snapshot(["a"]), server.draw(["a"], [2])
    (k, k_scale), (v, _) = snapshot.k, snapshot.v
    for change in (
        {"k": k, "v": v},
        {"k": (k.float(), k_scale), "v": (v.float(), k_scale)},
        {"k": (k, k_scale.half())},
        {"k": (k, k_scale[:, 1:])},
    ):
        with pytest.raises(ValueError, match="the snapshot is damaged"):
            server.stack.score_candidates(snapshot._replace(**change), **new)


def test_events_are_seen_quantised_even_by_their_own_call_and_candidates_never():
    stack = make_stack(kernel="pytorch", num_layers=2, target_group_size=3)
    x, whole, split = torch.randn(12, 20, device=DEVICE), int8_cache(stack.config), int8_cache(stack.config)

    def serve(cache, user, start, stop, candidates):
        offsets, targets = torch.tensor([0, stop - start]), torch.tensor([candidates])
        return stack.serve(cache, [user], x[start:stop], targets, seq_offsets=offsets)

    in_parts = torch.cat([serve(split, "a", 0, 4, 0), serve(split, "a", 4, 9, 0), serve(split, "a", 9, 12, 3)])
    assert_close({"added": serve(whole, "a", 0, 12, 3) - x}, {"added": in_parts - x})
    exact = stack(x[:3], torch.tensor([3], device=DEVICE), seq_offsets=torch.tensor([0, 3], device=DEVICE)).detach()
    assert_close({"added": serve(whole, "no history", 0, 3, 3) - x[:3]}, {"added": exact - x[:3]})
    assert (in_parts[:3] - exact).norm() > 1e-3 * (exact - x[:3]).norm()


@pytest.mark.compiles
@pytest.mark.parametrize("kernel", LAYER_KERNELS if ON_GPU else ["pytorch"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)], ids=str)
def test_a_stack_in_16_bits(dtype, limit, kernel):
    server = Server(make_stack(kernel=kernel, dtype=dtype, num_layers=2), limit=limit, int8=True)
    server.serve(USERS, [19, 4, 0], [2, 3, 1])
    server.score(USERS, [5, 1, 2])


def test_a_stack_in_fp64():
    server = Server(make_stack(dtype=torch.float64, num_layers=2), limit=1e-7, int8=True)
    for _ in range(3):
        server.serve(USERS, [5, 4, 0], [2, 3, 1])


@pytest.mark.compiles
def test_calls_on_one_cache_may_autocast_differently():
    """On a GPU, each dtype needs graphs of its own."""
    server = Server(make_stack(num_layers=2), int8=True)
    for dtype, server.limit in (torch.bfloat16, 0.02), (torch.float16, 0.003), (None, 2e-5):
        for _ in range(3):
            new = server.draw([dtype], [6])
            with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
                y = server.stack.serve(server.cache, [dtype], **new, num_targets=torch.tensor([2]))
            server.remember([dtype], new, [2], y)
    assert server.cache.statistics().graphs == 3 * ON_GPU


def test_a_page_takes_little_more_than_half_the_bytes():
    config = HSTUConfig(512, 4, 128, 128, 4096, 4)
    wide, narrow = (PagedKVCache(config, 1, device="meta", dtype=each) for each in (torch.bfloat16, torch.int8))
    assert (wide.page_bytes, narrow.page_bytes) == (64 * (4 * 4 * 512 + 8), 64 * (4 * 4 * (256 + 4) + 8))
    cache = int8_cache()
    storages = {each.untyped_storage() for each in cache._pages.parts()}
    assert sum(each.nbytes() for each in storages) == (cache.num_pages + 1) * cache.page_bytes


def filled(name="window", int8=True, **options):
    server = Server(make_stack(kernel="pytorch", **APPENDABLE[name]), int8=int8, **options)
    server.serve(USERS, [22, 4, 0], [0, 0, 0])
    return server


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("name", "page_size"), [("window", 4), ("equal_dims", 7)])
def test_a_state_is_as_small_as_its_rows_and_comes_back_bit_for_bit(name, page_size):
    old = filled(name)
    state = through_a_file(old.cache.state_dict())
    size = sum(each.untyped_storage().nbytes() for each in state.values() if torch.is_tensor(each))
    assert (state["format_version"], size) == (3, state["k"].shape[1] * old.cache.page_bytes // 4)
    new = Server(old.stack, 4, page_size, int8=True, evict=True, host_pages=9)
    for damaged in state | {"v_scale": state["v_scale"] * 2}, state | {"format_version": 2}:
        with pytest.raises(ValueError, match="damaged"):
            new.cache.load_state_dict(damaged)
    with pytest.raises(ValueError, match=r"lacks \['k_scale'\]"):
        new.cache.load_state_dict({key: value for key, value in state.items() if key != "k_scale"})
    new.cache.load_state_dict(state, stack=new.stack)
    assert new.cache.state_dict(USERS)["crc32"] == state["crc32"]
    new.believe(old)
    new.serve(["b"], [2], [1])
    new.serve(["a"], [1], [3])


def test_a_state_of_floats_is_quantised_as_it_loads():
    old = filled(int8=False)
    state, cache = old.cache.state_dict(), int8_cache(old.stack.config)
    cache.load_state_dict(state, stack=old.stack)
    loaded = cache.state_dict()
    assert all(((values_in(loaded, name) - state[name]).abs() <= half_step(state[name])).all() for name in "kv")
    assert torch.equal(loaded["times"], state["times"]) and loaded["gaps"] == state["gaps"]
    assert_scores_alike(old, cache, 0.02)


def test_a_state_in_int8_loads_into_floats_with_a_warning():
    old = filled()
    state, cache = old.cache.state_dict(), PagedKVCache(old.stack.config, 8, 4, device=DEVICE)
    with pytest.warns(match="keep int8's error in torch.float32"):
        cache.load_state_dict(state, stack=old.stack)
    assert all(torch.equal(cache.state_dict()[name].double(), values_in(state, name)) for name in "kv")
    assert_scores_alike(old, cache, 2e-5)


def test_a_state_that_overflows_fp16_is_refused():
    state = stored(torch.full((3, 1, 8), 1e5, device=DEVICE))
    cache = PagedKVCache(HSTUConfig(**state["config"]), 4, device=DEVICE, dtype=torch.float16)
    with pytest.warns(match="keep int8's error"), pytest.raises(ValueError, match=r"too large for torch\.float16"):
        cache.load_state_dict(state)
    assert (cache.users(), cache.free_pages) == ([], 4)


def assert_scores_alike(server, cache, limit):
    new = server.draw(USERS, [2, 3, 1])
    y, expected = (server.stack.score_candidates(each.snapshot(USERS), **new) for each in (cache, server.cache))
    assert_close({"added": y - new["x"]}, {"added": expected - new["x"]}, limit)


def test_a_snapshot_is_saved_and_overwritten():
    server = filled()
    snapshot, new = server.cache.snapshot(["b"], max_pages=9), server.draw(["a"], [3])
    assert server.cache.snapshot(["a"], out=snapshot) is snapshot
    server.check(server.stack.score_candidates(through_a_file(snapshot), **new), ["a"], new)
