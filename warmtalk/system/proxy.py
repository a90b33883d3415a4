"""A proxy that is set for downloads must not get this machine's own requests, with their tokens, texts and faces."""

# For httpx's `mounts`, where None is a direct connection.
DIRECT_TO_LOOPBACK: dict[str, None] = dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]"))
