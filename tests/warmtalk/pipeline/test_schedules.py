"""Whatever is said, and whenever, a live session's frames and speech stay whole, in order and in step.

The clock and the GPU are simulated. A frame's "pixels" are its window's number and the first sample that it heard.
"""

import random
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
import pytest

from warmtalk import Profile, Settings
from warmtalk.config.geometry import Size
from warmtalk.media.utterances import Interrupted, SpeechEnded, SpeechStarted
from warmtalk.pipeline.schedules import MARGIN_SECONDS, FrameSchedule, WindowSchedule
from warmtalk.pipeline.timeline import LiveFrame, Timeline, WindowStats

SETTINGS = Settings(size="16x16").resolved(Profile(tiny=True, model="flashtalk"), Size(16, 16))
TICK, FRAME = 0.005, 640


@dataclass
class Gpu:
    first_frames: float = 0.73  # seconds, as an H100 takes at 720x416
    per_chunk: float = 0.035


MAX_DELAY = Gpu.first_frames + Gpu.per_chunk + MARGIN_SECONDS + 1 / 25 + 3 * TICK


class Call:
    """`script` has a time and a command for each thing that the speaker does. Every sample has a value of its own."""

    def __init__(self, script, gpu=None, idle=True, schedule=FrameSchedule):
        self.timeline = Timeline(SETTINGS, 16_000, idle, max_minutes=60)
        self.schedule, self.gpu, self.now = schedule(self.timeline), gpu or Gpu(), 0.0
        self.outputs, self.motions, self.utterances, self.lead = [], [], [], 0
        self._fed, self._is_open = 0, False
        script, work = sorted(script, key=lambda each: each[0]), self._generate()
        while not self.schedule.is_over:
            self.now += TICK
            while script and script[0][0] <= self.now:
                self._do(script.pop(0)[1])
            next(work)
            self.outputs += [(self.now, output) for output in self.schedule.take(self.now)]
            self.lead = max(self.lead, len(self.timeline.slots))
            assert self.now < 600, "it never ends"

    def _do(self, command):
        if isinstance(command, int):
            samples = np.arange(self._fed + 1, self._fed + 1 + command, dtype=np.float32) / 2**24
            if not self._is_open:
                self.utterances.append([])
            self.utterances[-1].append(samples)
            self.timeline.feed(samples, self.now)
            self._fed += command
        elif command == "interrupt":
            self.timeline.interrupt(0, self.now)
        else:
            getattr(self.timeline, command)()
        self._is_open = isinstance(command, int)

    def _generate(self):
        motion = None
        for number in count():
            while self.schedule.is_over or not (spec := self.schedule.next_window(self.now)):
                yield
            motion = motion if spec.motion is None else spec.motion
            self.motions.append((spec.start + spec.new.start, motion))
            heard = spec.speech[-28 * FRAME :: FRAME][: spec.new.stop - spec.new.start]
            frames = np.stack([np.full(len(heard), number), heard], axis=1)
            for index, chunk in enumerate(np.split(frames, range(4, len(frames), 8))):
                done_at = self.now + (self.gpu.per_chunk if index else self.gpu.first_frames)
                # It can stop after any block of the DiT, but not within a chunk of the decoder.
                while self.now < done_at - 1e-9 and (index or not self.schedule.is_dropped(self.now)):
                    yield
                if self.now >= done_at - 1e-9:
                    self.schedule.add_frames(chunk, self.now)
                if self.schedule.is_dropped(self.now):
                    break
            else:
                motion = frames[-5:]
                self.schedule.finish_window(WindowStats({}, None))

    def of_type(self, kind):
        return [output for _, output in self.outputs if isinstance(output, kind)]

    def times_of(self, kind):
        return [time for time, output in self.outputs if isinstance(output, kind)]


def utterance(start, seconds, speed=1000.0, piece=0.04, flush=True):
    """As a voice that is `speed` times faster than the clock sends it."""
    samples, size = round(seconds * 16_000), round(piece * 16_000)
    pieces = [(start + at / 16_000 / speed, min(size, samples - at)) for at in range(0, samples, size)]
    return [*pieces, (pieces[-1][0], "flush")] if flush else pieces


def random_script(rng):
    script, now = [], 0.0
    for _ in range(6):
        now += rng.choice([0, 0.01, rng.uniform(0, 1), rng.uniform(1, 4)])
        seconds = rng.choice([0.001, 1.12, 2.24, rng.uniform(0.01, 1), rng.uniform(1, 4)])
        script += utterance(now, seconds, rng.choice([0.7, 1, 3, 1000]), rng.uniform(0.02, 0.6), rng.random() < 0.7)
        now = script[-1][0]
        if rng.random() < 0.4:
            script.append((now := now + rng.choice([0, rng.uniform(0, 3)]), "interrupt"))
    return [*script, (now + rng.uniform(0, 2), "flush"), (now + 2, "end")]


@pytest.mark.parametrize("schedule", [FrameSchedule, WindowSchedule])
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.soak)])
def test_frames_and_speech_stay_whole_in_order_and_in_step(schedule, seeds):
    for seed in seeds:
        print("seed", seed)
        rng = random.Random(seed)
        gpu = Gpu(rng.choice([0.05, 0.45, 0.73, 0.95, 1.6]), rng.choice([0.005, 0.035]))
        call = Call(random_script(rng), gpu, rng.random() < 0.75, schedule)
        frames = call.of_type(LiveFrame)
        assert [frame.index for frame in frames] == list(range(len(frames)))
        assert call.lead <= 25 * (2 * gpu.first_frames + 0.3) + 2 * 28

        # The window that made a frame went on from the five frames that were sent just before its first.
        for before, frame in pairwise(frames):
            if (window := int(frame.pixels[0])) != before.pixels[0]:
                first, motion = call.motions[window]
                assert first == frame.index
                assert np.array_equal(motion, [each.pixels for each in frames[first - 5 : first]])

        # A frame's sound is the speech that the model heard for it, and then silence.
        for frame in frames:
            assert len(frame.sound) == FRAME and not frame.sound[frame.speech_samples :].any()
            assert not frame.speech_samples or frame.sound[0] == frame.pixels[1]

        # Each utterance is sent whole, or up to its interruption, and its events say which and where.
        sent = np.concatenate([[], *(frame.sound[: frame.speech_samples] for frame in frames)])
        frame_of = np.repeat([frame.index for frame in frames], [frame.speech_samples for frame in frames])
        starts, position = {event.utterance: event.frame for event in call.of_type(SpeechStarted)}, 0
        for number, (pieces, ended) in enumerate(zip(call.utterances, call.of_type(SpeechEnded), strict=True)):
            fed, length = np.concatenate(pieces), round(ended.seconds * 16_000)
            assert ended.utterance == number and (ended.interrupted or length == len(fed))
            assert np.array_equal(sent[position : position + length], fed[:length])
            assert starts.get(number) == (frame_of[position] if length else None)
            assert not length or ended.frame == frame_of[position + length - 1] + 1
            position += length
        assert position == len(sent)

        # An interruption is answered after the end of all that it dropped, so none of that follows it.
        unfinished, next_frame = set(), 0
        for _, output in call.outputs:
            match output:
                case LiveFrame():
                    next_frame += 1
                case SpeechStarted():
                    assert output.frame == next_frame
                    unfinished.add(output.utterance)
                case SpeechEnded():
                    unfinished.discard(output.utterance)
                case Interrupted():
                    assert output.frame == next_frame and not unfinished

        if schedule is FrameSchedule and call.timeline.idle and gpu.first_frames < 1:  # a cut never stalls the video
            times = np.array(call.times_of(LiveFrame))
            assert np.abs(times - times[:1] - np.arange(len(times)) / 25).max(initial=0) <= 0.02


@pytest.mark.parametrize("start", np.linspace(4, 5.12, 9))
def test_speech_cuts_into_idling_wherever_it_arrives(start):
    (started,) = Call([*utterance(start, 2), (9, "end")]).of_type(SpeechStarted)
    assert Gpu.first_frames <= started.delay <= MAX_DELAY


@pytest.mark.parametrize("interrupted_at", np.linspace(4, 5.6, 5))
@pytest.mark.parametrize("pause", [3, 3.2, 3.4])
def test_three_seconds_after_an_interruption_speech_cuts_in_again(interrupted_at, pause):
    """The interruption's own cut may have had to wait for the lead that the speech before it had spent."""
    script = [*utterance(3, 5), (interrupted_at, "interrupt"), *utterance(interrupted_at + pause, 1.2), (10, "end")]
    assert Call(script).of_type(SpeechStarted)[1].delay <= MAX_DELAY


def test_after_an_interruption_the_lips_stop_within_one_windows_latency():
    call = Call([*utterance(3, 10), (8, "interrupt"), (12, "end")])
    speaking = [time for time, output in call.outputs if isinstance(output, LiveFrame) and output.pixels[1]]
    assert call.times_of(Interrupted)[0] < 8.01 and speaking[-1] < 8 + Gpu.first_frames + 0.06


@pytest.mark.parametrize("start", [1, 1.2, 1.4])
def test_with_idle_off_no_silenced_frame_follows_an_interruption(start):
    call = Call([*utterance(0, 10), (start, "interrupt"), (3, "end")], Gpu(0.1, per_chunk=0.25), idle=False)
    assert all(frame.speech_samples for frame in call.of_type(LiveFrame))


@pytest.mark.parametrize("speed", [1, 1.3, 3])
@pytest.mark.parametrize("schedule", [FrameSchedule, WindowSchedule])
def test_speech_that_keeps_up_with_the_clock_has_no_gap(schedule, speed):
    frames = Call([*utterance(3.3, 8, speed), (15, "end")], schedule=schedule).of_type(LiveFrame)
    speaking = [frame.index for frame in frames if frame.speech_samples]
    assert speaking == list(range(speaking[0], speaking[0] + 200))


def test_whole_windows_keep_to_the_clock_though_speech_waits():
    times = Call([*utterance(0, 10), (6, "end")], Gpu(0.1), schedule=WindowSchedule).times_of(WindowStats)
    assert np.diff(times[:5]) == pytest.approx([1.12] * 4, abs=2 * TICK)


def test_a_gpu_that_is_too_slow_marks_its_late_frames():
    assert any(frame.late for frame in Call([(6, "end")], Gpu(1.6)).of_type(LiveFrame))
