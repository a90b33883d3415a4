"""The two sides of the model in a dub: the crops that it is given, and the source's frames with its faces in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any

import av
import numpy as np

from warmtalk.config.windows import WindowSpec
from warmtalk.dubbing.framing import FaceFraming
from warmtalk.dubbing.plan import DubPlan, FragmentPlan
from warmtalk.media.footage import Pixels, SourceWindow, read_ahead
from warmtalk.media.planes import copy_frame
from warmtalk.media.read.clip import LazyFrame, StillClip, VideoClip
from warmtalk.media.read.recording import Recording
from warmtalk.media.write.clip_encoder import ClipEncoder
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.system.prefetch import map_ahead, thread_count

_THREADS = 3  # for cropping, and again for blending. Each competes for the GIL with the pipeline


@dataclass(frozen=True, eq=False)
class Dub:
    framing: FaceFraming
    plan: DubPlan
    color_match: float
    earlier: VideoClip | None = None  # the video that a retake continues
    may_read: Event = field(default_factory=Event, init=False)  # cropping and blending pause while it is clear

    def __post_init__(self) -> None:
        self.may_read.set()

    def footage(self, window_specs: Sequence[WindowSpec]) -> Iterator[SourceWindow]:
        """For the plan's windows, or for the last of them."""
        clock, read = self.framing.track.clock, self.reader()
        shots = [each.shot for each in self.plan.fragments for _ in each.windows][-len(window_specs) :]
        is_still = isinstance(self.framing.clip, StillClip)
        crops: dict[int, Pixels] = {}

        def crop(item: tuple[int, LazyFrame]) -> tuple[int, Pixels]:
            index, frame = item
            return index, self.framing.crop(frame(), index)

        def read_window(item: tuple[WindowSpec, range]) -> SourceWindow:
            nonlocal crops
            window_spec, shot = item
            indices = [clock.nearest(window_spec.start + offset, shot) for offset in range(window_spec.length)]
            wanted = [0] if is_still else indices  # the VAE holds a picture for less than it takes to encode a video
            crops = {index: crops[index] for index in wanted if index in crops}  # windows overlap
            frames = ((index, read(index)) for index in sorted(set(wanted) - crops.keys()))
            crops |= map_ahead(crop, frames, thread_count(_THREADS))
            pixels = np.stack([crops[index] for index in wanted])
            return SourceWindow(pixels[0], None, pixels, self.framing.latent_mask(indices))

        return read_ahead(read_window, list(zip(window_specs, shots, strict=True)))

    def soundtrack(
        self, recordings: Sequence[Recording], music: Recording | None, after_block: Callable[[], None] = lambda: None
    ) -> Soundtrack:
        """A picture lasts as long as its audio, and a video's audio as long as the video."""
        clock = self.plan.track.clock
        seconds = None if isinstance(self.framing.clip, StillClip) else clock.seconds
        return Soundtrack(recordings, clock.frames, after_block=after_block, seconds=seconds, music=music)

    def clip_encoder(
        self, soundtrack: Soundtrack, crf: int, comment: str, provenance: dict[str, Any] | None = None, first: int = 0
    ) -> ClipEncoder:
        """For the fragments from the `first` on."""
        stored, clock, start = self.framing.clip.format, self.plan.track.clock, self.plan.fragments[first].frames.start
        return ClipEncoder(stored, clock, soundtrack, crf, comment, start, provenance=provenance)

    def reader(self) -> Callable[[int], LazyFrame]:
        """The source's frames, or in a retake the earlier video's, as far as those are kept."""
        clock = self.framing.track.clock
        first_new = sum(len(each.frames) for each in self.plan.fragments if each.is_kept)
        source, earlier = self.framing.clip.reader(clock), self.earlier and self.earlier.reader(clock)

        def read(index: int) -> LazyFrame:
            self.may_read.wait()
            return earlier(index) if earlier and index < first_new else source(index)

        return read


class DubEncoder:
    """Takes the model's frames for each fragment in turn, from the `first` on, and gives the stream's next bytes."""

    def __init__(self, dub: Dub, encoder: ClipEncoder, first: int = 0) -> None:
        self._dub, self._encoder, self._plans, self._read = dub, encoder, iter(dub.plan.fragments[first:]), dub.reader()

    def encode(self, frames: np.ndarray, last: bool) -> bytes:
        plan, earlier = next(self._plans), self._dub.earlier
        if earlier and plan.is_kept and (copied := self._encoder.copy_frames(earlier.video, len(plan.frames))):
            return copied
        sources = ((index, self._read(index)) for index in plan.frames)
        blended = map_ahead(partial(self._blend, plan, frames), sources, thread_count(_THREADS))
        return self._encoder.encode_frames(blended, len(plan.frames))

    def _blend(self, plan: FragmentPlan, generated: np.ndarray, item: tuple[int, LazyFrame]) -> av.VideoFrame:
        index, source = item
        frame, framing = copy_frame(source()), self._dub.framing
        if plan.windows:
            window_spec, clock = plan.windows[-1], framing.track.clock
            model_frame = int(clock.model_frames[index])
            pixels = generated[model_frame - window_spec.start - window_spec.new.start]
            framing.paste(frame, index, pixels, clock.nearest(model_frame, plan.shot), self._dub.color_match)
        return frame
