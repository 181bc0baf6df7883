"""Some users' cached rows as a dict of plain values and CPU tensors, and back."""

import ctypes
import dataclasses
import numbers
import zlib
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hstu_ops.modules._config import HSTUConfig
from hstu_ops.serving import _audit
from hstu_ops.serving._append import CHUNK_ROWS, Append
from hstu_ops.serving._page_pool import Filler, Usage, admit_new
from hstu_ops.serving._snapshot import locate, pages_and_slots

if TYPE_CHECKING:
    from hstu_ops.serving._cache import PagedKVCache

FORMAT_VERSION = 1
# In the order that the CRC takes them. `filler` is None, or a stack's checksum and the fields of its `Usage`.
_VALUES = ("format_version", "config", "filler", "users", "lengths", "context_lens")
_TENSORS = ("k", "v", "times")


def save(cache: "PagedKVCache", users: list[Hashable] | None) -> dict[str, Any]:
    histories, filler = cache._pool.committed(users)
    lengths = [history.length for history in histories.values()]
    state: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(cache.config),
        "filler": None if filler is None else _as_values(filler),
        "users": [_plain_key(user) for user in histories],
        "lengths": lengths,
        "context_lens": [history.context for history in histories.values()],
    }
    rows, table = sum(lengths), cache._page_table(list(histories.values()))
    pages, slots = pages_and_slots(
        table, *locate(cache._indices(accumulate(lengths, initial=0)), rows), cache.page_size
    )
    for name, paged in zip(_TENSORS, cache._paged(), strict=True):
        state[name] = torch.empty(len(paged), rows, *paged.shape[3:], dtype=paged.dtype, device="cpu")
        for start in range(0, rows, CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            state[name][:, chunk] = paged[:, pages[chunk], slots[chunk]]
    # An append leaves these rows alone, but a freed user's pages may have gone to another.
    now = cache._pool.committed(None)[0]
    if gone := [user for user, history in histories.items() if user not in now or now[user].serial != history.serial]:
        raise RuntimeError(f"user {gone[0]!r} was freed while the cache was being saved: save again")
    return state | {"crc32": _crc_of(state)}


def load(cache: "PagedKVCache", state: Mapping[str, Any], stack: Any) -> None:
    _check_whole(state)
    _check_config(state["config"], cache.config)
    if state["k"].dtype != cache.k.dtype:
        raise TypeError(f"the state holds {state['k'].dtype}, but the cache holds {cache.k.dtype}")
    has_rows = any(state["lengths"])  # without any, it fits all weights
    saved = _as_filler(state["filler"], cache.k.device) if has_rows and state["filler"] is not None else None
    if has_rows and stack is not None:
        saved = _made_by(stack, saved)
    with Append(cache, list(state["users"]), state["lengths"], state["context_lens"], admit_new) as rows:
        rows._write_all([state[name] for name in _TENSORS])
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


def _crc_of(state: Mapping[str, Any]) -> int:
    tensors: list[Tensor] = [state[name].cpu().contiguous() for name in _TENSORS]
    layouts = [(str(each.dtype), list(each.shape)) for each in tensors]
    crc = zlib.crc32(ascii([[state[name] for name in _VALUES], layouts]).encode())
    for each in tensors:
        if each.numel():
            crc = zlib.crc32((ctypes.c_char * each.nbytes).from_address(each.data_ptr()), crc)
    return crc


def _check_whole(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what PagedKVCache.state_dict returned, got {type(state).__name__}")
    if (version := state.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"the state has format version {version!r}, and this hstu_ops reads {FORMAT_VERSION}")
    if missing := [name for name in (*_VALUES, *_TENSORS, "crc32") if name not in state]:
        raise ValueError(f"the state is damaged, or not a cache's: it lacks {missing}")
    if any(type(state[name]) is not Tensor or state[name].is_meta for name in _TENSORS):
        raise ValueError(f"the state is damaged: {', '.join(_TENSORS)} must be tensors with values")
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
