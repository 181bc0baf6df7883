"""Some users' cached rows as a dict of plain values and CPU tensors, and back."""

import ctypes
import dataclasses
import functools
import numbers
import warnings
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hstu_ops._call import FLOATS
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.serving import _audit
from hstu_ops.serving._admission import check_known
from hstu_ops.serving._append import Append
from hstu_ops.serving._history import Filler, History, Usage, places_within
from hstu_ops.serving._pages import Pages, indices
from hstu_ops.serving._quantized import dequantize, quantize
from hstu_ops.serving._snapshot import locate
from hstu_ops.serving._writes import write_versions

if TYPE_CHECKING:
    from hstu_ops.serving._cache import PagedKVCache

CHUNK_ROWS = 4096  # rows go to and from the host in parts, since a cache may leave little of its device free
# By format version, in the order that the CRC takes them. `filler` is None, or a stack's checksum and the fields of its
# `Usage`. `gaps` are each user's rows that the window has left behind, and a state that has none is of version 1.
# One in int8 is of version 3, which earlier releases refuse.
_VALUES: dict[int, tuple[str, ...]] = {1: ("format_version", "config", "filler", "users", "lengths", "context_lens")}
_VALUES[2] = _VALUES[3] = (*_VALUES[1], "gaps")
_TENSORS = {1: ("k", "v", "times"), 2: ("k", "v", "times"), 3: ("k", "v", "times", "k_scale", "v_scale")}


class _Saver:
    """While it lives, no history gives back a page."""


def save(cache: "PagedKVCache", users: list[Hashable] | None) -> dict[str, Any]:
    """A user is saved as it was at the start, from wherever its rows are when their turn comes."""
    pool, saver = cache._pool, _Saver()
    pool.savers.add(saver)
    try:
        is_everyone = users is None
        users = (pool.users_by_age() if cache.evict else pool.users()) if users is None else users
        held, filler = pool.committed(users), pool.filler()
        if not is_everyone:
            check_known(users, held)
        wanted = {user: history for user, history in zip(users, held, strict=True) if history is not None}
        for user in wanted:
            _plain_key(user)
        saved, tensors = _copy_rows(cache, wanted, skips_the_gone=is_everyone and cache.evict)
    finally:
        pool.savers.discard(saver)
    gaps = [_gap_of(history, cache.page_size) for history in saved.values()]
    version = 3 if cache.dtype is torch.int8 else 2 if any(gaps) else 1
    state: dict[str, Any] = {
        "format_version": version,
        "config": dataclasses.asdict(cache.config),
        "filler": None if filler is None else _as_values(filler),
        "users": [_plain_key(user) for user in saved],
        "lengths": [history.length for history in saved.values()],
        "context_lens": [history.context for history in saved.values()],
        **({"gaps": [(gap.start, gap.stop) for gap in gaps]} if version > 1 else {}),
        **dict(zip(_TENSORS[version], tensors, strict=True)),
    }
    return state | {"crc32": _crc_of(state)}


def _copy_rows(
    cache: "PagedKVCache", wanted: dict[Hashable, History], skips_the_gone: bool
) -> tuple[dict[Hashable, History], list[Tensor]]:
    rows = sum(history.length - len(_gap_of(history, cache.page_size)) for history in wanted.values())
    tensors = [
        torch.empty(len(paged), rows, *paged.shape[3:], dtype=paged.dtype, device="cpu")
        for paged in cache._pages.parts()
    ]
    saved: dict[Hashable, History] = {}
    done = 0
    for users in _batches(wanted):
        copied, places, count = None, _places_now(cache, users, wanted), 0
        while places != copied:  # an append leaves these rows alone, but pages that their user left may be another's
            if not skips_the_gone and (gone := [user for user in users if user not in places]):
                raise RuntimeError(f"user {gone[0]!r} was freed while the cache was being saved: save again")
            count = _read(cache, list(places.values()), [each[:, done:] for each in tensors])
            copied, places = places, _places_now(cache, users, wanted)
        saved.update(places)
        done += count
    return saved, [each if done == rows else each[:, :done].clone() for each in tensors]


def _batches(histories: dict[Hashable, History]) -> Iterator[list[Hashable]]:
    users, rows = [], 0
    for user, history in histories.items():
        users.append(user)
        if (rows := rows + history.length) >= CHUNK_ROWS:
            yield users
            users, rows = [], 0
    yield users


def _places_now(
    cache: "PagedKVCache", users: list[Hashable], wanted: dict[Hashable, History]
) -> dict[Hashable, History]:
    """Where the wanted rows lie, of those users who are still there."""
    return {
        user: now._replace(pages=now.pages[: len(wanted[user].pages)], length=wanted[user].length)
        for user, now in zip(users, cache._pool.committed(users), strict=True)
        if now is not None and now.serial == wanted[user].serial
    }


def _gap_of(history: History, page_size: int) -> range:
    blank = history.blank_places()
    return range(blank.start * page_size, blank.stop * page_size)


def _chunks(
    cache: "PagedKVCache", histories: Sequence[History], gaps: Sequence[range]
) -> Iterator[tuple[Pages, Tensor, Tensor, Tensor]]:
    """For some rows of a state at a time: their memory, their numbers in the state, and their pages and slots."""
    on_cpu = functools.partial(indices, device=torch.device("cpu"))
    counts = [history.length - len(gap) for history, gap in zip(histories, gaps, strict=True)]
    user, position = locate(torch.tensor([0, *accumulate(counts)], device="cpu"), sum(counts))
    position += torch.where(position >= on_cpu(gap.start for gap in gaps)[user], on_cpu(map(len, gaps))[user], 0)
    first_pages = on_cpu(accumulate((len(history.pages) for history in histories), initial=0))
    ids = on_cpu(page for history in histories for page in history.pages)
    pages, slots = ids[first_pages[user] + position // cache.page_size].long(), position % cache.page_size
    is_on_host = on_cpu(history.is_on_host for history in histories).bool()[user]
    for side, memory in enumerate(_memories(cache, histories)):
        if memory is not None:
            for rows in (is_on_host == side).nonzero()[:, 0].split(CHUNK_ROWS):
                yield memory, rows, pages[rows].to(memory.k.device), slots[rows].to(memory.k.device)


def _memories(cache: "PagedKVCache", histories: Sequence[History]) -> tuple[Pages, Pages | None]:
    """The device's, and the host's if one of the histories is there. Both are ready for use."""
    cache._await_pages(histories)
    if cache._host is None or not any(history.is_on_host for history in histories):
        return cache._pages, None
    cache._host.settle()
    return cache._pages, cache._host.pages


def _read(cache: "PagedKVCache", histories: Sequence[History], tensors: Sequence[Tensor]) -> int:
    count = 0
    for memory, rows, pages, slots in _chunks(cache, histories, [_gap_of(each, cache.page_size) for each in histories]):
        count += len(rows)
        for tensor, paged in zip(tensors, memory.parts(), strict=True):
            tensor[:, rows] = paged[:, pages, slots].cpu()
    return count


def _write(
    cache: "PagedKVCache", histories: Sequence[History], gaps: Sequence[range], tensors: Sequence[Tensor]
) -> None:
    memories = _memories(cache, histories)
    write_versions(cache._versions, [history for history in histories if not history.is_on_host])
    for side, memory in enumerate(memories):
        pages = [page for history in histories if history.is_on_host == side for page in history.own_pages]
        if memory is not None:
            memory.wipe(indices(pages, memory.k.device))
    for memory, rows, ids, slots in _chunks(cache, histories, gaps):
        parts = _converted(cache.dtype, *(tensor[:, rows].to(memory.k.device) for tensor in tensors))
        for part, paged in zip(parts, memory.parts(), strict=True):
            paged[:, ids, slots] = part


def _converted(dtype: torch.dtype, k: Tensor, v: Tensor, times: Tensor, *scales: Tensor) -> tuple[Tensor, ...]:
    """Some rows of a state, as the parts of pages of that dtype."""
    if k.dtype == dtype:
        return k, v, times, *scales
    if scales:
        k, v = dequantize(k, scales[0], dtype), dequantize(v, scales[1], dtype)
        if k.isinf().any() or v.isinf().any():  # int8 holds no infinity
            raise ValueError(f"the state has values that are too large for {dtype}: load it in int8 or in bfloat16")
        return k, v, times
    (k, k_scale), (v, v_scale) = quantize(k), quantize(v)
    return k, v, times, k_scale, v_scale


def load(cache: "PagedKVCache", state: Mapping[str, Any], stack: Any) -> None:
    _check_whole(state)
    _check_config(state["config"], cache.config)
    dtypes = {state["k"].dtype, cache.dtype}
    if len(dtypes) > 1 and not (torch.int8 in dtypes and dtypes.intersection(FLOATS)):
        raise TypeError(f"the state holds {state['k'].dtype}, but the cache holds {cache.dtype}")
    has_rows = any(state["lengths"])  # without any, it fits all weights
    saved = _as_filler(state["filler"], cache.device) if has_rows and state["filler"] is not None else None
    if has_rows and stack is not None:
        saved = _made_by(stack, saved)
    users = list(state["users"])
    gaps = [range(*gap) for gap in state["gaps"]] if state["format_version"] > 1 else [range(0)] * len(users)
    blanks = [places_within(gap, cache.page_size) for gap in gaps]
    reserve = functools.partial(cache._pool.reserve_free, users, state["lengths"], state["context_lens"], blanks)
    if has_rows and state["k"].dtype is torch.int8 is not cache.dtype:
        warnings.warn(f"the state is of an int8 cache, so its rows keep int8's error in {cache.dtype}", stacklevel=3)
    with Append(cache, reserve) as growths:
        _write(cache, [growth.after for growth in growths], gaps, _tensors_of(state))
        held = cache._pool.filler(saved)
        if has_rows and held is not None and (saved is None or saved.checksum != held.checksum):
            raise ValueError(
                "the state's rows were made by other weights than the cache's, or with another max_seq_len, "
                "attn_scale or use of key_ranges: load it into an empty cache, or prefill these users again"
            )


def _plain_key(user: Hashable) -> Hashable:
    """An equal key that `torch.load` takes without unpickling a class."""
    if isinstance(user, tuple):
        return tuple(map(_plain_key, user))
    if user is None or type(user) in (bool, float):
        return user
    if isinstance(user, numbers.Integral):
        return int(user)
    if isinstance(user, str):
        return str.__str__(user)
    raise TypeError(
        f"user {user!r} cannot be saved: a key must be an int, a str or a tuple of those, got a {type(user).__name__}"
    )


def _as_values(filler: Filler) -> tuple[Any, ...]:
    has_ranges, max_seq_len, attn_scale = filler.usage
    return filler.checksum, has_ranges, max_seq_len, None if attn_scale is None else attn_scale.item()


def _as_filler(values: tuple[Any, ...], device: torch.device) -> Filler:
    checksum, has_ranges, max_seq_len, scale = values
    attn_scale = None if scale is None else torch.tensor(scale, dtype=torch.float32, device=device)
    return Filler(None, checksum, False, Usage(has_ranges, max_seq_len, attn_scale))


def _made_by(stack: Any, saved: Filler | None) -> Filler:
    if not isinstance(getattr(stack, "config", None), HSTUConfig) or not hasattr(stack, "layers"):
        raise TypeError(f"stack must be an HSTUStack, got {type(stack).__name__}")
    if saved is None:
        raise ValueError("the state does not say which weights made it, as no stack's call filled its cache")
    if (checksum := _audit.checksum_at_rest(stack, saved.usage)) is None:
        raise ValueError("the stack's weights are sharded: load without it, and its first call will check them")
    if checksum != saved.checksum:
        raise ValueError("the state's rows were made by other weights than the stack's: prefill these users again")
    return saved._replace(stack=stack, has_weights_at_rest=True)


def _tensors_of(state: Mapping[str, Any]) -> list[Tensor]:
    return [state[name] for name in _TENSORS[state["format_version"]]]


def _crc_of(state: Mapping[str, Any]) -> int:
    tensors = [each.cpu().contiguous() for each in _tensors_of(state)]
    layouts = [(str(each.dtype), list(each.shape)) for each in tensors]
    crc = zlib.crc32(ascii([[state[name] for name in _VALUES[state["format_version"]]], layouts]).encode())
    for each in tensors:
        if each.numel():
            crc = zlib.crc32((ctypes.c_char * each.nbytes).from_address(each.data_ptr()), crc)
    return crc


def _check_whole(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what PagedKVCache.state_dict returned, got {type(state).__name__}")
    if (version := state.get("format_version", 1)) not in list(_VALUES):
        raise ValueError(f"the state has format version {version!r}, and this hstu_ops reads up to {max(_VALUES)}")
    if missing := [name for name in (*_VALUES[version], *_TENSORS[version], "crc32") if name not in state]:
        raise ValueError(f"the state is damaged, or not a cache's: it lacks {missing}")
    if any(type(each) is not Tensor or each.is_meta for each in _tensors_of(state)):
        raise ValueError(f"the state is damaged: {', '.join(_TENSORS[version])} must be tensors with values")
    if _crc_of(state) != state["crc32"]:
        raise ValueError("the state is damaged, or was cast or edited: its contents no longer match its crc32")


def _check_config(saved: Mapping[str, Any], config: HSTUConfig) -> None:
    """A field that the state lacks came later, and has its default. Dropout does not touch cached rows."""
    fields = {field.name: field.default for field in dataclasses.fields(config)} | dict(saved)
    del fields["output_dropout_ratio"]
    if changed := [name for name, value in fields.items() if value != getattr(config, name, None)]:
        theirs = ", ".join(f"{name}={fields[name]!r}" for name in changed)
        ours = ", ".join(f"{name}={getattr(config, name, None)!r}" for name in changed)
        raise ValueError(f"the state was saved with {theirs}, but the cache's config has {ours}")
