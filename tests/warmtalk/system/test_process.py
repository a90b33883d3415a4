"""A child's messages, warnings and errors reach its parent, and no way of dying goes unexplained."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from warmtalk.errors import InputError
from warmtalk.system.process import Child, ChildError, ChildTimeoutError


def echo(parent, greeting):
    logging.getLogger("warmtalk.anything").warning("%d%% there", 50)
    parent.send(greeting)
    parent.send(parent.receive())


def fail(parent, how):
    parent.send("started")
    if how == "refuse":
        raise InputError("A bad file.")
    if how == "raise":
        raise KeyError("size")
    if how == "exit":
        sys.exit("Out of luck.")
    if how == "signal":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def test_messages_go_both_ways_and_warnings_come_back():
    warnings = []
    with Child(f"{__name__}:echo", "hello", on_warning=warnings.append) as child:
        child.send(large := os.urandom(2**22))
        assert list(child.messages(60)) == ["hello", large]
    assert warnings == ["50% there"]


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("refuse", InputError, "A bad file."),
        ("raise", ChildError, "KeyError: 'size'"),
        ("exit", ChildError, "Out of luck."),
        ("signal", ChildError, "it was killed by SIGKILL"),
    ],
)
def test_a_failure_is_explained(how, error, message):
    with Child(f"{__name__}:fail", how) as child, pytest.raises(error) as raised:
        list(child.messages(60))
    assert str(raised.value) == message


def test_a_silent_child_is_killed():
    with Child(f"{__name__}:fail", "hang") as child:
        assert child.receive(60) == "started"
        with pytest.raises(TimeoutError):
            child.receive(0.05)
        assert child.alive()
        with pytest.raises(ChildTimeoutError, match="sent nothing"):
            next(child.messages(0.05))
        assert not child.alive()


def test_a_child_outlives_the_thread_that_started_it():
    children = []
    thread = threading.Thread(target=lambda: children.append(Child(f"{__name__}:echo", 1)) or children[0].receive(60))
    thread.start()
    thread.join()
    with children[0] as child:
        child.send(2)
        assert child.receive(60) == 2


def test_a_child_dies_with_its_parent():
    script = (
        "import os; from warmtalk.system.process import Child; "
        f"child = Child('{__name__}:fail', 'hang'); child.receive(); print(child.pid, flush=True); os._exit(0)"
    )
    pid = int(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3]))

    def is_running():
        try:
            return " Z " not in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 30
    while is_running():
        assert time.monotonic() < deadline
        time.sleep(0.01)
