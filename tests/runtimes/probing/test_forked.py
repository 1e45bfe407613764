"""Which failures of a forked engine are about the checkpoint, and which mean that the engine is broken."""

import faulthandler
import multiprocessing
import os
import signal
import sys

import pytest

from enginecheck.runtimes.probing.forked import Forked


@pytest.fixture(autouse=True)
def no_child_stays():
    before = multiprocessing.active_children()
    yield
    assert multiprocessing.active_children() == before


def die(number):
    faulthandler.disable()
    os.write(2, b"loading\nggml.c:12: GGML_ASSERT(heads > 0) failed\nfailed to load\n")
    os.kill(os.getpid(), number)


def test_the_child_keeps_what_it_made():
    child = Forked(list, "ab")
    child.call("append", "c")
    assert child.call("copy") == ["a", "b", "c"]
    child.close()


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE])
def test_an_abort_is_an_objection_that_quotes_the_first_error(number):
    with pytest.raises(Exception, match=r"^ggml.c:12: GGML_ASSERT\(heads > 0\) failed \(") as raised:
        Forked(die, number)
    assert not isinstance(raised.value, ChildProcessError)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGILL])
def test_a_kill_or_an_illegal_instruction_is_a_broken_engine(number):
    with pytest.raises(ChildProcessError, match=signal.strsignal(number)):
        Forked(die, number)


def test_a_missing_module_is_a_broken_engine():
    with pytest.raises(ChildProcessError, match="No module named 'no_such_engine'"):
        Forked(__import__, "no_such_engine")


def test_an_exception_keeps_its_name_and_message():
    with pytest.raises(Exception, match="'n_ctx'") as raised:
        Forked(dict).call("pop", "n_ctx")
    assert type(raised.value).__name__ == "KeyError"


def test_an_exit_is_an_objection_that_quotes_the_log():
    def give_up():
        os.write(2, b"INFO:loading\nERROR:Model X is not supported\n")
        sys.exit(1)

    with pytest.raises(Exception, match=r"^ERROR:Model X is not supported$"):
        Forked(give_up)
