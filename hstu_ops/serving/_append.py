"""One append to a cache, from reserving its pages to keeping or undoing its rows."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._call import FLOATS
from hstu_ops.serving import _writes
from hstu_ops.serving._admission import NoTurnError
from hstu_ops.serving._history import Growth, History
from hstu_ops.serving._pages import KeysAndValues

if TYPE_CHECKING:
    from hstu_ops.serving._cache import PagedKVCache

PATIENCE = 5.0  # seconds that a call waits for those of other threads
_PAUSE = 5e-5

Reserve = Callable[[list[Growth]], None]  # fills the list, as the pool's methods do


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
    """A context manager that gives the users' growths. Its block writes their rows, or raises."""

    __exit__ = _GuardedExit()

    def __init__(
        self, cache: "PagedKVCache", reserve: Reserve, left_behind: Callable[[History], range] | None = None
    ) -> None:
        self._cache, self._reserve, self._left_behind = cache, reserve, left_behind
        self._growths: list[Growth] = []
        self._guard: object = None
        self._is_entered = False

    def __enter__(self) -> Any:
        cache = self._cache
        if self._is_entered:
            raise RuntimeError("an append can be entered only once: call cache.append again")
        if cache._versions.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an append hands out pages on the host, which a CUDA graph cannot capture")
        self._is_entered = True
        try:
            self._reserve(self._growths)
            cache._await_pages([after for _, _, after, _ in self._growths])
            return self._open()
        except BaseException:
            self._close()
            raise

    def _open(self) -> Any:
        return self._growths

    def _check_complete(self) -> None:
        pass

    def _exit(self, error_type: type[BaseException] | None, *_: Any) -> None:
        try:
            if error_type is None:
                self._check_complete()
                self._cache._order.mark()
                self._cache._pool.commit(self._growths, self._left_behind)
        finally:
            self._close()

    def _close(self) -> None:
        """Undo whatever is not committed. If it is cut short, it can run again."""
        cache = self._cache
        if cache._pool.is_reserved(self._growths):
            befores = [before for _, before, after, _ in self._growths if after.length > before.length > 0]
            cache._await_pages(befores)
            for before in befores:  # a new page is wiped by its next owner
                for pages in cache._pages.parts():
                    pages[:, before.pages[-1], (before.length - 1) % cache.page_size + 1 :] = 0
            _writes.write_versions(cache._versions, befores, only_last=True)
            cache._order.mark()
            cache._pool.cancel(self._growths)
        self._guard = None

    def _give_up(self, _: object) -> None:
        try:
            self._close()
        finally:  # if the device has failed, the users can still be freed, and their versions refuse every snapshot
            self._cache._pool.cancel(self._growths)


def patiently(reserve: Reserve, growths: list[Growth]) -> None:
    """Wait while other threads' calls are in the way. It polls, as a signal handler could leave a condition locked."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return reserve(growths)
        except NoTurnError as error:
            if not error._is_due_to_others or time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE)


class OwnAppend(Append):
    """The context manager of `PagedKVCache.append`."""

    _rows: "NewRows | None" = None

    def _open(self) -> "NewRows":
        self._rows = NewRows(self._cache, self._growths)
        return self._rows

    def _check_complete(self) -> None:
        if self._rows is not None and self._rows._unwritten:
            raise RuntimeError(f"an append must write every layer, and left out {sorted(self._rows._unwritten)}")

    def _close(self) -> None:
        if self._rows is not None:
            self._rows._is_open = False
        super()._close()


class NewRows:
    """The rows of an open append. `page_table` and `seq_offsets` describe the users with those rows added."""

    def __init__(self, cache: "PagedKVCache", growths: Sequence[Growth]) -> None:
        self.page_table = cache._page_table([growth.after for growth in growths])
        self.seq_offsets = cache._indices(accumulate((growth.after.length for growth in growths), initial=0))
        self._cache, self._is_open, self._unwritten = cache, True, set(range(cache.config.num_layers))
        offsets = list(accumulate((after.length - before.length for _, before, after, _ in growths), initial=0))
        self._count = offsets[-1]
        self._runs = cache._indices(_writes.runs_of(growths, offsets, cache.page_size)).view(-1, _writes.RUN_WORDS)
        _writes.open_pages(self._runs, cache._versions, cache._pages.times, None, "auto")
        new_pages = cache._indices(page for growth in growths for page in growth.new_pages)
        cache._pages.wipe(new_pages)  # which the caller may read before it has written them

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Store one layer's k and v, each `[sum(counts), heads, dim]`. An int8 cache quantises them."""
        cache = self._cache
        if not self._is_open:
            raise RuntimeError("write must be called inside the block of cache.append")
        held = KeysAndValues(**cache.keys_and_values(layer))
        _checks.check_are_tensors({"k": k, "v": v})
        if (dtype := cache.dtype) is torch.int8 and (dtype := k.dtype) not in FLOATS:
            raise TypeError(f"an int8 cache quantises k and v itself, so they must be one of {FLOATS}, got {dtype}")
        for name, rows, pages in (("k", k, held.k), ("v", v, held.v)):
            needed = [self._count, *pages.shape[2:]], dtype, pages.device
            if (given := (list(rows.shape), rows.dtype, rows.device)) != needed:
                raise ValueError(f"{name} must have the shape, dtype and device {needed}, got {given}")
        _writes.write_rows(self._runs, k.detach(), v.detach(), held, "auto")
        self._unwritten.discard(int(layer))
