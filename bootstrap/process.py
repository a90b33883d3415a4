"""Running a module of ours in a subprocess that cannot outlive us."""

import ctypes
import os
import signal
import sys

from bootstrap.install.pins import ROOT

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs `module` as __main__, from this copy of the project. Linux kills it when the thread that started it ends."""
    start = (
        f"import runpy, sys; sys.path.append({str(ROOT)!r}); "
        f"from bootstrap.process import die_with; die_with({os.getpid()}); "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-P", "-c", start, *map(str, arguments)]


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before we could ask
        sys.exit(1)


def last_words(returncode: int, output: str) -> str:
    """Why a subprocess failed, in one line."""
    if returncode < 0:
        return f"it was killed by {signal.Signals(-returncode).name}"
    return output.strip().rpartition("\n")[2] or f"it exited with {returncode}"
