"""The source with the crop and the mask drawn on it, to check before any GPU time is paid for."""

from collections.abc import Callable, Sequence
from pathlib import Path

import av
import numpy as np

from warmtalk.config.script import Cue
from warmtalk.dubbing.dub import Dub
from warmtalk.dubbing.framing import FaceFraming
from warmtalk.dubbing.mask import mask_alpha
from warmtalk.media.planes import copy_frame
from warmtalk.media.read.clip import LazyFrame
from warmtalk.media.read.recording import Recording
from warmtalk.media.write.mp4 import mp4_writer
from warmtalk.media.write.subtitles import srt_beside
from warmtalk.system.prefetch import map_ahead, thread_count

_GREEN = np.array([[(0, 255, 80)]], np.uint8)
_MASK_OPACITY = 0.4


def write_preview(
    dub: Dub,
    recordings: Sequence[Recording],
    crf: int,
    output: Path,
    on_progress: Callable[[float], None],
    overwrite: bool = False,
    *,
    music: Recording | None = None,
    subtitles: Sequence[Cue] = (),
) -> None:
    """It has no record of a request, so that nothing can take it for the dub itself."""
    read, clock = dub.reader(), dub.plan.track.clock
    encoder = dub.clip_encoder(dub.soundtrack(recordings, music), crf, "This is a preview of a dub.")

    def draw(item: tuple[int, LazyFrame, bool]) -> av.VideoFrame:
        index, source, is_dubbed = item
        frame = copy_frame(source())
        if is_dubbed:
            _draw(dub.framing, frame, index)
        return frame

    with (
        srt_beside(output, overwrite=overwrite),
        mp4_writer(output, clock.frames, clock.seconds, overwrite=overwrite, subtitles=subtitles) as append,
    ):
        for plan in dub.plan.fragments:
            sources = ((index, read(index), bool(plan.windows)) for index in plan.frames)
            append(encoder.encode_frames(map_ahead(draw, sources, thread_count(6)), len(plan.frames)))
            on_progress(plan.frames.stop / clock.frames)


def _draw(framing: FaceFraming, frame: av.VideoFrame, index: int) -> None:
    left, top, right, bottom = box = framing.box(index)
    line = max(2, max(framing.track.size) / 400)
    for (plane, x, y), green in zip(framing.planes(frame), framing.clip.coding.to_yuv(_GREEN).ravel(), strict=True):
        target, _, columns, rows = framing.part(plane, x, y, box)
        inset = np.minimum(np.minimum(columns - left, right - columns), np.minimum(rows - top, bottom - rows)[:, None])
        alpha = np.where(inset < line, 1, _MASK_OPACITY * mask_alpha(framing.track.faces[index], columns, rows))
        target[:] = np.rint(target + alpha * (green - target))
