"""Joining a Ray cluster. By default, Ray waits minutes for one that does not answer."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from warmtalk.errors import InputError, UnavailableError

T = TypeVar("T")

CONNECT_SECONDS = 5
JOIN_SECONDS = 30


def connect(address: str) -> None:
    """From the main thread. The connection lasts as long as the process."""
    if address != "auto":
        _check_reachable(address)
    # Once disconnected, as at our exit, Ray connects again by itself: given no address, to a cluster that it starts.
    os.environ["RAY_ADDRESS"] = address
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        call_with_timeout(
            JOIN_SECONDS, lambda: ray.init(namespace="warmtalk", logging_level=logging.ERROR, log_to_driver=False)
        )
    except TimeoutError:
        raise UnavailableError(
            f"Ray at {address} did not let us join within {JOIN_SECONDS} s: the address must be the head's, "
            "and this machine one of its nodes (`ray start --address`)."
        ) from None
    except AuthenticationError as error:
        raise UnavailableError(
            f"Ray at {address} needs its token: put the head's in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        ) from error
    except Exception as error:
        raise UnavailableError(f"Ray at {address} cannot be joined: {' '.join(str(error).split())}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own takes it for a crash, and prints a stack


def call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """For the calls of Ray's that take no timeout. Raises `TimeoutError`, and leaves the call to its thread."""
    result: Future[T] = Future()

    def attempt() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return result.result(seconds)


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc != address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except ValueError:
        raise InputError(f"ray must be HOST:PORT, as `ray start --head` prints it, or auto, not {address!r}.") from None
    except OSError as error:
        raise UnavailableError(
            f"Nothing answers at {address} ({error.strerror or error}): check --ray, or run `ray start --head` there."
        ) from error
