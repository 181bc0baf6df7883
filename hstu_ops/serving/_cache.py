"""A paged cache of each layer's k and v."""

import contextlib
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from hstu_ops import _checks
from hstu_ops._page_table import PageTable
from hstu_ops.modules._attention import Device
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.serving._page_pool import BLANK_PAGE, Admission, Growth, History, PagePool
from hstu_ops.serving._snapshot import CacheSnapshot, locate, pages_and_slots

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
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating dtype, got {dtype}")
        if not config.causal and config.num_layers > 1:
            raise ValueError(
                "a stack of several layers with causal=False cannot be cached: its history sees the candidates"
            )
        self.config, self.num_pages, self.page_size = config, num_pages, page_size
        pages, page = (config.num_layers, num_pages + 1), (page_size, config.num_heads)
        self.kv: Tensor | None = None
        # Rows that belong to no user always hold zeros on a page in use: scoring counts on that.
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
        self._filled_by: tuple[nn.Module, list[tuple[int, int]]] | None = None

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
        if histories:
            self._check_weights()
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

    def append(self, users: Users, counts: Sequence[int]) -> contextlib.AbstractContextManager["_NewRows"]:
        """Add `counts[b]` rows to each user, new or known, for a model other than `HSTUStack`:

            with cache.append(users, counts) as rows:
                rows.write(layer, k, v)  # then attend with rows.page_table and rows.seq_offsets

        If the block raises, the users keep the rows that they had.
        """
        users = as_users(users)
        return self._append(users, counts, [self.config.contextual_seq_len] * len(users), None)

    @contextlib.contextmanager
    def _append(
        self, users: list[Hashable], counts: Sequence[int], contexts: Sequence[int], admit: Admission | None
    ) -> Iterator["_NewRows"]:
        counts = [_checks.as_integer("counts", count) for count in counts]
        _checks.check_at_least(0, counts=min(counts, default=0))
        if len(counts) != len(users):
            raise ValueError(f"users must name one user for each of the {len(counts)} sequences, got {len(users)}")
        if self.k.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an append hands out pages on the host, which a CUDA graph cannot capture")
        growths, rows = self._pool.reserve(users, counts, contexts, admit), None
        try:
            self._prepare_pages(growths)
            yield (rows := _NewRows(self, growths))
            rows._check_complete()
        except BaseException:
            try:
                if rows is not None:
                    rows._erase()
            finally:
                self._pool.cancel(growths)
            raise
        else:
            self._pool.commit(growths)
        finally:
            if rows is not None:
                rows._is_open = False

    def _prepare_pages(self, growths: Sequence[Growth]) -> None:
        """Wipe the new pages, and mark every page that is about to change."""
        new_pages = self._indices(page for growth in growths for page in growth.new_pages).long()
        self.k.index_fill_(1, new_pages, 0)
        self.v.index_fill_(1, new_pages, 0)
        self._times.index_fill_(0, new_pages, 0)
        changing = self._indices(
            page
            for _, before, after in growths
            if after.length > before.length
            for page in after.pages[max(len(before.pages) - 1, 0) :]
        )
        self._versions[changing] += 1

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

    def _accept(self, stack: nn.Module) -> None:
        """Cached rows are right only for the weights that made them."""
        if self._filled_by is None or self.free_pages == self.num_pages:
            self._filled_by = stack, _fingerprint(stack)
        elif self._filled_by[0] is not stack:
            raise ValueError("the cache holds the rows of another stack: give each stack its own")
        else:
            self._check_weights()

    def _check_weights(self) -> None:
        if self._filled_by is not None and self._filled_by[1] != _fingerprint(self._filled_by[0]):
            raise RuntimeError(
                "the stack's weights changed after the cache was filled, so its rows are stale: "
                "call cache.free(cache.users()) and prefill again"
            )


class _NewRows:
    """The rows of an open append. `page_table` and `seq_offsets` describe the users with those rows added."""

    def __init__(self, cache: PagedKVCache, growths: Sequence[Growth]) -> None:
        self.page_table = cache._page_table([growth.after for growth in growths])
        self.seq_offsets = cache._indices(accumulate((growth.after.length for growth in growths), initial=0))
        self._cache, self._growths, self._is_open = cache, growths, True
        self._unwritten = set(range(cache.config.num_layers))
        offsets = list(accumulate((after.length - before.length for _, before, after in growths), initial=0))
        sequence, place = locate(cache._indices(offsets), offsets[-1])
        position = cache._indices(growth.before.length for growth in growths)[sequence] + place
        pages, slots = pages_and_slots(self.page_table, sequence, position, cache.page_size)
        self._pages, self._slots = pages.long(), slots.long()

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Store one layer's k and v, each `[sum(counts), heads, dim]`."""
        if not self._is_open:
            raise RuntimeError("write must be called inside the block of cache.append")
        if layer not in range(self._cache.config.num_layers):
            raise ValueError(f"layer must be in [0, {self._cache.config.num_layers}), got {layer!r}")
        _checks.check_are_tensors({"k": k, "v": v})
        for name, rows, pages in (("k", k, self._cache.k[layer]), ("v", v, self._cache.v[layer])):
            needed = [self._pages.shape[0], *pages.shape[2:]], pages.dtype, pages.device
            if (given := (list(rows.shape), rows.dtype, rows.device)) != needed:
                raise ValueError(f"{name} must have the shape, dtype and device {needed}, got {given}")
            pages[self._pages, self._slots] = rows.detach()
        self._unwritten.discard(layer)

    def _write_times(self, times: Tensor) -> None:
        self._cache._times[self._pages, self._slots] = times

    def _check_complete(self) -> None:
        if self._unwritten:
            raise RuntimeError(f"an append must write every layer, and left out {sorted(self._unwritten)}")

    def _erase(self) -> None:
        for pages in self._cache.k, self._cache.v, self._cache._times[None]:
            pages[:, self._pages, self._slots] = 0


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
    return keys


def _fingerprint(stack: nn.Module) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in stack.parameters()]
