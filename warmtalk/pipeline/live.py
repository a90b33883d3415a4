"""A live session: speech goes in as it comes, and frames come out, with no length known beforehand."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from warmtalk.config.settings import FPS, SAMPLE_RATE, Settings
from warmtalk.config.windows import WindowSpec
from warmtalk.media.utterances import SpeechEvent
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.soundtrack import LiveSoundtrack
from warmtalk.pipeline.core import Pipeline, Progress
from warmtalk.pipeline.schedules import FrameSchedule, Schedule, WindowSchedule
from warmtalk.pipeline.timeline import LiveFrame, Output, Timeline, WindowStats
from warmtalk.request.files import StrPath
from warmtalk.request.inputs import LiveFeed, read_request
from warmtalk.request.request import Request
from warmtalk.request.rolling_buffer import with_speech
from warmtalk.weights.origin import stand_in_notice

POLL_SECONDS = 0.01  # between asking whether a window is due. Speech does not wait for this.

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class LiveWindow:
    index: int
    frames: np.ndarray  # uint8, [frames, height, width, RGB]
    sound: np.ndarray  # float32, mono, at the session's sample rate
    speech_seconds: float  # of the speech that was fed, up to this window's end
    seconds: dict[str, float]  # to make it, by stage
    late: bool  # as its first `LiveFrame` is


class LiveSession:
    """One thread runs `play`, `windows` or `stream`, once. Any other may call the other methods meanwhile.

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
        self.settings, self.notes, self.crop = self._inputs.settings, self._inputs.notes, self._inputs.crop
        self.window_seconds = self.settings.new_frames / FPS
        self._timeline = Timeline(self.settings, sample_rate, idle, pipeline.profile.limits.audio_minutes)
        self._changed = threading.Condition()

    def feed(self, samples: bytes | np.ndarray) -> None:
        """Mono speech: 16-bit little-endian bytes, or an array of int16 or of floats. It never blocks."""
        with self._changing() as now:
            self._timeline.feed(samples, now)

    def begin_utterance(self) -> None:
        """What is fed next is a new utterance, with no pause before it. After a flush, feeding begins one anyway."""
        with self._changing() as now:
            self._timeline.begin_utterance(now)

    def flush(self) -> None:
        """The utterance is over: pad its last window with silence, and do not wait for more."""
        with self._changing():
            self._timeline.flush()

    def interrupt(self, unfed_utterances: int = 0) -> None:
        """Drop all speech that has not been handed out. Utterances that the caller still held are numbered too."""
        with self._changing() as now:
            self._timeline.interrupt(unfed_utterances, now)

    def end(self) -> None:
        """Make the rest of the speech, and finish."""
        with self._changing():
            self._timeline.end()

    def stop(self) -> None:
        """Finish now."""
        with self._changing():
            self._timeline.stopped = True

    def play(self, on_output: Callable[[Output], None], on_ready: Callable[[], None] = lambda: None) -> None:
        """Run the session to its end, a frame at a time and by the clock. Only this way does speech cut in.

        `on_output` is called from another thread, with each frame and event. It should return within a frame's time.
        """

        def deliver(outputs: Iterable[Output]) -> None:
            for output in outputs:
                on_output(output)

        self._run(FrameSchedule(self._timeline), deliver, on_ready, lambda _: None)

    def windows(self, on_ready: Callable[[], None] = lambda: None) -> Iterator[LiveWindow]:
        """Each window as it is made. `on_ready` is called once the picture has been encoded."""
        schedule = WindowSchedule(self._timeline)

        def outputs() -> Iterator[Output]:
            with closing(self._generate(schedule, on_ready, lambda _: None)) as windows:
                for _ in windows:
                    with self._changing() as now:
                        taken = schedule.take(now)
                    yield from taken

        return self._whole_windows(outputs(), lambda _: None)

    def stream(
        self,
        on_fragment: Callable[[bytes, LiveWindow | None], None],
        on_ready: Callable[[], None] = lambda: None,
        on_progress: OnProgress = lambda _: None,
        on_event: Callable[[SpeechEvent | WindowStats], None] = lambda _: None,
    ) -> None:
        """Run the session to its end, as one fragmented MP4. `on_progress` is called often, and may raise to stop it.

        `on_fragment(bytes, window)` is called from another thread. The last bytes have no window: they end the sound.
        That thread also calls `on_event`, before the window that an event falls in.
        """
        soundtrack, notice = LiveSoundtrack(self._sample_rate), stand_in_notice(self._pipeline.profile)
        encoder = FragmentEncoder(self.settings.video_size, soundtrack, self.settings.crf, notice, crop=self.crop)

        def deliver(outputs: Iterable[Output]) -> None:
            for window in self._whole_windows(outputs, on_event):
                start = time.perf_counter()
                soundtrack.append(window.sound)
                fragment = encoder.encode(window.frames, last=False)
                seconds = window.seconds | {"compress": time.perf_counter() - start}
                on_fragment(fragment, replace(window, seconds=seconds))

        self._run(WindowSchedule(self._timeline), deliver, on_ready, on_progress)
        soundtrack.close()
        if rest := encoder.finish():
            on_fragment(rest, None)

    def _run(
        self,
        schedule: Schedule,
        deliver: Callable[[Iterable[Output]], None],
        on_ready: Callable[[], None],
        on_progress: OnProgress,
    ) -> None:
        """Feed the GPU on this thread, and deliver on another. If either fails, the other stops."""
        with ThreadPoolExecutor(1, "warmtalk-sender") as executor:
            delivery = executor.submit(deliver, self._outputs(schedule))
            delivery.add_done_callback(lambda _: self.stop())
            try:
                for _ in self._generate(schedule, on_ready, on_progress):
                    pass
            except BaseException:
                self.stop()
                raise
            delivery.result()

    def _generate(
        self, schedule: Schedule, on_ready: Callable[[], None], on_progress: OnProgress
    ) -> Generator[None, None, None]:
        """Yields after each window that was not dropped."""

        def next_window() -> WindowSpec | None:
            with self._changed:
                while not schedule.is_over:
                    if window_spec := schedule.next_window(time.monotonic()):
                        return window_spec
                    self._changed.wait(POLL_SECONDS)
                self._changed.notify_all()
            return None

        def window_specs() -> Iterator[WindowSpec]:
            on_ready()
            for window_spec in iter(next_window, None):
                assert window_spec.speech is not None
                yield with_speech(window_spec, window_spec.speech)

        def is_dropped() -> bool:
            with self._changed:
                return schedule.is_dropped(time.monotonic())

        def on_frames(frames: np.ndarray) -> None:
            with self._changing() as now:
                schedule.add_frames(frames, now)

        inputs = replace(self._inputs, live=LiveFeed(window_specs(), is_dropped, on_frames))
        for window in self._pipeline.windows(inputs, on_progress=on_progress):
            with self._changing():
                schedule.finish_window(WindowStats(window.seconds, window.memory))
            yield

    def _outputs(self, schedule: Schedule) -> Iterator[Output]:
        while True:
            with self._changed:
                while not (outputs := schedule.take(now := time.monotonic())):
                    if schedule.is_over:
                        return
                    due = schedule.next_frame_at()
                    self._changed.wait(None if due == math.inf else due - now)
            yield from outputs

    def _whole_windows(
        self, outputs: Iterable[Output], on_event: Callable[[SpeechEvent | WindowStats], None]
    ) -> Iterator[LiveWindow]:
        frames: list[LiveFrame] = []
        index = speech_samples = 0
        for output in outputs:
            if isinstance(output, LiveFrame):
                frames.append(output)
                continue
            on_event(output)
            if isinstance(output, WindowStats):
                speech_samples += sum(frame.speech_samples for frame in frames)
                pixels, sound = np.stack([it.pixels for it in frames]), np.concatenate([it.sound for it in frames])
                yield LiveWindow(
                    index, pixels, sound, speech_samples / self._sample_rate, output.seconds, frames[0].late
                )
                frames, index = [], index + 1

    @contextmanager
    def _changing(self) -> Iterator[float]:
        """Hold the timeline, and then wake whoever waits on it. Gives the time."""
        with self._changed:
            yield time.monotonic()
            self._changed.notify_all()
