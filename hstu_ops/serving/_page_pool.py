"""Which pages of a cache belong to whom. This is host bookkeeping only, and all of it happens under one lock.

A signal handler may raise between any two calls. So a change is first recorded whole, in one assignment, and then
applied in steps that can be repeated: whoever takes the lock next finishes it.
"""

import itertools
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

# It is never handed out, so it always holds zeros.
BLANK_PAGE = 0


class CacheFullError(RuntimeError):
    """The cache has too few free pages for a call, which has changed nothing."""


class History(NamedTuple):
    """One user's rows. An append makes a new one, so a reader needs no lock."""

    pages: "array[int]"
    length: int
    context: int
    serial: int  # tells it from the pages' earlier owners


class Growth(NamedTuple):
    """A user's history on either side of an append."""

    user: Hashable
    before: History
    after: History

    @property
    def new_pages(self) -> "array[int]":
        return self.after.pages[len(self.before.pages) :]


class Usage(NamedTuple):
    """What the calls on one cache must agree on, as the cached rows depend on it."""

    has_ranges: bool
    max_seq_len: int  # the divisor; 0 with an attn_scale, or -1 if that has a value for each row
    attn_scale: Any = None  # a 0-d one, in fp32


class Filler(NamedTuple):
    """The stack that made the cached rows."""

    stack: Any  # None for loaded rows, until a stack with this checksum comes
    checksum: int
    has_weights_at_rest: bool  # False if a wrapper, such as FSDP, lends them only during a call
    usage: Usage


class _Change(NamedTuple):
    kept_free: int  # the free list is cut to this length, and then gains `freed`
    freed: list[int]
    histories: dict[Hashable, History | None]  # None removes the user
    growing: dict[Hashable, Growth | None]


# Raises if the user, with this history or none, may not take that many more rows.
Admission = Callable[[Hashable, History | None, int], None]


def admit_new(user: Hashable, history: History | None, count: int) -> None:
    if history is not None:
        raise ValueError(f"user {user!r} is already in the cache: append to it, or free it first")


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self._num_pages, self._page_size = num_pages, page_size
        self._free = list(range(num_pages, BLANK_PAGE, -1))
        self._histories: dict[Hashable, History] = {}
        self._growing: dict[Hashable, Growth] = {}
        self._filler: Filler | None = None
        self._serials = itertools.count(1)
        self._unfinished: _Change | None = None
        self._lock = threading.Lock()

    def __contains__(self, user: Hashable) -> bool:
        with self._lock:
            self._finish()
            return user in self._histories

    def free_pages(self) -> int:
        with self._lock:
            self._finish()
            return len(self._free)

    def users(self) -> list[Hashable]:
        with self._lock:
            self._finish()
            return list(self._histories)

    def histories(self, users: Sequence[Hashable]) -> list[History]:
        with self._lock:
            self._finish()
            return self._settled_histories(users)

    def committed(self, users: Sequence[Hashable] | None) -> tuple[dict[Hashable, History], Filler | None]:
        """The histories of these users or of all, as they were before any open append, and who made them."""
        with self._lock:
            self._finish()
            users = list(self._histories) if users is None else users
            return dict(zip(users, self._known_histories(users), strict=True)), self._filler

    def filler(self, candidate: Filler | None = None) -> Filler | None:
        """Who made the rows. If no stack has since the cache was last empty, `candidate` becomes that one."""
        with self._lock:
            self._finish()
            held = self._filler
            if held is None or (held.stack is None and candidate is not None and candidate.checksum == held.checksum):
                self._filler = candidate
            return self._filler

    def release(self, users: Sequence[Hashable]) -> None:
        with self._lock:
            self._finish()
            leaving = dict(zip(users, self._settled_histories(users), strict=True))
            pages = [page for history in leaving.values() for page in history.pages]
            self._apply(_Change(len(self._free), pages, dict.fromkeys(leaving), {}))

    def reserve(
        self,
        users: Sequence[Hashable],
        counts: Sequence[int],
        contexts: Sequence[int],
        admit: Admission | None,
        growths: list[Growth],
    ) -> None:
        """Take pages for more rows, for all the users or none. `commit` or `cancel` must follow.

        It fills the caller's empty `growths`, as a result could be lost on its way back.
        """
        if repeated := [user for user, times in Counter(users).items() if times > 1]:
            raise ValueError(f"users must differ from each other in a call that writes, got {repeated[0]!r} again")
        with self._lock:
            self._finish()
            self._check_settled(users)
            befores, needs = [], []
            for user, count, context in zip(users, counts, contexts, strict=True):
                if admit is not None:
                    admit(user, self._histories.get(user), count)
                before = self._histories.get(user) or History(array("i"), 0, context, next(self._serials))
                befores.append(before)
                needs.append(-(-(before.length + count) // self._page_size) - len(before.pages))
            if sum(needs) > len(self._free):
                raise CacheFullError(
                    f"the cache is full: this call needs {sum(needs)} more pages of {self._page_size} rows, and "
                    f"{len(self._free)} of {self._num_pages} are free; free some users and call again"
                )
            free = reversed(self._free)
            for user, before, count, need in zip(users, befores, counts, needs, strict=True):
                pages = before.pages + array("i", itertools.islice(free, need))
                after = History(pages, before.length + count, before.context, before.serial)
                growths.append(Growth(user, before, after))
            self._apply(_Change(len(self._free) - sum(needs), [], {}, {growth.user: growth for growth in growths}))

    def is_reserved(self, growths: Sequence[Growth]) -> bool:
        """Whether they still await `commit` or `cancel`."""
        with self._lock:
            self._finish()
            return self._is_reserved(growths)

    def commit(self, growths: Sequence[Growth]) -> None:
        with self._lock:
            self._finish()
            histories: dict[Hashable, History | None] = {growth.user: growth.after for growth in growths}
            self._apply(_Change(len(self._free), [], histories, dict.fromkeys(histories)))

    def cancel(self, growths: Sequence[Growth]) -> None:
        """Does nothing unless they are reserved."""
        with self._lock:
            self._finish()
            if self._is_reserved(growths):
                pages = [page for growth in growths for page in growth.new_pages]
                self._apply(_Change(len(self._free), pages, {}, {growth.user: None for growth in growths}))

    def _apply(self, change: _Change) -> None:
        self._unfinished = change
        self._finish()

    def _finish(self) -> None:
        if (change := self._unfinished) is None:
            return
        self._free[change.kept_free :] = change.freed
        _update(self._histories, change.histories)
        _update(self._growing, change.growing)
        if len(self._free) == self._num_pages:
            self._filler = None
        self._unfinished = None

    def _is_reserved(self, growths: Sequence[Growth]) -> bool:
        return bool(growths) and self._growing.get(growths[0].user) is growths[0]

    def _check_settled(self, users: Sequence[Hashable]) -> None:
        if self._growing and (busy := [user for user in users if user in self._growing]):
            raise RuntimeError(f"another call is still appending to user {busy[0]!r}: wait until it returns")

    def _settled_histories(self, users: Sequence[Hashable]) -> list[History]:
        self._check_settled(users)
        return self._known_histories(users)

    def _known_histories(self, users: Sequence[Hashable]) -> list[History]:
        if unknown := [user for user in users if user not in self._histories]:
            raise KeyError(f"user {unknown[0]!r} is not in the cache")
        return [self._histories[user] for user in users]


def _update(by_user: dict[Hashable, Any], changes: dict[Hashable, Any]) -> None:
    for user, value in changes.items():
        if value is None:
            by_user.pop(user, None)
        else:
            by_user[user] = value
