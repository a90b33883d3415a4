"""The earlier name of `warmtalk.speech`."""

from warmtalk.speech import Voice, speak

__all__ = ["Voice", "speak"]
