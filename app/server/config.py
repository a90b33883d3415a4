"""The `server:` section of the profile."""

from dataclasses import dataclass

from warmtalk.config.settings import check_range


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    queue: int = 64  # the most jobs that may be unfinished at once
    keep_days: float | None = None  # how long a finished job is kept; by default until it is deleted
    hosts: tuple[str, ...] = ()  # names besides localhost that a server with no token answers to
    ray: str | None = None  # the address of a Ray cluster, whose replicas then make the videos
    replicas: int | None = None  # by default, as many as the cluster's GPUs can hold

    def __post_init__(self) -> None:
        check_range("queue", self.queue, 1, whole=True)
        check_range("keep_days", self.keep_days, 1e-6, 1e6)
        check_range("replicas", self.replicas, 1, whole=True)
