"""Run inside the image: starts a server, waits for the health check to pass, and stops it as `docker stop` would."""

import json
import subprocess
import sys
import time

health_check, command = json.loads(sys.argv[1]), sys.argv[2:]


def is_healthy():
    return subprocess.run(health_check, capture_output=True).returncode == 0


assert not is_healthy(), "the health check passes with no server"
server = subprocess.Popen(["entrypoint", *command], stdout=sys.stderr)
try:
    deadline = time.monotonic() + 180
    while not is_healthy():
        assert server.poll() is None and time.monotonic() < deadline, "the server never became healthy"
        time.sleep(0.5)
finally:
    server.terminate()
print(server.wait(timeout=30))
assert not is_healthy(), "the server outlived its SIGTERM"
