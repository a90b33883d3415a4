"""A real Ray cluster on this machine, which must be cut off from every other."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.server import PATIENCE, PICTURE, descendants, is_worker, parent, until

STORE_BYTES = 100_000_000  # of its object store


def require_isolation():
    """Left to itself, Ray asks cloud metadata services where it is, and listens on every interface."""
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    isolated = (
        [link["ifname"] for link in links] == ["lo"]
        and Path("~/ray_bootstrap_config.yaml").expanduser().is_file()
        and os.environ.get("RAY_USAGE_STATS_ENABLED") == os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    )
    assert isolated, "Ray is started only where there is nothing but loopback: run `nox -s ray`."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    """One node, started as a user would. Whatever we start meanwhile has its token."""

    def __init__(self, cpus, gpus=0):
        """To Ray a GPU is a number, so this needs none: the tiny weights then run on the CPU."""
        self._resources = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={STORE_BYTES}"]

    def __enter__(self):
        require_isolation()
        self.address = f"127.0.0.1:{(port := free_port())}"
        with ExitStack() as stack:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
            # Not one of pytest's folders, whose paths are too long for Ray's sockets.
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            flags = ["--head", "--block", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
            command = [Path(sys.executable).with_name("ray"), "start", *flags, *self._resources]
            env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
            with (log := Path(folder, "log")).open("w") as file:
                self._node = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
            stack.callback(self.kill)
            until(lambda: "runtime started" in log.read_text() or self._node.poll() is not None, "Ray")
            assert self._node.poll() is None, log.read_text()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def kill(self):
        """As if the machine had lost its power."""
        if self._node.poll() is None:
            for pid in descendants(self._node.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._node.wait()

    def replicas(self):
        """The id of each replica's process, with that of its worker."""
        return {parent(pid): pid for pid in descendants(self._node.pid) if is_worker(pid)}

    def busy(self):
        """Those of `replicas` that hold a copy of the picture."""

        def holds_picture(replica):
            with suppress(OSError):
                files = [file.stat() for file in Path(f"/proc/{replica}/fd").iterdir()]
                return any((file.st_nlink, file.st_size) == (0, PICTURE.stat().st_size) for file in files)
            return False

        return {replica: worker for replica, worker in self.replicas().items() if holds_picture(replica)}

    def serve_status(self):
        """The names of Serve's applications, and of its proxies."""
        script = (
            "import json, sys, ray, ray.serve; ray.init(sys.argv[1], log_to_driver=False); "
            "status = ray.serve.status(); print(json.dumps([[*status.applications], [*status.proxies]]))"
        )
        output = subprocess.check_output([sys.executable, "-c", script, self.address], timeout=PATIENCE)
        return tuple(json.loads(output.splitlines()[-1]))
