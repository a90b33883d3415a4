"""A job from end to end: the pipeline's windows, encoded on a background thread as they finish."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from warmtalk.config.profile import Profile
from warmtalk.config.settings import take_paths
from warmtalk.dubbing.dub import DubEncoder
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.mp4 import check_video_output, mp4_writer
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.media.write.subtitles import srt_beside
from warmtalk.pipeline.core import Pipeline, Progress, Window, WindowState
from warmtalk.pipeline.dubbing import dub_windows
from warmtalk.request.files import StrPath
from warmtalk.request.inputs import Inputs
from warmtalk.request.model_record import ModelRecord, model_record
from warmtalk.request.prompts import store_prompts
from warmtalk.request.provenance import provenance
from warmtalk.weights.origin import stand_in_notice

log = logging.getLogger(__name__)

MAX_PENDING_WINDOWS = 3  # not yet encoded, before the pipeline is made to wait: each is 80 MB


def generate(
    pipeline: Pipeline,
    inputs: Inputs,
    output: StrPath,
    on_progress: Callable[[Progress], None] = lambda _: None,
    *,
    overwrite: bool = False,
) -> list[dict[str, float]]:
    """Write the video to `output`, which appears only when it is whole. Returns each window's seconds by stage.

    Several takes of talk.mp4 are written to talk-1.mp4, talk-2.mp4 and so on. Only with `overwrite` is a file
    replaced that warmtalk did not make, or that has been edited since.
    """
    takes = dict(zip(take_paths(Path(output), inputs.settings.takes), inputs.takes(), strict=True))
    for path in takes:
        check_video_output(path, inputs.files, overwrite=overwrite, subtitles=inputs.settings.subtitles)
    folder = pipeline.profile.paths.prompts
    try:
        store_prompts(inputs.settings, folder)
    except OSError as error:
        log.warning("The prompts cannot be kept in %s (%s), so a retake will ask for them.", folder, error.strerror)
    seconds = []
    for path, take in takes.items():
        seconds += _generate_take(pipeline, take, path, on_progress, overwrite)
    return seconds


def _generate_take(
    pipeline: Pipeline, inputs: Inputs, output: Path, on_progress: Callable[[Progress], None], overwrite: bool
) -> list[dict[str, float]]:
    seconds: list[dict[str, float]] = []

    def on_fragment(window: Window, fragment: bytes, _: float) -> None:
        append(fragment)
        seconds.append(window.seconds)

    encoder = fragment_encoder(inputs, pipeline.profile, model=pipeline.model_record)
    with (
        srt_beside(output, overwrite=overwrite),
        mp4_writer(output, *inputs.video_length, overwrite=overwrite, subtitles=inputs.subtitles) as append,
    ):
        encode_windows(fragment_windows(pipeline, inputs, None, on_progress), encoder, on_fragment)
    return seconds


def fragment_windows(
    pipeline: Pipeline, inputs: Inputs, resume: WindowState | None, on_progress: Callable[[Progress], None]
) -> Iterator[Window]:
    """One window for each fragment of the video."""
    if inputs.dub:
        return dub_windows(pipeline, inputs, resume, on_progress)
    return pipeline.windows(inputs, resume, on_progress)


def fragment_encoder(
    inputs: Inputs,
    profile: Profile,
    windows_done: int = 0,
    after_audio_block: Callable[[], None] = lambda: None,
    *,
    model: ModelRecord | None = None,
) -> FragmentEncoder | DubEncoder:
    """`model` is what was loaded. By default it is what the profile's files are now."""
    settings, record = inputs.settings, provenance(inputs, model or model_record(profile))
    if dub := inputs.dub:
        soundtrack = dub.soundtrack(inputs.recordings, inputs.music, after_audio_block)
        tags = stand_in_notice(profile), record
        return DubEncoder(dub, dub.clip_encoder(soundtrack, settings.crf, *tags, windows_done), windows_done)
    window_spec = inputs.planned_windows()[windows_done]
    in_turn = settings.speaking == "in-turn"
    soundtrack = Soundtrack(inputs.recordings, inputs.frames, in_turn, after_audio_block, music=inputs.music)
    return FragmentEncoder(
        settings.video_size,
        soundtrack,
        settings.crf,
        stand_in_notice(profile),
        first_frame=window_spec.start + window_spec.new.start if windows_done else 0,
        provenance=record,
        crop=inputs.crop,
        kept=inputs.kept,
    )


def encode_windows(
    windows: Iterable[Window],
    encoder: FragmentEncoder | DubEncoder,
    on_fragment: Callable[[Window, bytes, float], None],
) -> None:
    """Draw `windows` on this thread, and encode them on another, so that the GPU does not wait for x264.

    That thread calls `on_fragment(window, fragment, seconds spent encoding)` in order. If `windows` raises, the windows
    before are still delivered. If encoding or delivery raises, no later one is.
    """

    def encode(window: Window, previous: Future[None] | None) -> None:
        if previous:
            previous.result()
        start = time.perf_counter()
        fragment = encoder.encode(window.frames, last=window.window_state is None)
        on_fragment(window, fragment, time.perf_counter() - start)

    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "warmtalk-encoder") as executor:
        for window in windows:
            pending.append(executor.submit(encode, window, pending[-1] if pending else None))
            while pending and (pending[0].done() or len(pending) > MAX_PENDING_WINDOWS):
                pending.popleft().result()
        for future in pending:
            future.result()
