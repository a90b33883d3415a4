"""When a live session's windows start, and when its frames are sent: a window at a time, or by the clock."""

import math
import statistics
from collections import deque
from itertools import islice

import numpy as np

from warmtalk.config.settings import FPS
from warmtalk.config.windows import WindowSpec
from warmtalk.media.speech_queue import SpeechChunk
from warmtalk.pipeline.timeline import Output, Timeline, WindowStats

MARGIN_SECONDS = 0.02  # on the measured latency: after a cut, the GPU ends a block and encodes the motion frames
RESERVE_SECONDS = 0.2  # of decoded frames beyond the cut, so that there is always one to cut at
LATENCY_WINDOWS = 5  # the latency is the median of so many, which one slow window does not move


class WindowSchedule:
    """Each window is sent whole as soon as it is made, and its `WindowStats` after it. None is ever dropped."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._next_start = timeline, -math.inf

    @property
    def is_over(self) -> bool:
        timeline, queue = self._timeline, self._timeline.queue
        return timeline.stopped or (queue.ended and not queue.waiting and not timeline.slots)

    def next_window(self, now: float) -> WindowSpec | None:
        """The window to start now, if any."""
        timeline, queue, frames = self._timeline, self._timeline.queue, self._timeline.settings.new_frames
        by_the_clock = timeline.idle and not queue.ended
        if len(timeline.slots) > frames or not (now >= self._next_start if by_the_clock else queue.has_chunk()):
            return None
        # Lost time is not made up, which would run ahead of the player.
        is_on_time = now - self._next_start < 1 / FPS
        self._next_start = (self._next_start if is_on_time else now) + frames / FPS
        return timeline.plan_window(chunk) if (chunk := queue.take(now)).frames else None

    def is_dropped(self, now: float) -> bool:
        """Whether to give up the window in progress."""
        return self.is_over

    def add_frames(self, frames: np.ndarray, now: float) -> None:
        self._timeline.add_frames(frames)

    def finish_window(self, stats: WindowStats) -> None:
        self._timeline.slots[-1].ends_window = stats

    def next_frame_at(self) -> float:
        return -math.inf if any(slot.ends_window for slot in self._timeline.slots) else math.inf

    def take(self, now: float) -> list[Output]:
        """What is to be sent now, in order."""
        timeline = self._timeline
        while self.next_frame_at() <= now:
            if stats := timeline.send_frame(now).ends_window:
                return [*timeline.take_outputs(self.is_over), stats]
        return timeline.take_outputs(self.is_over)


class FrameSchedule:
    """The clock sends one frame at a time, and the GPU runs a bounded lead ahead of it.

        sent │ decoded                        │ the window in progress
        ─────┼────────────────┬───────────────┼───────────────────────▶
            now     now + latency: the cut

    New speech, or an interruption, drops all that lies after the cut, and the next window goes on from the frames
    before it. If the decoded frames do not reach that far, the cut waits until they do: the video never stalls for it.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._was_cut = timeline, False
        self._started_at, self._first_frame = 0.0, 0  # of the window in progress
        self._latencies: deque[float] = deque(maxlen=LATENCY_WINDOWS)

    @property
    def is_over(self) -> bool:
        """After `end`, the last frame is the last with speech."""
        timeline, queue = self._timeline, self._timeline.queue
        return timeline.stopped or (queue.ended and not queue.waiting and not self._speech_slots())

    def next_window(self, now: float) -> WindowSpec | None:
        timeline = self._timeline
        self._cut(now)
        if not (chunk := self._next_chunk(now)):
            return None
        before = [slot.pixels for slot in (*timeline.sent_slots, *timeline.slots)][-timeline.settings.motion_frames :]
        motion = np.array(before) if self._was_cut else None
        self._started_at, self._first_frame, self._was_cut = now, timeline.decoded, False
        return timeline.plan_window(chunk)._replace(motion=motion)

    def is_dropped(self, now: float) -> bool:
        self._cut(now)
        return self._was_cut or self.is_over

    def add_frames(self, frames: np.ndarray, now: float) -> None:
        if self._was_cut:
            return
        earlier = self._timeline.decoded - self._first_frame
        latency = now - self._started_at - earlier / FPS  # a slow decoder must start sooner than its first frames need
        self._latencies.append(max(latency, self._latencies.pop()) if earlier else latency)
        self._timeline.add_frames(frames)

    def finish_window(self, stats: WindowStats) -> None:
        self._timeline.outputs.append(stats)

    def next_frame_at(self) -> float:
        timeline = self._timeline
        if self.is_over or timeline.decoded == timeline.sent:
            return math.inf
        return -math.inf if timeline.due is None else timeline.due

    def take(self, now: float) -> list[Output]:
        if not self._timeline.idle:  # the video may pause, so the cut need not wait until the GPU can start again
            self._cut(now)
        if self.next_frame_at() <= now:
            self._timeline.send_frame(now)
        return self._timeline.take_outputs(self.is_over)

    @property
    def _latency(self) -> float:
        """From the start of a window until its frames can be sent."""
        return statistics.median_low(self._latencies or [0]) + MARGIN_SECONDS

    def _seconds_until_slot(self, slot: int, now: float) -> float:
        return max(0, (self._timeline.due or now) - now) + slot / FPS

    def _speech_slots(self) -> int:
        """How many slots there are, up to the last with speech."""
        return max((count for count, slot in enumerate(self._timeline.slots, 1) if slot.speech_samples), default=0)

    def _next_chunk(self, now: float) -> SpeechChunk | None:
        timeline, queue = self._timeline, self._timeline.queue
        spare = self._seconds_until_slot(len(timeline.slots), now) - self._latency
        if spare > self._latency + RESERVE_SECONDS:  # started later, it still leaves a cut until its own frames come
            return None
        if queue.ended:
            queue.flush()  # so that the last samples get a frame too
        if queue.ended or not timeline.idle:
            return queue.take(now) if queue.has_chunk() else None
        if queue.is_mid_utterance():  # wait for the rest, for as long as the video can
            return queue.take(now) if queue.has_chunk() or spare <= 0 else None
        return queue.take(now) if queue.can_start(now) else queue.silence()

    def _cut(self, now: float) -> None:
        timeline, keep = self._timeline, self._speech_slots()
        if timeline.decoded:
            keep = max(keep, timeline.settings.motion_frames - timeline.sent)
        if timeline.decoded and timeline.idle:
            keep = max(keep, math.ceil((self._latency - self._seconds_until_slot(0, now)) * FPS))
        if keep >= len(timeline.slots) or timeline.sent + keep > timeline.decoded:
            return
        is_interrupted = any(slot.interrupted for slot in islice(timeline.slots, keep, None))
        if is_interrupted or (timeline.idle and timeline.queue.can_start(now)):
            timeline.cut(keep)
            self._was_cut = True


Schedule = WindowSchedule | FrameSchedule
