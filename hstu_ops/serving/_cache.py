"""A paged cache of each layer's k and v."""

import contextlib
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from hstu_ops import _checks
from hstu_ops._call import MAX_ROWS
from hstu_ops._page_table import PageTable
from hstu_ops.modules._attention import Device
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.serving import _audit, _saving
from hstu_ops.serving._append import Append, NewRows
from hstu_ops.serving._page_pool import BLANK_PAGE, Filler, History, PagePool, Usage
from hstu_ops.serving._snapshot import CacheSnapshot
from hstu_ops.serving._versions import NO_STACK

Users = Iterable[Hashable] | Tensor


class PagedKVCache:
    """Each user's k and v, for every layer of `config`, in `num_pages` pages of `page_size` rows.

    A user is any hashable key. Any number of threads may call at once, for different users. Device work goes on the
    caller's stream: let a user's work finish before another stream takes that user, and before freeing it.

    Attributes:
        k: `[layers, num_pages + 1, page_size, heads, attention_dim]`. Page 0 belongs to nobody. Read it only.
        v: The same, with `hidden_dim`.
        kv: `[layers, num_pages + 1, 2, page_size, heads, dim]`, which k and v are views of; None if their dims differ.
    """

    def __init__(
        self,
        config: HSTUConfig,
        num_pages: int,
        page_size: int = 64,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(config, HSTUConfig):
            raise TypeError(f"config must be an HSTUConfig, got {type(config).__name__}")
        num_pages, page_size = _checks.as_integer("num_pages", num_pages), _checks.as_integer("page_size", page_size)
        _checks.check_at_least(1, num_pages=num_pages, page_size=page_size)
        if max(num_pages, page_size) > MAX_ROWS:
            raise ValueError(f"num_pages and page_size must be at most {MAX_ROWS}, got {num_pages} and {page_size}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating dtype, such as torch.bfloat16, got {dtype!r}")
        if not isinstance(device, (torch.device, str, int, type(None))):
            raise TypeError(f"device must be a torch.device or its name, got {device!r}")
        if not config.causal and config.num_layers > 1:
            raise ValueError(
                "a stack of several layers with causal=False cannot be cached: its history sees the candidates. "
                "If key_ranges hide every later row, causal=True gives the same model"
            )
        if config.truncate_after_layer:
            raise ValueError(
                "a stack with truncate_after_layer cannot be cached: each new event moves the cut, and so changes "
                "the later layers' rows. Call the stack with target_rows"
            )
        self.config, self.num_pages, self.page_size = config, num_pages, page_size
        pages, page = (config.num_layers, num_pages + 1), (page_size, config.num_heads)
        self.kv: Tensor | None = None
        # Rows that belong to no user always hold zeros on a page in use: scorers exported by 0.1.0 read them.
        with torch.inference_mode(False):  # or they could be written only in that mode
            if config.attention_dim == config.hidden_dim:
                self.kv = torch.zeros(*pages, 2, *page, config.hidden_dim, device=device, dtype=dtype)
                self.k, self.v = self.kv[:, :, 0], self.kv[:, :, 1]
            else:
                self.k = torch.zeros(*pages, *page, config.attention_dim, device=device, dtype=dtype)
                self.v = torch.zeros(*pages, *page, config.hidden_dim, device=device, dtype=dtype)
            self._times = self.k.new_zeros(num_pages + 1, page_size, dtype=torch.int64)
            self._versions = self.k.new_zeros(num_pages + 1, dtype=torch.int64)
        self._pool = PagePool(num_pages, page_size)

    def __contains__(self, user: Hashable) -> bool:
        return user in self._pool

    @property
    def free_pages(self) -> int:
        return self._pool.free_pages()

    def users(self) -> list[Hashable]:
        """Who is cached, the earliest first."""
        return self._pool.users()

    def lengths(self, users: Users) -> list[int]:
        """The rows cached for each user."""
        return [history.length for history in self._pool.histories(as_users(users))]

    def free(self, users: Users) -> None:
        """Forget these users, and let others reuse their pages."""
        self._pool.release(as_users(users))

    def page_table(self, users: Users) -> PageTable:
        """These users' pages, in int32, for `delta_hstu_mha` with `k[layer]` and `v[layer]`."""
        return self._page_table(self._pool.histories(as_users(users)))

    def snapshot(
        self, users: Users, *, max_pages: int | None = None, out: CacheSnapshot | None = None
    ) -> CacheSnapshot:
        """These users' histories, for `HSTUStack.score_candidates`. It copies no rows, and lasts until one changes.

        Args:
            users: One for each sequence of candidates. They may repeat.
            max_pages: Leave room for this many pages in all, so that the result can be `out` for longer histories.
            out: An earlier snapshot of as many users, to overwrite in place, as a CUDA graph needs.
        """
        histories = self._pool.histories(as_users(users))
        self._versions[BLANK_PAGE].fill_(self._checksum(verify=bool(histories)))
        table = self._page_table(histories)
        used = table.page_ids.shape[0]
        if out is not None:
            if not isinstance(out, CacheSnapshot) or out.current_versions is not self._versions:
                raise ValueError("out must be a snapshot of this cache")
            if out.lengths.shape[0] != len(histories):
                raise ValueError(f"out is a snapshot of {out.lengths.shape[0]} users, got {len(histories)}")
            max_pages = out.page_ids.shape[0] - 1
        room = used if max_pages is None else _checks.as_integer("max_pages", max_pages)
        if used > room:
            raise ValueError(f"these users hold {used} pages, and the snapshot's max_pages is {room}")
        page_ids = torch.nn.functional.pad(table.page_ids, (0, room + 1 - used), value=BLANK_PAGE)
        lengths = self._indices(history.length for history in histories)
        contexts = self._indices(history.context for history in histories)
        own = page_ids, self._versions[page_ids], table.page_offsets, lengths, contexts
        if out is None:
            return CacheSnapshot(self.k, self.v, self._times, self._versions, *own)
        for old, new in zip(out[-len(own) :], own, strict=True):
            old.copy_(new)
        return out

    def append(self, users: Users, counts: Sequence[int]) -> contextlib.AbstractContextManager[NewRows]:
        """Add `counts[b]` rows to each user, new or known, for a model other than `HSTUStack`:

            with cache.append(users, counts) as rows:
                rows.write(layer, k, v)  # then attend with rows.page_table and rows.seq_offsets

        If the block raises, the users keep the rows that they had.
        """
        users = as_users(users)
        return Append(self, users, counts, [min(self.config.contextual_seq_len, MAX_ROWS)] * len(users), None)

    def state_dict(self, users: Users | None = None) -> dict[str, Any]:
        """A copy on the CPU of these users' rows, or of everyone's, for `torch.save`."""
        return _saving.save(self, None if users is None else as_users(users))

    def load_state_dict(self, state: Mapping[str, Any], *, stack: nn.Module | None = None) -> None:
        """Add the users of a `state_dict`, who must be new: all of them, or if it raises, none.

        Args:
            stack: The one that will serve them. Without it, an empty cache notices other weights only on use.
        """
        _saving.load(self, state, stack)

    def _paged(self) -> tuple[Tensor, ...]:
        """All that it keeps for a row, as `[layers or 1, pages, page_size, ...]`."""
        return self.k, self.v, self._times[None]

    def _indices(self, values: Iterable[int]) -> Tensor:
        packed = array("i", values)
        host = torch.frombuffer(packed, dtype=torch.int32) if packed else torch.zeros(0, dtype=torch.int32)
        return host.to(self.k.device, copy=True)

    def _page_table(self, histories: Sequence[History]) -> PageTable:
        page_ids = array("i")
        for history in histories:
            page_ids += history.pages
        return PageTable(
            self._indices(page_ids),
            self._indices(accumulate((len(history.pages) for history in histories), initial=0)),
            self._indices(history.length and (history.length - 1) % self.page_size + 1 for history in histories),
        )

    def _accept(self, stack: nn.Module, checksum: int, usage: Usage) -> None:
        """Cached rows are right only for the model that made them. Call it before an append is committed."""
        filler = self._pool.filler()
        if filler is None or filler.stack is None:
            is_at_rest = _audit.checksum_at_rest(stack, usage) == checksum
            filler = self._pool.filler(Filler(stack, checksum, is_at_rest, usage))
        assert filler is not None
        if filler.stack is not None and filler.stack is not stack:
            raise ValueError("the cache holds the rows of another stack: give each stack its own")
        if filler.checksum != checksum:
            _audit.check_usage(filler.usage, usage)
            raise _audit.weights_changed()

    def _checksum(self, verify: bool) -> int:
        """The blank page's version. Changed weights raise here, where a sync is allowed: scoring could not."""
        if (filler := self._pool.filler()) is None:
            return NO_STACK
        can_verify = verify and filler.has_weights_at_rest
        if can_verify and _audit.checksum_at_rest(filler.stack, filler.usage) not in (None, filler.checksum):
            raise _audit.weights_changed()
        return filler.checksum


def as_users(users: Users) -> list[Hashable]:
    if isinstance(users, Tensor):
        users = users.tolist()
    if isinstance(users, (str, bytes)) or not isinstance(users, Iterable):
        raise TypeError(f"users must be a list of keys, one for each sequence, got {users!r}")
    keys = list(users)
    if any(isinstance(key, Tensor) for key in keys):
        raise TypeError(
            "users must be a tensor of ids or a list of keys, got a list of tensors, which hash by identity"
        )
    try:
        hash(tuple(keys))
    except TypeError as error:
        raise TypeError(f"users must be a flat list of hashable keys, got an {error}") from None
    return keys
