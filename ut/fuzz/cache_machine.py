"""A state machine that drives a served stack and its cache, beside a model that only remembers each user's rows.

Its steps are plain data, so a failing run prints, replays and shrinks like any other example.
"""

from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

from hstu_ops import CacheFullError, HSTUConfig
from hstu_ops.modules import _layer
from ut.support.backends import ON_GPU
from ut.support.layer_reference import make_stack
from ut.support.serving import APPENDABLE, Server, assert_refused, flip_a_bit

ACTIONS = (
    *("grow", "score", "grow", "free", "keep_snapshot", "score_kept_snapshot"),
    *("abandon_append", "fail_in_a_layer", "change_a_weight", "retrain", "save_and_load"),
)


def steps(page_size, most):
    """Each is an action, and a number of rows for each of some users."""
    counts = st.integers(0, 2 * page_size + 1) | st.sampled_from((1, page_size - 1, page_size, page_size + 1))
    step = st.tuples(st.sampled_from(ACTIONS), st.dictionaries(st.sampled_from("abcd"), counts, min_size=1))
    return st.lists(step, min_size=1, max_size=most) | st.lists(step, min_size=most // 2, max_size=most)


def cache_follows_its_model(backend, stack_name, num_pages, page_size, steps):
    if stack_name == "production":
        stack = make_stack(HSTUConfig(256, 2, 128, 128, 512, 2, 0.0), kernel=backend.kernel, dtype=torch.bfloat16)
        server = Server(stack, num_pages, page_size, limit=0.02)
    else:
        server = Server(make_stack(kernel=backend.kernel, **APPENDABLE[stack_name]), num_pages, page_size)
    machine = _Machine(server)
    for action, counts in steps:
        getattr(machine, action)(counts)
        machine.check_bookkeeping()


class _Machine:
    """`Server` compares each result with the full forward in fp64."""

    def __init__(self, server):
        self.server, self.cache = server, server.cache
        self.kept_users, self.kept_snapshot, self.kept_is_stale = [], None, False

    def grow(self, counts):
        known = self._known(counts)
        new = {user: count for user, count in counts.items() if user not in known}
        for call, part in (self.server.append, known), (self.server.prefill, new):
            if not part:
                continue
            users, rows = _with_a_row(part)
            fits = self._fits(users, rows)
            try:
                call(users, rows, padding=rows[0] % 2)
            except CacheFullError:
                assert not fits, "the cache refused rows that fit"
            else:
                assert fits, "the cache took rows that do not fit"
                grown = {user: count for user, count in zip(users, rows, strict=True) if count}
                # A user who had no rows had no page that could show the change.
                self.kept_is_stale |= any(self._length(user) > grown[user] for user in grown.keys() & self.kept_users)
                self._doubt_snapshot(grown)

    def score(self, counts):
        if known := self._known(counts):
            self.server.score(*_with_a_row(known))

    def free(self, counts):
        users = list(self._known(counts))
        self.cache.free(users)
        for user in users:
            del self.server.rows[user]
        self._doubt_snapshot(users)

    def abandon_append(self, counts):
        """Writes NaN into every layer, and then fails. None of it may stay."""
        users, rows = list(counts), list(counts.values())
        try:
            with self.cache.append(users, rows) as new_rows:
                k, v = (x.new_full((sum(rows), *x.shape[3:]), torch.nan) for x in (self.cache.k, self.cache.v))
                for layer in range(len(self.cache.k)):
                    new_rows.write(layer, k, v)
                raise InterruptedError
        except (InterruptedError, CacheFullError) as error:
            assert self._fits(users, rows) == isinstance(error, InterruptedError), f"the append ended in {error!r}"
        self.score_kept_snapshot(counts)

    def fail_in_a_layer(self, counts):
        """The stack's own append fails once some of its layers have written their rows."""
        if not (known := self._known(counts)):
            return
        users, rows = _with_a_row(known)
        stack, infer = self.server.stack, _layer.infer

        def infer_and_fail(layer, x, attend):
            y = infer(layer, x, attend)
            if layer is stack.layers[sum(rows) % len(stack.layers)]:
                raise InterruptedError
            return y

        error = InterruptedError if self._fits(users, rows) else CacheFullError
        with mock.patch.object(_layer, "infer", infer_and_fail), pytest.raises(error):
            self.server.append(users, rows)
        self.score_kept_snapshot(counts)

    def change_a_weight(self, counts):
        """While one bit differs, nothing is served. Once it is back, all is as before."""
        users = [user for user in self._known(counts) if self._length(user)]
        if not users:
            return
        stack, snapshot, rows = self.server.stack, self.cache.snapshot(users), [1] * len(users)
        flip_a_bit(stack, sum(counts.values()))
        assert_refused(stack, snapshot, self.server.draw(users, rows), "weights changed")
        with pytest.raises(RuntimeError, match="weights changed" if self._fits(users, rows) else "is full"):
            self.server.append(users, rows)
        with pytest.raises(RuntimeError, match="weights changed"):
            self.cache.snapshot(users)
        flip_a_bit(stack, sum(counts.values()))
        self.score_kept_snapshot(counts)

    def retrain(self, counts):
        """An emptied cache takes other weights."""
        self.free(dict.fromkeys(self.server.rows))
        self.kept_users = []
        flip_a_bit(self.server.stack, sum(counts.values()))
        self.grow(counts)

    def save_and_load(self, counts):
        """Some users leave through a state and come back, on other pages. A damaged copy of it changes nothing."""
        users = list(self._known(counts))
        state = self.cache.state_dict(users)
        self.cache.free(users)
        self._doubt_snapshot(users)
        with pytest.raises(ValueError, match="damaged"):
            self.cache.load_state_dict(state | {"users": [*users, "e"]})
        self.cache.load_state_dict(state, stack=self.server.stack)
        self.score(counts)

    def keep_snapshot(self, counts):
        self.kept_users = list(self._known(counts))
        self.kept_snapshot = self.cache.snapshot(self.kept_users, max_pages=self.cache.num_pages)
        self.kept_is_stale = False

    def score_kept_snapshot(self, counts):
        """A snapshot outlasts changes to other users, and never passes unseen after one of its own has grown."""
        if not self.kept_users:
            return
        new = self.server.draw(*_with_a_row({user: counts.get(user, 1) for user in self.kept_users}))
        try:
            y = self.server.stack.score_candidates(self.kept_snapshot, **new)
        except ValueError as error:
            assert self.kept_is_stale and "stale" in str(error), error
            return
        if self.kept_is_stale:
            assert ON_GPU and y.isnan().all(), "a stale snapshot passed unseen"
        else:
            self.server.check(y, self.kept_users, new)

    def check_bookkeeping(self):
        users = self.cache.users()
        assert sorted(users) == sorted(self.server.rows), f"the cache holds {users}"
        assert self.cache.lengths(users) == [self._length(user) for user in users], "the lengths are wrong"
        pages = self.cache.page_table(users).page_ids.tolist()
        assert len(set(pages)) == len(pages) == sum(self._pages(self._length(user)) for user in users), pages
        assert self.cache.free_pages == self.cache.num_pages - len(pages), "pages have leaked"

    def _doubt_snapshot(self, users):
        """Drops a snapshot that may now either be refused or still give the rows that it was taken of."""
        if set(users) & set(self.kept_users) and not self.kept_is_stale:
            self.kept_users = []

    def _known(self, counts):
        return {user: count for user, count in counts.items() if user in self.server.rows}

    def _length(self, user):
        return len(self.server.rows[user][0]) if user in self.server.rows else 0

    def _pages(self, rows):
        return -(-rows // self.cache.page_size)

    def _fits(self, users, counts):
        lengths = {user: self._length(user) for user in self.server.rows}
        lengths |= {user: self._length(user) + count for user, count in zip(users, counts, strict=True)}
        return sum(map(self._pages, lengths.values())) <= self.cache.num_pages


def _with_a_row(counts):
    """Users and their counts, with at least one row in all: an error relative to no rows means nothing."""
    rows = list(counts.values())
    return list(counts), rows if any(rows) else [1, *rows[1:]]
