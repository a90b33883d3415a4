"""A live face for a voice agent. The frameworks' adapters are in `.livekit` and `.pipecat`."""

from warmtalk_agents.avatar import Avatar
from warmtalk_agents.client import (
    Frame,
    Interrupted,
    LiveClient,
    LiveError,
    Note,
    SpeechEnded,
    SpeechStarted,
    Stopping,
    TextFailed,
    connect,
)

__all__ = [
    "Avatar",
    "Frame",
    "Interrupted",
    "LiveClient",
    "LiveError",
    "Note",
    "SpeechEnded",
    "SpeechStarted",
    "Stopping",
    "TextFailed",
    "connect",
]
