"""The one check of a request: the order of its steps, and those about the picture, its size and its length.

Each error names the field that it is about.
"""

import re
from dataclasses import replace

from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.residency import Workload
from warmtalk.config.settings import FPS, ResolvedSettings, Settings, format_settings
from warmtalk.config.windows import plan_windows, prompt_of
from warmtalk.dubbing.plan import plan_dub
from warmtalk.dubbing.speakers import aim_at_faces
from warmtalk.dubbing.tracking import track_face
from warmtalk.errors import InputError
from warmtalk.media.read.framing import framing_notes, output_crop
from warmtalk.media.read.masks import check_boxes_are_shown, speaker_boxes, token_masks
from warmtalk.media.read.recording import read_recording
from warmtalk.media.read.source import check_not_blank, length_notes, read_source
from warmtalk.request.checked import Capacity, CheckedRequest, Readers
from warmtalk.request.continuation import check_kept_part, read_earlier_video
from warmtalk.request.face_region import find_face_track
from warmtalk.request.request import Request
from warmtalk.request.sound import check_speakers, read_recordings
from warmtalk.request.speak import source_timecode
from warmtalk.request.words import check_cue_times, check_words, read_subtitles_and_notes


def validate(request: Request, profile: Profile, capacity: Capacity, draft: Readers | None = None) -> CheckedRequest:
    """Read the files and check everything. It stops at the first step that finds a problem, so a refusal is quick.

    A form that is still being filled passes `draft`, readers that cache. It may lack inputs, and every step is run.
    """
    profile = replace(profile, first_window=None) if request.live else profile
    readers = draft or Readers(read_source, read_recording, track_face)
    check = CheckedRequest(request, profile, capacity, readers, request.settings)
    _read_source(check)
    read_earlier_video(check)
    if not draft:
        check.problems += request.missing_inputs()
    for step in _STEPS:
        if draft or not check.problems:
            step(check)
    return check


def resolve_settings(settings: Settings, profile: Profile, picture: Size) -> ResolvedSettings:
    """`Settings.resolved`, except that a clash with a default is blamed on the setting that the user gave."""
    try:
        return settings.resolved(profile, picture)
    except InputError as error:
        if error.field not in (given := format_settings(settings)):
            error.field = next((name for name in re.findall(r"\w+", str(error)) if name in given), error.field)
        raise


def _read_source(check: CheckedRequest) -> None:
    files, name, model = check.request.files, check.request.name, check.profile.model_spec
    if "source" in files:
        with check.about("source"):
            check.source = check.read.source(files["source"], check.profile.limits, name("source"))
            check.timecode = source_timecode(check.request)
            if not check.source.still and check.request.live:
                raise InputError(f"{name('source')} is a video, and a live session needs a still picture.")
            if not check.source.still and not model.dubs:
                raise InputError(f"{name('source')} is a video, and {model.name} cannot dub.")
            if check.asked.region == "face" and not (model.dubs or check.request.live):
                raise InputError(f"region face is dubbing, and {model.name} cannot dub.", "region")
            check.note("source", *check_not_blank(check.source, name("source")))
    if check.source and check.source.still:
        message = "keep_motion has no effect on a still picture: it keeps the motion of a video that is dubbed."
        check.refuse("keep_motion", check.asked.keep_motion, message)


def _check_live(check: CheckedRequest) -> None:
    if not check.request.live:
        return
    settings, unsupported = check.asked, "is not supported in a live session, which is one take of one speaker."
    check.refuse("takes", settings.takes > 1, f"takes {unsupported}")
    check.refuse("boxes", settings.boxes, f"boxes {unsupported}")
    check.refuse("region", settings.region == "face", "region face is not supported in a live session.")
    check.refuse("split_channels", settings.split_channels, f"split_channels {unsupported}")
    check.refuse("subtitles", settings.subtitles, "subtitles are not supported in a live session.")
    differs = settings.first_window not in (None, settings.window or check.profile.window)
    check.refuse("first_window", differs, "first_window has no effect in a live session, whose windows are alike.")


def _frame_source(check: CheckedRequest) -> None:
    source = check.source
    with check.about(None):
        settings = resolve_settings(check.asked, check.profile, source.size if source else Size(1, 1))
        if not source:
            return
        # Settings that were resolved before, such as a queued job's, must give the same crop on every machine.
        if settings.region == "frame" and not isinstance(check.request.settings, ResolvedSettings):
            may_move = not check.earlier  # a video that is continued has its crop already
            settings, notes = aim_at_faces(source, settings, check.profile, check.speakers, may_move)
            check.notes += notes
        check.settings, size = settings, Size.parse(settings.size)
        check.crop = output_crop(source.size, size, settings.video_size, settings.focus_point)
        check.note("source", *source.notes)
        if settings.region == "frame":
            check.note("source", *framing_notes(source.size, size, settings.focus_point, settings.video_size))
        if check.capacity.fixed_shapes:
            check.capacity.fixed_shapes.require(settings, check.speakers)
        if check.speakers == 2:
            with check.about("boxes"):
                check.boxes = speaker_boxes(settings.boxes, source.size)
                check.masks = token_masks(check.boxes, source.size, size, settings.focus_point)
                crops = source.size, size, settings.video_size, settings.focus_point
                check.note("boxes", *check_boxes_are_shown(check.boxes, *crops, are_default=not settings.boxes))


def _plan_windows(check: CheckedRequest) -> None:
    """What depends on the length. A text's is checked again once it has been spoken."""
    settings, is_estimate = check.settings, bool(check.request.unspoken_text)
    if not (check.source and settings):
        return
    frames = max(check.frames, check.kept_frames + 1)
    check.windows = plan_windows(frames, settings, check.profile.model_spec.streams_audio, check.kept_frames)
    if check.track:
        track = check.track.held(frames) if check.source.still else check.track
        check.dub = plan_dub(track, settings, check.kept_frames, getattr(check.earlier, "keyframe_times", []))
        check.windows = check.dub.windows
    if is_estimate or not check.frames:
        return

    length, used = check.frames / FPS, {prompt_of(window_spec, settings) for window_spec in check.windows}
    for seconds, text in settings.timed_prompts:
        is_late = seconds >= length and not check.inherits_timed_prompts
        check.refuse("prompt_at", is_late, f"prompt_at {seconds:g} s is past the end, at {length:g} s.")
        if text not in used:
            check.note("prompt_at", f"The prompt at {seconds:g} s is not used, because no new window starts in time.")
    if settings.region == "frame":
        check.note("source", *length_notes(check.source, check.frames))
    if (sound := check.soundtrack) and abs(sound.frames - check.frames) > FPS / 2:
        fitted = "cut" if sound.frames > check.frames else "padded with silence"
        check.note("soundtrack", f"{sound.name} lasts {sound.frames / FPS:.1f} s, and is {fitted} to {length:.1f} s.")


def _check_room(check: CheckedRequest) -> None:
    """With no `memory`, as before a server's worker has loaded, a job that cannot fit is refused as it starts."""
    most = check.capacity.max_takes or check.asked.takes
    check.refuse("takes", check.asked.takes > most, f"takes must be at most {most}, the length of the queue.")
    if check.capacity.memory and check.settings:
        with check.about("size"):
            workload = Workload.of_job(check.settings, check.frames, check.speakers)
            check.capacity.memory.residency(workload)


# In order: what needs no audio comes first, since an hour of that takes many seconds to read.
_STEPS = (
    *(_check_live, check_speakers, check_words, check_cue_times, _frame_source),
    *(read_recordings, read_subtitles_and_notes, find_face_track, check_kept_part, _plan_windows, _check_room),
)
