"""Which pages of a cache belong to whom. This is host bookkeeping only, and all of it happens under one lock."""

import threading
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

# It is never handed out, so it always holds zeros.
BLANK_PAGE = 0


class CacheFullError(RuntimeError):
    """The cache has too few free pages for a call, which has changed nothing."""


class History(NamedTuple):
    """One user's rows. An append makes a new one, so a reader needs no lock."""

    pages: "array[int]"
    length: int
    context: int


class Growth(NamedTuple):
    """A user's history on either side of an append."""

    user: Hashable
    before: History
    after: History

    @property
    def new_pages(self) -> "array[int]":
        return self.after.pages[len(self.before.pages) :]


# Raises if the user, with this history or none, may not take that many more rows.
Admission = Callable[[Hashable, History | None, int], None]


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self._num_pages, self._page_size = num_pages, page_size
        self._free = list(range(num_pages, BLANK_PAGE, -1))
        self._histories: dict[Hashable, History] = {}
        self._growing: set[Hashable] = set()
        self._lock = threading.Lock()

    def __contains__(self, user: Hashable) -> bool:
        return user in self._histories

    def free_pages(self) -> int:
        return len(self._free)

    def users(self) -> list[Hashable]:
        with self._lock:
            return list(self._histories)

    def histories(self, users: Sequence[Hashable]) -> list[History]:
        with self._lock:
            return self._settled_histories(users)

    def release(self, users: Sequence[Hashable]) -> None:
        with self._lock:
            for user, history in dict(zip(users, self._settled_histories(users), strict=True)).items():
                self._free += history.pages
                del self._histories[user]

    def reserve(
        self, users: Sequence[Hashable], counts: Sequence[int], contexts: Sequence[int], admit: Admission | None
    ) -> list[Growth]:
        """Take pages for more rows, for all the users or none. `commit` or `cancel` must follow."""
        if repeated := [user for user, times in Counter(users).items() if times > 1]:
            raise ValueError(f"users must differ from each other in a call that writes, got {repeated[0]!r} again")
        with self._lock:
            self._check_settled(users)
            befores, needs = [], []
            for user, count, context in zip(users, counts, contexts, strict=True):
                if admit is not None:
                    admit(user, self._histories.get(user), count)
                befores.append(before := self._histories.get(user, History(array("i"), 0, context)))
                needs.append(-(-(before.length + count) // self._page_size) - len(before.pages))
            if sum(needs) > len(self._free):
                raise CacheFullError(
                    f"the cache is full: this call needs {sum(needs)} more pages of {self._page_size} rows, and "
                    f"{len(self._free)} of {self._num_pages} are free; free some users and call again"
                )
            self._growing.update(users)
            growths = []
            for user, before, count, need in zip(users, befores, counts, needs, strict=True):
                pages = before.pages + array("i", (self._free.pop() for _ in range(need)))
                growths.append(Growth(user, before, History(pages, before.length + count, before.context)))
            return growths

    def commit(self, growths: Sequence[Growth]) -> None:
        with self._lock:
            for growth in growths:
                self._histories[growth.user] = growth.after
                self._growing.remove(growth.user)

    def cancel(self, growths: Sequence[Growth]) -> None:
        with self._lock:
            for growth in growths:
                self._free += growth.new_pages
                self._growing.remove(growth.user)

    def _check_settled(self, users: Sequence[Hashable]) -> None:
        if busy := self._growing.intersection(users):
            raise RuntimeError(f"another call is still appending to user {busy.pop()!r}: wait until it returns")

    def _settled_histories(self, users: Sequence[Hashable]) -> list[History]:
        self._check_settled(users)
        if unknown := [user for user in users if user not in self._histories]:
            raise KeyError(f"user {unknown[0]!r} is not in the cache")
        return [self._histories[user] for user in users]
