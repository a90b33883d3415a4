"""Text in place of a recording.

text ─ turns ─ markup.py ─ text.py ─▶ sentences and pauses ─┬─ pronounce.py, english.py ─ piper.py ─┬─▶ sound
                                                            └─ server.py ───────────────────────────┘

A text that is SRT or WebVTT is first cut into its cues, by cues.py. wav.py stores the sound, and with it the subtitles.

Importing this loads no voice and none of the libraries that read a text.
"""

from warmtalk.speech.synthesis import check_text, estimate_seconds, speak, speak_turns, synthesizer
from warmtalk.speech.voice import DEFAULT_PIPER_VOICE, Voice

__all__ = ["DEFAULT_PIPER_VOICE", "Voice", "check_text", "estimate_seconds", "speak", "speak_turns", "synthesizer"]
