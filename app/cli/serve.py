"""`warmtalk serve` and `warmtalk up`."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.backup import FromBackup, unpack_backup
from app.cli.options import with_profile
from app.cli.restore import CalibrateWith
from app.cli.restore_progress import show_restore
from app.cli.terminal import console
from app.server.config import ServerConfig
from app.server.http.peer import can_tell_peers, trusted_uids
from bootstrap.restore import runner
from bootstrap.restore.face_detector import fetch_face_detector
from bootstrap.restore.step import Event
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.errors import GenerationError, UnavailableError
from warmtalk.speech import Voice
from warmtalk.system.server_token import load_or_create_token

if TYPE_CHECKING:
    from app.server.service import Restore
    from app.server.workers.cluster.fleet import Fleet

Host = Annotated[str, typer.Option(envvar="WARMTALK_HOST", help="Any address but loopback needs a token.")]
Port = Annotated[int, typer.Option(envvar="WARMTALK_PORT", min=0, max=65535, help="0 takes any that is free.")]


@with_profile
def serve(profile: Profile, serving: ServerConfig, voice: Voice, host: Host = "127.0.0.1", port: Port = 7860) -> None:
    """Keep the models warm behind a page and an HTTP API. WARMTALK_TOKEN guards both."""
    if not serving.ray:  # each replica checks its own node
        check_weights_folder(profile)
    _serve(profile, serving, voice, host, port, None)


@with_profile
def up(
    profile: Profile,
    serving: ServerConfig,
    voice: Voice,
    host: Host = "127.0.0.1",
    port: Port = 7860,
    calibrate_with: CalibrateWith = None,
    backup: FromBackup = None,
) -> None:
    """Restore, then serve. The page shows the restore's progress, and takes jobs meanwhile."""
    if backup is not None:  # first, since it may bring the jobs folder that the server opens
        with show_restore(console) as show:
            unpack_backup(profile, backup, show)
    _serve(profile, serving, voice, host, port, partial(_restore, profile, calibrate_with))


def _serve(
    profile: Profile, serving: ServerConfig, voice: Voice, host: str, port: int, restore: "Restore | None"
) -> None:
    trusted_uids(serving.users)  # so that a misspelt name is refused before the models load
    with _listen(host, port) as listener:
        from app.server.service import Service

        _log_to_terminal()
        fleet = _join_cluster(profile, serving, serving.ray) if serving.ray else None
        with closing(Service(profile, serving, voice, restore, fleet)) as service:
            host, port, *_ = listener.getsockname()
            token, token_file = _choose_token(host, profile)
            _print_address(host, port)
            service.start()  # before Gradio's import, which takes seconds

            from app.page.mount import mount_page
            from app.server.http.app import build_api, run_server

            app = build_api(service, token, token_file)
            mount_page(app, service)
            run_server(app, service, listener)
    if service.failed.is_set():
        raise GenerationError(service.status.detail)


def _join_cluster(profile: Profile, serving: ServerConfig, address: str) -> "Fleet":
    try:
        from app.server.workers.cluster.connection import connect
        from app.server.workers.cluster.fleet import Fleet
    except ModuleNotFoundError as error:
        raise UnavailableError("--ray needs the ray extra: run `python3 -m bootstrap install ray`.") from error
    connect(address)
    return Fleet(profile, serving)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UnavailableError(f"Cannot listen on {host}, port {port}: {cause}. See --host and --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio would, but only on a socket of its own
    return listener


def _print_address(host: str, port: int) -> None:
    address = ipaddress.ip_address(host)
    shown_host = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    elsewhere = " and every other address" if address.is_unspecified else ""
    console.print(f"Serving on http://{shown_host}:{port}{elsewhere}")


def _choose_token(host: str, profile: Profile) -> tuple[str | None, Path | None]:
    """The token, and its file if the server made it. Only loopback can do without, if it tells users apart."""
    token = os.environ.get("WARMTALK_TOKEN", "").strip() or None
    if token or (ipaddress.ip_address(host).is_loopback and can_tell_peers(host)):
        return token, None
    file = profile.paths.server_token
    try:
        token = load_or_create_token(file)
    except OSError as error:
        raise UnavailableError(f"The token cannot be kept in {file} ({error.strerror}): set WARMTALK_TOKEN.") from error
    console.print(f"Token: {token}\nIt is kept in {file}. Set WARMTALK_TOKEN to choose your own.")
    if file.stat().st_mode & 0o077:
        console.print("That volume ignores permissions, so whoever can read it can read the token.", style="yellow")
    return token, file


def _restore(profile: Profile, calibrate_with: CalibrateWith, update_status: Callable[[Event], None]) -> None:
    with show_restore(console) as show:

        def on_event(event: Event) -> None:
            update_status(event)
            show(event)

        states = runner.restore(profile, calibrate_with=calibrate_with, on_event=on_event)
        if runner.succeeded(states):
            fetch_face_detector(profile, on_event)
    if failed := next((state for state in states if not runner.succeeded([state])), None):
        raise UnavailableError(f"The restore failed at its step {failed.step}: {failed.detail}")


def _log_to_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("app.server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
