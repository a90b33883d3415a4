"""The `server:` section of the profile."""

from dataclasses import dataclass

from warmtalk.config.options import Validated, option


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Validated):
    queue: int = option(64, "The most jobs that may be unfinished at once.", minimum=1)
    keep_days: float | None = option(
        None, "How long a finished job is kept.", minimum=1e-6, maximum=1_000_000, when_unset="until it is deleted"
    )
    hosts: tuple[str, ...] = option((), "Names besides localhost that a server with no token answers to.")
    ray: str | None = option(None, "Work on every GPU of this Ray cluster: HOST:PORT or auto.", metavar="ADDRESS")
    replicas: int | None = option(
        None, "How many workers the Ray cluster runs.", minimum=1, when_unset="one for each GPU"
    )
    unresponsive_seconds: float = option(
        30.0, "A worker that is frozen, or ignores a cancellation, for this long is replaced.", minimum=1
    )
    stall_seconds: float = option(600.0, "A worker whose job makes no progress for this long is replaced.", minimum=1)
    upload_stall_seconds: float = option(30.0, "A request that stops arriving for this long is dropped.", minimum=1)
