"""Text in place of a recording.

text ─ turns ─ markup.py ─ text.py ─▶ sentences and pauses ─┬─ pronounce.py, english.py ─ piper.py ─┬─▶ sound
                                                            └─ server.py ───────────────────────────┘

A text that is SRT or WebVTT is first cut into its cues, by cues.py. wav.py stores the sound, and with it the subtitles.

Importing this loads no voice and none of the libraries that read a text.
"""

from warmtalk.speech.server import SERVER_TIMEOUT_SECONDS
from warmtalk.speech.synthesis import (
    as_speech_error,
    check_text,
    estimate_seconds,
    speak,
    speak_turns,
    synthesizer,
    write_speech,
)
from warmtalk.speech.voice import DEFAULT_PIPER_VOICE, Voice, with_text_hash

__all__ = [
    "DEFAULT_PIPER_VOICE",
    "SERVER_TIMEOUT_SECONDS",
    "Voice",
    "as_speech_error",
    "check_text",
    "estimate_seconds",
    "speak",
    "speak_turns",
    "synthesizer",
    "with_text_hash",
    "write_speech",
]
