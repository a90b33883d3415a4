"""A job from end to end: the pipeline's windows, encoded into an MP4 as they finish."""

from collections.abc import Callable
from pathlib import Path

from warmtalk.config.profile import Profile
from warmtalk.config.settings import Size
from warmtalk.media.write.mp4 import Mp4Writer, check_output
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.media.write.stream import Fragments
from warmtalk.pipeline.core import Pipeline, Progress
from warmtalk.pipeline.inputs import Inputs, StrPath


def generate(
    pipeline: Pipeline, inputs: Inputs, output: StrPath, on_progress: Callable[[Progress], None] = lambda _: None
) -> list[dict[str, float]]:
    """Write the video to `output`, which appears only when it is whole. Returns each window's seconds by stage."""
    seconds = []
    with open_video(Path(output), inputs, pipeline.profile) as video:
        for window in pipeline.windows(inputs, on_progress=on_progress):
            video.write(window.frames)
            seconds.append(window.seconds)
    return seconds


def open_video(path: Path, inputs: Inputs, profile: Profile) -> Mp4Writer:
    check_output(path, inputs.files)
    settings = inputs.settings
    in_turn, comment = settings.speaking == "in-turn", _comment(profile)
    return Mp4Writer(path, Size.parse(settings.size), inputs.recordings, inputs.frames, settings.crf, in_turn, comment)


def open_stream(inputs: Inputs, profile: Profile, done: int = 0) -> Fragments:
    """The video as a stream, of which `done` frames have been made already."""
    settings = inputs.settings
    soundtrack = Soundtrack(inputs.recordings, inputs.frames, settings.speaking == "in-turn")
    return Fragments(Size.parse(settings.size), soundtrack, inputs.frames, settings.crf, _comment(profile), done)


def _comment(profile: Profile) -> str:
    return "Made with stand-in weights, so it is coloured noise." if profile.tiny or profile.stand_in else ""
