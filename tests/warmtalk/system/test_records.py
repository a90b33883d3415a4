import errno
import fcntl
import os
import tempfile
import threading
from pathlib import Path

import pytest

from warmtalk.system.records import locked


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_on_a_volume_without_locks_this_machines_processes_still_take_turns(tmp_path, monkeypatch, caplog, code):
    def flock(file, operation, real=fcntl.flock):
        if Path(file.name).parent.name == "volume":
            raise OSError(code, os.strerror(code))
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path, waiting, entered = tmp_path / "volume/lock", threading.Event(), threading.Event()

    def contend():
        with locked(path, waiting.set):
            entered.set()

    with locked(path, lambda: pytest.fail("nothing to wait for")):
        threading.Thread(target=contend).start()
        assert waiting.wait(60) and not entered.is_set()
    assert entered.wait(60)
    assert "does not support file locks" in caplog.text
