"""The earlier name of `warmtalk.client`."""

from warmtalk.client import generate_on_server

__all__ = ["generate_on_server"]
