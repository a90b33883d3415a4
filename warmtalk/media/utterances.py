"""How much of each of a live session's utterances has been sent, and the events that say so."""

from collections import deque
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class SpeechStarted:
    utterance: int
    frame: int  # the first with its sound
    delay: float | None  # seconds since it began to arrive; None if it had to wait for another utterance


@dataclass(frozen=True)
class SpeechEnded:
    utterance: int
    frame: int  # the first after its sound
    seconds: float  # of it that were sent
    interrupted: bool


@dataclass(frozen=True)
class Interrupted:
    frame: int  # the next to be sent


SpeechEvent = SpeechStarted | SpeechEnded | Interrupted


@dataclass
class _Utterance:
    number: int
    arrived_at: float | None
    fed: int = 0  # samples
    sent: int = 0
    end_frame: int | None = None  # after the last that had its sound


class Utterances:
    """Speech is sent in the order in which it was fed, so counting samples tells which utterance a frame has."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate, self._numbers = sample_rate, count()
        self._unfinished: deque[_Utterance] = deque()
        self._open: _Utterance | None = None  # the last, while more of it may be fed

    def begin(self, now: float) -> _Utterance:
        is_next = all(each.sent == each.fed for each in self._unfinished)
        self._open = _Utterance(next(self._numbers), now if is_next else None)
        self._unfinished.append(self._open)
        return self._open

    def feed(self, samples: int, now: float) -> None:
        if samples:
            (self._open or self.begin(now)).fed += samples

    def close(self) -> None:
        self._open = None

    def send(self, frame: int, samples: int, now: float) -> list[SpeechStarted]:
        """Count a frame's samples of speech. Returns the events that go before that frame."""
        events = []
        for utterance in self._unfinished:
            if not samples:
                break
            if taken := min(samples, utterance.fed - utterance.sent):
                if not utterance.sent:
                    delay = None if utterance.arrived_at is None else now - utterance.arrived_at
                    events.append(SpeechStarted(utterance.number, frame, delay))
                utterance.sent, utterance.end_frame, samples = utterance.sent + taken, frame + 1, samples - taken
        return events

    def pop_finished(self, next_frame: int) -> list[SpeechEnded]:
        events = []
        while self._unfinished and (first := self._unfinished[0]) is not self._open and first.sent == first.fed:
            events.append(self._pop(next_frame, interrupted=False))
        return events

    def pop_all(self, next_frame: int, interrupted: bool) -> list[SpeechEnded]:
        self.close()
        return [self._pop(next_frame, interrupted) for _ in range(len(self._unfinished))]

    def _pop(self, next_frame: int, interrupted: bool) -> SpeechEnded:
        utterance = self._unfinished.popleft()
        seconds = utterance.sent / self._sample_rate
        return SpeechEnded(utterance.number, utterance.end_frame or next_frame, seconds, interrupted)
