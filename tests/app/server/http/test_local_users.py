"""With no token, a server answers its own user, and no other user of the machine."""

import os
import socket
import threading
from contextlib import closing, contextmanager

import pytest
import uvicorn
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from app.cli import serve
from app.server.http.app import build_api
from app.server.http.limits import idle_timeout_protocol
from app.server.http.peer import peer_uid, trusted_uids
from tests.support.service import open_service
from warmtalk import InputError, Profile

FRIEND, STRANGER = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")


@contextmanager
def connected(listener, uid=None):
    with socket.socket(listener.family) as client:
        if uid:
            os.fchown(client.fileno(), uid, -1)
        client.connect(listener.getsockname())
        yield client


@pytest.fixture
def listener(tmp_path):
    with closing(open_service(tmp_path, users=(str(FRIEND),))) as service:
        protocols = {"loop": "asyncio", "http": idle_timeout_protocol(30), "ws": "websockets-sansio"}
        server = uvicorn.Server(uvicorn.Config(build_api(service, None), log_config=None, **protocols))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            yield listener
            server.should_exit = True
            thread.join()


@needs_root
def test_another_user_is_refused_unless_the_profile_names_them(listener):
    def get(path, uid=None, headers=""):
        with connected(listener, uid) as client:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n".encode())
            return b"".join(iter(lambda: client.recv(4096), b"")).decode()

    for answer in (get("/v1/videos"), get("/v1/videos", FRIEND), get("/health", STRANGER)):
        assert answer.startswith("HTTP/1.1 200")
    for headers in ("", "X-Forwarded-For: 127.0.0.1\r\n"):
        answer = get("/v1/videos", STRANGER, headers)
        assert answer.startswith("HTTP/1.1 403") and f"add {STRANGER} to server.users" in answer
    with connected(listener, STRANGER) as client, pytest.raises(InvalidStatus, match="403"):
        connect("ws://localhost/v1/live", sock=client)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_connection_has_an_owner_only_while_it_is_open(host):
    try:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with listener, connected(listener) as client, listener.accept()[0] as connection:
        assert peer_uid(connection) == os.geteuid()
        client.close()
        assert peer_uid(connection) is None  # Linux now shows it as root's


def test_a_system_that_does_not_tell_users_apart_gets_a_token(monkeypatch, tmp_path):
    monkeypatch.delenv("WARMTALK_TOKEN", raising=False)
    monkeypatch.delattr(socket, "AF_NETLINK")
    token, file = serve._choose_token("127.0.0.1", Profile(workspace=tmp_path))
    assert token and file.read_text().strip() == token


def test_a_misspelt_user_is_named():
    with pytest.raises(InputError, match=r"server\.users .*ww-dta"):
        trusted_uids(["ww-dta"])
