"""Runs code as a signal handler would be run, but at a chosen bytecode."""

import itertools
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support import RECURRENT_TOLERANCE, relative_error

# The kernels are left out, since they change nothing that lasts and have most of the bytecodes.
_WATCHED = re.compile(r"enginecheck.engine.(.*\b)?(engine|decoder|executor|lock|sessions?|backend|base|memory)\.py$")


def interrupt():
    """What Ctrl-C does."""
    raise KeyboardInterrupt


def at_bytecode(index, handler, work):
    """Call `handler` before the engine's `index`th bytecode in `work`. Gives whether it was reached, and the result.

    A bytecode counts only the first two times that it runs.
    """
    count, visits = 0, Counter()

    def each(frame, event, _):
        nonlocal count
        visits[place := (frame.f_code, frame.f_lasti)] += event == "opcode"
        if event == "opcode" and visits[place] <= 2 and (count := count + 1) == index + 1:
            handler()
        return each

    def entered(frame, *_):
        if count > index or not _WATCHED.search(frame.f_code.co_filename):
            return None
        frame.f_trace_opcodes = True
        return each

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports opcodes only if some frame asked beforehand
    sys.settrace(entered)
    try:
        result = work()
    finally:
        sys.settrace(before)
    return count > index, result


def survives_every_interrupt(engine, want, lengths, count, stride=1):
    """Interrupt a feed of `count` ids to sessions of these lengths, and go on from `session.length` in a thread."""
    outcomes, pool = set(), ThreadPoolExecutor(1)
    for index in itertools.count(0, stride):
        sessions = [engine.session() for _ in lengths]
        engine.feed_many([(each, want.ids[:length]) for each, length in zip(sessions, lengths, strict=True)])
        feeds = [(each, want.ids[each.length : each.length + count]) for each in sessions]
        try:
            if not at_bytecode(index, interrupt, lambda feeds=feeds: engine.feed_many(feeds))[0]:
                break
        except KeyboardInterrupt:
            outcomes |= {each.length - length for each, length in zip(sessions, lengths, strict=True)}
        got = pool.submit(engine.feed_many, {each: [want.ids[each.length]] for each in sessions}).result(60)
        rows = want.decoded[[each.length - want.prefix for each in sessions]]
        assert relative_error(got, rows) < RECURRENT_TOLERANCE, f"after bytecode {index}"
    pool.shutdown()
    assert outcomes == {0, count}
