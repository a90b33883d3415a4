"""The token that a server makes for itself, and how a client on the same machine finds it.

With its 401, the server names the token's file and sends a keyed hash of its own port. The client reads the file, and
sends the token only if that hash is right: so only ever to a server that has the token already.
"""

import hmac
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from warmtalk.system.atomic import AtomicFile

TOKEN_FILE_NAME = "server-token"
_FILE_HEADER, _PROOF_HEADER = "Warmtalk-Token-File", "Warmtalk-Token-Proof"


def load_or_create_token(file: Path) -> str:
    with suppress(FileNotFoundError, UnicodeError):
        if token := file.read_text("utf-8-sig").strip():
            file.chmod(0o600)
            return token
    with AtomicFile(file, private=True) as path:
        path.write_text(f"{(token := secrets.token_hex(16))}\n")
    return token


def token_hint(file: Path, token: str, port: int) -> dict[str, str]:
    """The headers for a 401 to a client on this machine."""
    return {_FILE_HEADER: quote(bytes(file.absolute())), _PROOF_HEADER: _proof(token, port)}


def token_from_hint(headers: Mapping[str, str], host: str, port: int) -> str | None:
    file = Path(unquote(headers.get(_FILE_HEADER, ""), errors="surrogateescape"))
    with suppress(OSError, ValueError):
        if file.name == TOKEN_FILE_NAME and is_this_machine(host) and file.is_file():
            token = file.read_text("utf-8-sig").strip()
            if hmac.compare_digest(_proof(token, port).encode(), headers.get(_PROOF_HEADER, "").encode()):
                return token
    return None


def is_this_machine(host: str) -> bool:
    """Only an address of our own can be bound."""
    try:
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[:1]:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
    except OSError:
        return False
    return True


def _proof(token: str, port: int) -> str:
    return hmac.new(token.encode(), f"warmtalk server on port {port}".encode(), "sha256").hexdigest()
