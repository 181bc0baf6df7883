"""An exception from a signal handler, at any moment of a call, leaves the cache rolled back or finished."""

import contextlib
import dis
import functools
import itertools
import sys

import pytest
import torch

from hstu_ops import PagedKVCache
from hstu_ops.serving import _append, _audit, _cache, _calls, _page_pool, _saving
from ut.support.backends import DEVICE
from ut.support.layer_reference import make_stack
from ut.support.serving import Server

# The code that changes the cache. An exception from any other comes out of a call that this code makes.
TRACED = {__file__, *(module.__file__ for module in (_append, _cache, _calls, _page_pool, _saving))}


class Alarm(BaseException):
    pass


@functools.cache
def checks_signals(code, previous, following):
    """Python runs signal handlers on entry to a function, after a call and on a loop's way back.

    It does so before it leaves the instruction, so never between the end of a `with` block and its `__exit__`.
    """
    name, guarded = dis.opname[code.co_code[previous]], dis.Bytecode(code).exception_entries
    leaves_a_block = any(each.start <= previous < each.end <= following for each in guarded)
    return (name.startswith("CALL") or "JUMP_BACKWARD" in name) and not leaves_a_block


def interrupt(call, moment):
    """The `Alarm` raised at that moment of the call, which keeps the call's frames alive; None if it ended before."""
    moments = itertools.count()

    def tick():
        if next(moments) == moment:
            raise Alarm

    def on_entry(frame, event, argument):
        if frame.f_code.co_filename not in TRACED:
            return None
        frame.f_trace_opcodes, previous = True, None

        def on_instruction(frame, event, argument):
            nonlocal previous
            if event == "opcode":
                if previous is not None and checks_signals(frame.f_code, previous, frame.f_lasti):
                    tick()
                previous = frame.f_lasti
            return on_instruction

        if not frame.f_code.co_name.startswith("<"):  # a generator expression is also entered to be closed
            tick()
        return on_instruction

    tracer = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports no instructions
    sys.settrace(on_entry)
    try:
        call()
    except Alarm as alarm:
        return alarm
    finally:
        sys.settrace(tracer)
    assert next(moments) <= moment, "the exception was swallowed"
    return None


def contents(cache):
    """All that a user can see. Making it also shows that nobody is locked and that every snapshot is whole."""
    users = cache.users()
    snapshot = cache.snapshot(users)
    _audit.check_pages(snapshot)
    pages = snapshot.page_ids.long()
    rows = [held[:, pages].tolist() for held in (cache.k, cache.v, snapshot.times[None])]
    return users, cache.lengths(users), cache.free_pages, rows


def fill(cache, users, counts, fails=False):
    k, v = (torch.ones(sum(counts), *pages.shape[3:], device=DEVICE) for pages in (cache.k, cache.v))
    try:
        with cache.append(users, counts) as rows:
            rows.write(0, k, v)
            if fails:
                raise ZeroDivisionError
    except ZeroDivisionError:
        pass


@pytest.mark.parametrize("name", ["prefill", "append", "own append", "failing append", "free", "load"])
def test_at_every_moment(name):
    stack = make_stack(kernel="pytorch", time_bias_buckets=3)
    new = Server(stack).draw(["a", "b"], [3, 1])
    call = {
        "prefill": lambda: stack.prefill(cache, ["c", "d"], **new),
        "append": lambda: stack.append(cache, ["a", "b"], **new),
        "own append": lambda: fill(cache, ["a", "c"], [3, 1]),
        "failing append": lambda: fill(cache, ["a", "c"], [3, 1], fails=True),
        "free": lambda: cache.free(["a", "b"]),
        "load": lambda: cache.load_state_dict(state),
    }[name]
    saved = PagedKVCache(stack.config, 2, 4, device=DEVICE)
    fill(saved, ["c", "d"], [3, 1])
    state = saved.state_dict()

    def fresh_cache():
        cache = PagedKVCache(stack.config, 4, 4, device=DEVICE)
        fill(cache, ["a", "b"], [2, 1])
        return cache

    cache = fresh_cache()
    before = contents(cache)
    call()
    after = contents(cache)
    for moment in itertools.count():
        cache = fresh_cache()
        snapshot = cache.snapshot(["a", "b"])
        with torch.no_grad():
            alarm = interrupt(call, moment)
        now = contents(cache)
        assert now in (before, after), moment
        if now == before:
            _audit.check_pages(snapshot)
        cache.free(cache.users())
        assert sorted(cache._pool._free) == [1, 2, 3, 4], moment
        if alarm is None:
            break
    assert moment > 20 and now == after


def test_an_exit_stack_can_hold_an_append():
    cache = PagedKVCache(make_stack().config, 4, 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="must write every layer"), contextlib.ExitStack() as exits:
        exits.enter_context(cache.append(["a"], [5]))
        assert cache.free_pages == 2
    assert (cache.users(), cache.free_pages) == ([], 4)
