"""The token that a server makes for itself: kept in the workspace, and found by a client on the same machine."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from app.cli.serve import _choose_token
from tests.support.server import PATIENCE, PICTURE, ROOT, Server, pixels, speech
from warmtalk import Profile
from warmtalk.system.server_token import load_or_create_token, token_from_hint, token_hint


def test_only_loopback_does_without_a_token_and_a_made_one_is_kept_for_its_owner(monkeypatch, capsys, tmp_path):
    monkeypatch.delenv("WARMTALK_TOKEN", raising=False)
    profile = Profile(workspace=tmp_path)
    assert _choose_token("127.0.0.1", profile) == (None, None)
    token, file = _choose_token("0.0.0.0", profile)
    assert f"Token: {token}" in capsys.readouterr().err
    assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (token, 0o600)
    assert _choose_token("::", profile) == (token, file)
    monkeypatch.setenv("WARMTALK_TOKEN", "chosen")
    assert _choose_token("0.0.0.0", profile) == ("chosen", None)


def test_a_client_gives_the_token_only_to_a_server_that_has_it_already(tmp_path):
    def found(*hint):
        return token_from_hint(httpx.Headers(token_hint(*hint)), "127.0.0.1", 7860)

    (folder := tmp_path / "my wörkspace").mkdir()
    token = load_or_create_token(file := folder / "server-token")
    assert found(file, token, 7860) == token
    assert found(file, "a guess", 7860) is None
    assert found(file, token, 7861) is None  # another server's hint, passed on
    assert found(file.rename(folder / "other"), token, 7860) is None


@pytest.mark.soak
def test_generate_sh_needs_no_token_beside_a_server_on_every_address_even_after_a_restart(tmp_path):
    only_loopback = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    (audio := tmp_path / "speech.wav").write_bytes(speech(1))

    def generate(name, **variables):
        env = {key: value for key, value in os.environ.items() if not key.startswith("WARMTALK_")} | variables
        env |= {"WARMTALK_PORT": str(server.port), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        beside_it = ["nsenter", f"--target={server.process.pid}", "--user", "--net", "--preserve-credentials"]
        command = [*beside_it, ROOT / "generate.sh", PICTURE, audio, "", tmp_path / name, "--steps", "1"]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)

    with Server(tmp_path, wrapper=only_loopback, flags=["--host", "0.0.0.0"]) as server:
        token = (server.jobs.parent / "server-token").read_text().strip()
        assert generate("first").returncode == 0
        assert "token is missing or wrong" in generate("refused", WARMTALK_TOKEN="wrong").stderr
        server.stop()
        server.start()
        assert f"Token: {token}" in server.log
        assert generate("second").returncode == generate("third", WARMTALK_TOKEN=token).returncode == 0
    assert [len(pixels(video.read_bytes())) for video in tmp_path.glob("*.mp4")] == [17] * 3
