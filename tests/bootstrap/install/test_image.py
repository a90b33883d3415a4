"""The Dockerfile, really built and run: with buildah if it is installed, and otherwise with docker."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import pytest

from bootstrap.install.pins import ROOT

pytestmark = pytest.mark.image

TAG = "localhost/warmtalk:test"
HEALTH_CHECK = re.search(r"^HEALTHCHECK .*\n\s+CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=1200).stdout.strip()


@pytest.fixture(scope="module")
def inside():
    """`inside(workspace, *command)` runs a command through the entrypoint, and returns its output."""
    options = [*shlex.split(os.environ.get("IMAGE_BUILD_ARGUMENTS", "")), "--tag", TAG, ROOT]
    with socket.create_server(("127.0.0.1", 0)) as free:  # buildah's container may share this machine's network
        address = ["--env=WARMTALK_HOST=127.0.0.1", f"--env=WARMTALK_PORT={free.getsockname()[1]}"]

    hub = [f"--env={name}={value}" for name, value in os.environ.items() if re.match("HF_(HUB_D|HUB_E|ENDPOINT)", name)]

    def flags(workspace):
        return [*address, *hub, f"--volume={workspace}:/workspace", f"--volume={ROOT / 'tests'}:/tests:ro"]

    if shutil.which("buildah"):
        subprocess.run(["buildah", "build", "--format=docker", *options], check=True)
        name = output_of("buildah", "from", "--pull-never", TAG)
        yield lambda workspace, *command: output_of("buildah", "run", *flags(workspace), name, "entrypoint", *command)
        output_of("buildah", "rm", name)
    else:
        subprocess.run(["docker", "build", *options], check=True)
        yield lambda workspace, *command: output_of("docker", "run", "--rm", *flags(workspace), TAG, *command)


@pytest.fixture
def volume():
    """As docker makes one: empty, and writable by its owner alone."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def test_the_dockerfile_passes_hadolint():
    assert output_of(Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile") == ""


def test_compose_reads_its_file():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    config = json.loads(output_of(*compose, "--file", ROOT / "compose.yaml", "config", "--format=json"))
    service = config["services"]["warmtalk"]
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 7860)]
    assert [volume["target"] for volume in service["volumes"]] == ["/workspace"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_nothing_runs_as_root_or_can_change_the_code(inside, volume):
    script = "id -u; touch /workspace/mine; find /opt/warmtalk -maxdepth 2 -writable -not -type l"
    assert inside(volume, "sh", "-c", script) not in ("0", "")
    assert inside(volume, "sh", "-c", script).isdigit()
    assert (volume / "mine").stat().st_uid != 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_a_user_of_the_host_stays_theirs(inside, volume):
    os.chown(volume, 4321, 4321)
    inside(volume, "touch", "/workspace/mine")
    assert volume.stat().st_uid == (volume / "mine").stat().st_uid == 4321


def test_it_restores_into_a_fresh_volume_and_makes_a_video(inside, volume):
    inside(volume, "warmtalk", "restore", "--tiny")
    steps = json.loads(inside(volume, "warmtalk", "restore", "--tiny", "--json"))["steps"]
    statuses = {step["name"]: step["status"] for step in steps}
    assert statuses["stack"] == statuses["weights"] == "ok"
    assert "done" not in statuses.values()

    inputs = ("/tests/data/reference/inputs/portrait.png", "/tests/data/reference/inputs/speech_37.wav")
    inside(volume, "warmtalk", "generate", "--tiny", *inputs, "-o", "talk.mp4")
    with av.open(volume / "talk.mp4") as video:
        assert len(list(video.decode(video=0))) in (37, 38)


def test_it_speaks_a_text(inside, volume):
    picture = "/tests/data/reference/inputs/portrait.png"
    inside(volume, "warmtalk", "generate", "--tiny", picture, "--text", "Good morning.", "-o", "talk.mp4")
    with av.open(volume / "talk.mp4") as video:
        assert max(abs(frame.to_ndarray()).max() for frame in video.decode(audio=0)) > 0.1


def test_it_compiles_a_triton_kernel_its_launcher_and_an_nvrtc_kernel(inside, volume):
    said = inside(volume, "python", "/tests/support/in_image/compile_kernels.py")
    assert said.splitlines() == ["triton ELF", "launcher True", "nvrtc ELF"]


def test_the_health_check_sees_a_server_and_sigterm_reaches_it(inside, volume):
    (volume / "health").touch()
    server = ("sh", "-c", 'exec python -m http.server --bind "$WARMTALK_HOST" "$WARMTALK_PORT"')
    assert inside(volume, "python", "/tests/support/in_image/stop_when_healthy.py", HEALTH_CHECK, *server) == "143"


def test_the_default_command_becomes_healthy_and_stops_cleanly(inside, volume):
    up = ("warmtalk", "up", "--tiny")
    assert inside(volume, "python", "/tests/support/in_image/stop_when_healthy.py", HEALTH_CHECK, *up) in ("0", "143")
