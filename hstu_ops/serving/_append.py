"""One append to a cache, from reserving its pages to keeping or undoing its rows."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops.serving._page_pool import Admission, Growth, History
from hstu_ops.serving._snapshot import locate, pages_and_slots
from hstu_ops.serving._versions import page_versions

if TYPE_CHECKING:
    from hstu_ops.serving._cache import PagedKVCache

CHUNK_ROWS = 4096  # rows go to and from the host in parts, since a cache may leave little of its device free


class _GuardedExit:
    """An `__exit__` that gives up the append if the `with` statement ends and it has not run to its end.

    A signal handler can raise on entry to a method, before any `try` in it. But only the statement holds the object
    that it looked up, so that object's end marks the statement's.
    """

    def __get__(self, append: "Append | None", owner: type["Append"]) -> Callable[..., None]:
        if append is None:
            return owner._exit
        bound = functools.partial(owner._exit, append)
        if not append._is_entered:
            append._guard = weakref.ref(bound, append._give_up)
        return bound


class Append:
    """The context manager of `PagedKVCache.append`."""

    __exit__ = _GuardedExit()

    def __init__(
        self,
        cache: "PagedKVCache",
        users: list[Hashable],
        counts: Sequence[int],
        contexts: Sequence[int],
        admit: Admission | None,
    ) -> None:
        if not isinstance(counts, Iterable):
            raise TypeError(f"counts must be a list of ints, one for each user, got {type(counts).__name__}")
        counts = [_checks.as_integer("counts", count) for count in counts]
        _checks.check_at_least(0, counts=min(counts, default=0))
        if len(counts) != len(users):
            raise ValueError(f"users must name one user for each of the {len(counts)} sequences, got {len(users)}")
        self._cache, self._request = cache, (users, counts, contexts, admit)
        self._growths: list[Growth] = []
        self._rows: NewRows | None = None
        self._guard: object = None
        self._is_entered = False

    def __enter__(self) -> "NewRows":
        cache = self._cache
        if self._is_entered:
            raise RuntimeError("an append can be entered only once: call cache.append again")
        if cache.k.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an append hands out pages on the host, which a CUDA graph cannot capture")
        self._is_entered = True
        try:
            cache._pool.reserve(*self._request, self._growths)
            # First, so that no snapshot passes for current once a page has changed.
            self._write_versions([after for _, _, after in self._growths])
            new_pages = cache._indices(page for growth in self._growths for page in growth.new_pages).long()
            for pages in cache._paged():
                pages.index_fill_(1, new_pages, 0)
            self._rows = NewRows(cache, self._growths)
            return self._rows
        except BaseException:
            self._close()
            raise

    def _exit(self, error_type: type[BaseException] | None, *_: Any) -> None:
        try:
            if error_type is None and self._rows is not None:
                self._rows._check_complete()
                self._cache._pool.commit(self._growths)
        finally:
            self._close()

    def _close(self) -> None:
        """Undo whatever is not committed. If it is cut short, it can run again."""
        pool, rows = self._cache._pool, self._rows
        if rows is not None:
            rows._is_open = False
        if pool.is_reserved(self._growths):
            if rows is not None:
                rows._erase()
            self._write_versions([before for _, before, _ in self._growths])
            pool.cancel(self._growths)
        self._guard = None

    def _give_up(self, _: object) -> None:
        try:
            self._close()
        finally:  # if the device has failed, the users can still be freed, and their versions refuse every snapshot
            self._cache._pool.cancel(self._growths)

    def _write_versions(self, histories: Sequence[History]) -> None:
        """Give the pages that the append changes their versions in these histories, one for each user."""
        pages: list[int] = []
        versions: list[int] = []
        for (_, before, after), history in zip(self._growths, histories, strict=True):
            if after.length > before.length:
                first = max(len(before.pages) - 1, 0)
                pages += history.pages[first:]
                versions += page_versions(history, first)
        both = torch.tensor([pages, versions], dtype=torch.int64, device=self._cache.k.device)
        self._cache._versions[both[0]] = both[1]


class NewRows:
    """The rows of an open append. `page_table` and `seq_offsets` describe the users with those rows added."""

    def __init__(self, cache: "PagedKVCache", growths: Sequence[Growth]) -> None:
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
        if isinstance(layer, (bool, float)) or layer not in range(self._cache.config.num_layers):
            raise ValueError(f"layer must be in [0, {self._cache.config.num_layers}), got {layer!r}")
        _checks.check_are_tensors({"k": k, "v": v})
        for name, rows, pages in (("k", k, self._cache.k[layer]), ("v", v, self._cache.v[layer])):
            needed = [self._pages.shape[0], *pages.shape[2:]], pages.dtype, pages.device
            if (given := (list(rows.shape), rows.dtype, rows.device)) != needed:
                raise ValueError(f"{name} must have the shape, dtype and device {needed}, got {given}")
            pages[self._pages, self._slots] = rows.detach()
        self._unwritten.discard(int(layer))

    def _write_times(self, times: Tensor) -> None:
        self._cache._times[self._pages, self._slots] = times

    def _write_all(self, parts: Sequence[Tensor]) -> None:
        """Every layer's k and v, and the times, from any device. Each has the rows as its second dimension."""
        for pages, rows in zip(self._cache._paged(), parts, strict=True):
            for start in range(0, rows.shape[1], CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                pages[:, self._pages[chunk], self._slots[chunk]] = rows[:, chunk].to(pages.device)
        self._unwritten.clear()

    def _check_complete(self) -> None:
        if self._unwritten:
            raise RuntimeError(f"an append must write every layer, and left out {sorted(self._unwritten)}")

    def _erase(self) -> None:
        for pages in self._cache._paged():
            pages[:, self._pages, self._slots] = 0
