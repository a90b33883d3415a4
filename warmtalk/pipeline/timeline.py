"""A live session's frames, from when they are planned until they are sent.

Nothing here waits, or reads a clock: `LiveSession` has the threads, and says what time it is.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from warmtalk.config.settings import FPS, SAMPLES_PER_FRAME, ResolvedSettings
from warmtalk.config.windows import WindowSpec, window_from
from warmtalk.media.speech_queue import SpeechChunk, SpeechQueue
from warmtalk.media.utterances import Interrupted, SpeechEvent, Utterances
from warmtalk.request.rolling_buffer import buffer_samples

LATE_SECONDS = 0.08  # a frame that is later than this has stalled the video, and the clock starts again from it


@dataclass(frozen=True)
class LiveFrame:
    index: int
    pixels: np.ndarray  # uint8, [height, width, RGB]
    sound: np.ndarray  # float32, mono: 40 ms at the session's sample rate
    speech_samples: int  # how many of those, from the first, were fed
    late: bool  # by over `LATE_SECONDS`, in a session that idles


class WindowStats(NamedTuple):
    seconds: dict[str, float]  # by stage
    memory: tuple[int, int, int] | None  # a `Memory`; None on a CPU


Output = LiveFrame | SpeechEvent | WindowStats


@dataclass(slots=True)
class Slot:
    """A frame that has not been sent."""

    speech: np.ndarray  # what the model hears during it
    sound: np.ndarray
    speech_samples: int
    pixels: np.ndarray | None = None  # until it is decoded
    interrupted: bool = False  # its lips speak, but its sound has been silenced
    ends_window: WindowStats | None = None


class Timeline:
    """It keeps speech, frames and events in step. A `Schedule` says when a window starts, and when a frame is sent."""

    def __init__(self, settings: ResolvedSettings, sample_rate: int, idle: bool, max_minutes: float) -> None:
        self.settings, self.idle = settings, idle
        self.queue = SpeechQueue(sample_rate, settings.new_frames, max_minutes)
        self.slots: deque[Slot] = deque()
        self.sent = self.decoded = 0  # frames since the start
        self.due: float | None = None  # when the first slot is; the clock starts with frame 0
        self.stopped = False  # nothing more is planned
        self.outputs: list[Output] = []
        self.sent_slots: deque[Slot] = deque(maxlen=settings.motion_frames)
        self._utterances, self._frame_samples = Utterances(sample_rate), sample_rate // FPS
        self._sent_speech: deque[np.ndarray] = deque(maxlen=buffer_samples(settings.window) // SAMPLES_PER_FRAME)

    # The speaker's side.

    def begin_utterance(self, now: float) -> None:
        self._utterances.begin(now)

    def feed(self, samples: bytes | np.ndarray, now: float) -> None:
        self._utterances.feed(self.queue.feed(samples, now), now)

    def flush(self) -> None:
        self.queue.flush()
        self._utterances.close()

    def end(self) -> None:
        self.queue.ended = True
        self._utterances.close()

    def interrupt(self, unfed_utterances: int, now: float) -> None:
        self.queue.clear()
        for slot in self.slots:
            if slot.speech_samples:
                slot.sound, slot.speech_samples, slot.interrupted = np.zeros_like(slot.sound), 0, True
        self.outputs += self._utterances.pop_finished(self.sent)
        for _ in range(unfed_utterances):
            self._utterances.begin(now)
        self.outputs += [*self._utterances.pop_all(self.sent, interrupted=True), Interrupted(self.sent)]

    # The GPU's side.

    def plan_window(self, chunk: SpeechChunk) -> WindowSpec:
        """Its `speech` is as it was fed, with the loudness not yet set."""
        first = self.sent + len(self.slots)
        heard = np.concatenate([*self._sent_speech, *(slot.speech for slot in self.slots), chunk.speech])
        starts = range(0, chunk.frames * self._frame_samples, self._frame_samples)
        sounds = np.split(chunk.sound, starts[1:])  # after `end`, the last may run on for a part of a frame
        for start, sound, speech in zip(starts, sounds, chunk.speech.reshape(-1, SAMPLES_PER_FRAME), strict=False):
            spoken = range(max(start, chunk.spoken.start), min(start + len(sound), chunk.spoken.stop))
            self.slots.append(Slot(speech, sound, len(spoken)))
        return window_from(first, chunk.frames, self.settings)._replace(speech=heard)

    def cut(self, keep: int) -> None:
        """Drop all but the first `keep` slots, which must be decoded."""
        while len(self.slots) > keep:
            self.slots.pop()
        self.decoded = self.sent + keep

    def add_frames(self, frames: np.ndarray) -> None:
        for pixels, slot in zip(frames, islice(self.slots, self.decoded - self.sent, None), strict=False):
            slot.pixels = pixels
        self.decoded += len(frames)

    # The viewer's side.

    def send_frame(self, now: float) -> Slot:
        slot, late = self.slots.popleft(), self.due is not None and now - self.due > LATE_SECONDS
        assert slot.pixels is not None
        self.outputs += self._utterances.pop_finished(self.sent)
        self.outputs += self._utterances.send(self.sent, slot.speech_samples, now)
        self.outputs.append(LiveFrame(self.sent, slot.pixels, slot.sound, slot.speech_samples, late and self.idle))
        self.sent_slots.append(slot)
        self._sent_speech.append(slot.speech)
        self.sent, self.due = self.sent + 1, (now if self.due is None or late else self.due) + 1 / FPS
        return slot

    def take_outputs(self, is_last: bool) -> list[Output]:
        self.outputs += self._utterances.pop_finished(self.sent)
        if is_last and not self.stopped:  # what is left of an utterance is under a frame
            self.outputs += self._utterances.pop_all(self.sent, interrupted=False)
        outputs, self.outputs = self.outputs, []
        return outputs
