"""The `server:` section of the profile."""

import re
from dataclasses import dataclass

from warmtalk.config.models import Preset
from warmtalk.config.options import Validated, option
from warmtalk.errors import InputError


def _check_origin(origin: str) -> None:
    if not re.fullmatch(r"https?://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", origin):
        raise InputError(f"origins must be like https://app.example.com, in lower case with no path, not {origin!r}.")


def _check_webhook(url: str) -> None:
    if not re.fullmatch(r"https?://[^/\s]+\S*", url):
        raise InputError("webhook must be an address that starts with http:// or https://.")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Validated):
    queue: int = option(64, "The most jobs that may be unfinished at once.", minimum=1)
    keep_days: float | None = option(
        None, "How long a finished job is kept.", minimum=1e-6, maximum=1_000_000, when_unset="until it is deleted"
    )
    hosts: tuple[str, ...] = option((), "Names besides localhost that a server with no token answers to.")
    users: tuple[str, ...] = option((), "Other users of this machine whom a server with no token answers.")
    origins: tuple[str, ...] = option((), "Sites whose pages may use the API from a browser.", check=_check_origin)
    webhook: str | None = option(None, "An address that is told of each job that ends.", check=_check_webhook)
    ray: str | None = option(None, "Work on every GPU of this Ray cluster: HOST:PORT or auto.", metavar="ADDRESS")
    replicas: int | None = option(
        None, "How many workers the Ray cluster runs.", minimum=1, when_unset="one for each GPU"
    )
    unresponsive_seconds: float = option(
        30.0, "A worker that is frozen, or ignores a cancellation, for this long is replaced.", minimum=1
    )
    stall_seconds: float = option(600.0, "A worker whose job makes no progress for this long is replaced.", minimum=1)
    upload_stall_seconds: float = option(30.0, "A request that stops arriving for this long is dropped.", minimum=1)
    live_preset: Preset = option("standard", "The preset of a live session that names none.")
    live_minutes: float = option(240.0, "The longest live session.", minimum=0.01)
    live_drain_seconds: float = option(120.0, "After SIGTERM, live sessions have this long to end.", minimum=0)
    live_silence_seconds: float = option(300.0, "A live session with no speech for this long is ended.", minimum=1)
