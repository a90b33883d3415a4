"""A live session: speech goes in as it comes, and windows come out, with no length known beforehand."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from warmtalk.config.settings import FPS, SAMPLE_RATE, Settings
from warmtalk.config.windows import WindowSpec, window_from
from warmtalk.media.speech_queue import SpeechChunk, SpeechQueue
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.soundtrack import LiveSoundtrack
from warmtalk.pipeline.core import Pipeline, Progress, Window
from warmtalk.pipeline.generation import encode_windows, stand_in_notice
from warmtalk.request.files import StrPath
from warmtalk.request.inputs import read_request
from warmtalk.request.request import Request
from warmtalk.request.rolling_buffer import buffer_samples, with_speech


@dataclass(frozen=True)
class LiveWindow:
    index: int
    frames: np.ndarray  # uint8, [frames, height, width, RGB]
    sound: np.ndarray  # float32, mono, at the session's sample rate
    speech_seconds: float  # of the speech that was fed, up to this window's end
    seconds: dict[str, float]  # to make it, by stage


class LiveSession:
    """One thread runs `windows` or `stream`, once. Any other may feed, flush, interrupt and end the session meanwhile.

    With `idle`, the session keeps to the clock, and is silent while no speech waits. Without, only speech moves it on.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        picture: StrPath,
        settings: Settings | None = None,
        *,
        sample_rate: int = SAMPLE_RATE,
        idle: bool = True,
    ) -> None:
        self._pipeline, self._sample_rate = pipeline, sample_rate
        request = Request({"source": Path(picture)}, settings=settings or Settings(), live=True)
        self._inputs = read_request(request, pipeline.profile)
        self.settings, self.notes = self._inputs.settings, self._inputs.notes
        self.window_seconds = self.settings.new_frames / FPS
        self._queue = SpeechQueue(sample_rate, self.settings.new_frames, idle, pipeline.profile.limits.audio_minutes)
        self._unfinished: deque[SpeechChunk] = deque()  # of the windows that were begun, and are not yet handed out

    def feed(self, samples: bytes | np.ndarray) -> None:
        """Mono speech: 16-bit little-endian bytes, or an array of int16 or of floats. It never blocks."""
        self._queue.feed(samples)

    def flush(self) -> None:
        """The utterance is over: pad its last window with silence, and do not wait for more."""
        self._queue.flush()

    def interrupt(self) -> None:
        """Drop all speech that is not yet in a window."""
        self._queue.interrupt()

    def end(self) -> None:
        """Make the rest of the speech, and finish."""
        self._queue.end()

    def windows(self, on_ready: Callable[[], None] = lambda: None) -> Iterator[LiveWindow]:
        """Each window as it is made. `on_ready` is called once the picture has been encoded."""
        for window in self._generate(on_ready, lambda _: None, lambda _: None):
            yield self._describe(window)

    def stream(
        self,
        on_fragment: Callable[[bytes, LiveWindow | None], None],
        on_ready: Callable[[], None] = lambda: None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        """Run the session to its end, as one fragmented MP4. `on_progress` is called often, and may raise to stop it.

        `on_fragment(bytes, window)` is called from another thread. The last bytes have no window: they end the sound.
        """
        soundtrack, notice = LiveSoundtrack(self._sample_rate), stand_in_notice(self._pipeline.profile)
        encoder = FragmentEncoder(
            self.settings.video_size, soundtrack, self.settings.crf, notice, crop=self._inputs.crop
        )

        def deliver(window: Window, fragment: bytes, seconds: float) -> None:
            on_fragment(fragment, self._describe(replace(window, seconds=window.seconds | {"compress": seconds})))

        encode_windows(self._generate(on_ready, on_progress, soundtrack.append), encoder, deliver)
        soundtrack.close()
        if rest := encoder.finish():
            on_fragment(rest, None)

    def _generate(
        self,
        on_ready: Callable[[], None],
        on_progress: Callable[[Progress], None],
        on_sound: Callable[[np.ndarray], None],
    ) -> Iterator[Window]:
        def window_specs() -> Iterator[WindowSpec]:
            on_ready()
            frame, heard = 0, np.zeros(0, np.float32)
            for chunk in self._queue:
                self._unfinished.append(chunk)
                on_sound(chunk.sound)
                heard = np.concatenate([heard, chunk.speech])[-buffer_samples(self.settings.window) :]
                yield with_speech(window_from(frame, chunk.frames, self.settings)._replace(last=chunk.last), heard)
                frame += chunk.frames

        return self._pipeline.windows(replace(self._inputs, live_windows=window_specs()), on_progress=on_progress)

    def _describe(self, window: Window) -> LiveWindow:
        chunk = self._unfinished.popleft()
        return LiveWindow(window.index, window.frames, chunk.sound, chunk.speech_seconds, window.seconds)
