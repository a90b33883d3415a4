"""The checks of a request for `region` face, whose video has the source's size, frame times and length."""

from warmtalk.config.geometry import Box, Size
from warmtalk.config.settings import SAMPLE_RATE, Settings
from warmtalk.dubbing.detector import detector_for
from warmtalk.dubbing.dub import Dub
from warmtalk.dubbing.framing import FaceFraming
from warmtalk.dubbing.plan import model_length
from warmtalk.dubbing.track import FaceTrack
from warmtalk.errors import InputError
from warmtalk.media.read.clip import VideoClip, open_clip
from warmtalk.media.read.video import VideoFile
from warmtalk.request.checked import CheckedRequest
from warmtalk.speech.cues import is_timed

_MIN_BOX_SIDE = 8  # pixels
_PADDING_SECONDS = 0.08  # by which a codec may make a sound outlast its picture


def find_face_track(check: CheckedRequest) -> None:
    """That reads the whole video, so what can be refused without it comes first."""
    source, settings = check.source, check.settings
    if not (source and settings and settings.region == "face"):
        return
    with check.about("source"):
        if source.seconds is not None:
            _check_length(check, source.seconds)
        check.track = check.request.track or _track_face(check, settings, source.size)
        check.frames = check.frames if source.still else model_length(check.track.clock)
        check.note("source", *check.track.notes)


def open_dub(check: CheckedRequest) -> Dub:
    assert check.source and check.settings and check.dub
    clip = open_clip(check.source, check.request.name("source"))
    earlier = VideoClip(check.earlier) if isinstance(check.earlier, VideoFile) else None
    framing = FaceFraming(clip, check.dub.track, Size.parse(check.settings.size).width)
    return Dub(framing, check.dub, check.settings.color_correction, earlier)


def _track_face(check: CheckedRequest, settings: Settings, size: Size) -> FaceTrack:
    box = next(iter(Box.parse_all(settings.boxes)), None)
    if box and (box.right > size.width or box.bottom > size.height):
        raise InputError(f"The box ({settings.boxes}) reaches outside the {size} picture.", "boxes")
    if box and min(box.size) < _MIN_BOX_SIDE:
        raise InputError(f"The box ({settings.boxes}) is too small for a face: give its corners in pixels.", "boxes")
    detect = None if box else detector_for(check.profile)
    if not (box or detect):
        raise InputError(
            "There is no face detector here: fetch it with `warmtalk restore`, name its file as face_detector, "
            "or give the face's place as boxes.",
            "region",
        )
    focus = settings.focus_point if settings.focus else None
    path, name = check.request.files["source"], check.request.name("source")
    return check.read.track(path, check.profile.limits, name, detect=detect, focus=focus, box=box)


def _check_length(check: CheckedRequest, seconds: float) -> None:
    """Refuse speech that goes on after the video's `seconds`, and note if the audio is padded or cut."""
    name, minutes = check.request.name("source"), check.profile.limits.audio_minutes
    if seconds > 60 * minutes + 1:
        raise InputError(f"{name} is too long: the limit is {minutes:g} minutes.")
    if not check.speech:
        return
    voice = check.speech[0]
    lasts, ends = len(voice.speech) / SAMPLE_RATE, (len(voice.speech) - voice.silent_tail) / SAMPLE_RATE
    if ends > seconds + _PADDING_SECONDS:
        late_cues = [f" {text}" for about, text in check.notes if about == "text" and is_timed(check.request.text)]
        raise InputError(
            f"The speech in {voice.name} lasts {ends:.2f} s, and {name} only {seconds:.2f} s. "
            f"A dub keeps the video's length, so shorten the speech.{''.join(late_cues)}",
            "audio",
        )
    if abs(lasts - seconds) >= 0.5:
        fitted = "it is padded with silence" if lasts < seconds else "the silence at its end is cut"
        check.note("audio", f"The audio lasts {lasts:.1f} s and the video {seconds:.1f} s, so {fitted}.")
