"""The one check of a request. Each error names the field that it is about."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from warmtalk.config.geometry import Box, Size
from warmtalk.config.profile import Profile
from warmtalk.config.residency import Workload
from warmtalk.config.script import Cue, dialogue_turns
from warmtalk.config.settings import (
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    ResolvedSettings,
    Settings,
    format_settings,
    override_settings,
)
from warmtalk.config.windows import plan_windows, prompt_of
from warmtalk.errors import InputError
from warmtalk.request.checked import Capacity, CheckedRequest, Readers
from warmtalk.request.continuation import count_kept_frames, inherited_settings
from warmtalk.request.files import FILES, SILENCE
from warmtalk.request.request import Request
from warmtalk.request.script import refuse_file_name
from warmtalk.speech import check_text, estimate_seconds
from warmtalk.speech.cues import is_timed, read_timed_script
from warmtalk.speech.wav import read_transcript

if TYPE_CHECKING:
    from warmtalk.media.read.source import Source


def validate(request: Request, profile: Profile, capacity: Capacity, draft: Readers | None = None) -> CheckedRequest:
    """Read the files and check everything. It stops at the first step that finds a problem, so a refusal is quick.

    A form that is still being filled passes `draft`, readers that cache. It may lack inputs, and every step is run.
    """
    # Not at the top, so that the pipeline can be imported, and benchmarked, where there are no media libraries.
    from warmtalk.dubbing.tracking import track_face
    from warmtalk.media.read.recording import read_recording
    from warmtalk.media.read.source import read_source

    profile = replace(profile, first_window=None) if request.live else profile
    readers = draft or Readers(read_source, read_recording, track_face)
    check = _Check(request, profile, capacity, readers, request.settings)
    check.pictures()
    if not draft:
        check.found.problems += request.missing_inputs()
    steps = check.live, check.speakers, check.text, check.cues, check.framing, check.recordings, check.transcript
    for step in (*steps, check.faces, check.timeline, check.room):
        if draft or not check.found.problems:
            step()
    return check.found


def resolve_settings(settings: Settings, profile: Profile, picture: Size) -> ResolvedSettings:
    """`Settings.resolved`, except that a clash with a default is blamed on the setting that the user gave."""
    try:
        return settings.resolved(profile, picture)
    except InputError as error:
        if error.field not in (given := format_settings(settings)):
            error.field = next((name for name in re.findall(r"\w+", str(error)) if name in given), error.field)
        raise


@dataclass
class _Check:
    request: Request
    profile: Profile
    capacity: Capacity
    read: Readers
    settings: Settings  # the request's, with what it inherits from a video that it continues
    found: CheckedRequest = field(default_factory=CheckedRequest)
    speaker_count: int = 1
    has_own_prompts: bool = True

    @contextmanager
    def about(self, name: str | None) -> Iterator[None]:
        """An `InputError` within becomes a problem with the field `name`, unless it names a field already."""
        try:
            yield
        except InputError as error:
            error.field = error.field or name
            self.found.problems.append(error)

    def refuse(self, name: str, condition: object, message: str) -> None:
        if condition:
            self.found.problems.append(InputError(message, name))

    def note(self, name: str, *texts: str) -> None:
        self.found.notes += [(name, text) for text in texts]

    def pictures(self) -> None:
        from warmtalk.media.read.earlier_video import read_provenance
        from warmtalk.media.read.source import check_not_blank
        from warmtalk.media.read.video import VideoFile
        from warmtalk.request.face_region import check_continues

        found, files, name, model = self.found, self.request.files, self.request.name, self.profile.model_spec
        if "source" in files:
            with self.about("source"):
                found.source = self.read.source(files["source"], self.profile.limits, name("source"))
                if not found.source.still and self.request.live:
                    raise InputError(f"{name('source')} is a video, and a live session needs a still picture.")
                if not found.source.still and not model.dubs:
                    raise InputError(f"{name('source')} is a video, and {model.name} cannot dub.")
                if self.settings.region == "face" and not (model.dubs or self.request.live):
                    raise InputError(f"region face is dubbing, and {model.name} cannot dub.", "region")
                self.note("source", *check_not_blank(found.source, name("source")))
        if found.source and found.source.still:
            message = "keep_motion has no effect on a still picture: it keeps the motion of a video that is dubbed."
            self.refuse("keep_motion", self.settings.keep_motion, message)
        if "continue_from" not in files:
            self.refuse("at", self.settings.at is not None, "at has no effect without a video to continue from.")
            return
        with self.about("continue_from"):
            earlier = self.read.source(files["continue_from"], self.profile.limits, name("continue_from"))
            if earlier.still:
                raise InputError(f"{name('continue_from')} is a picture, and only a video can be continued.")
            record, is_draft = read_provenance(files["continue_from"]), not isinstance(earlier, VideoFile)
            source = files["source"] if found.source and not is_draft else None  # hashing it takes too long for a draft
            check_continues(record, name("continue_from"), self.settings.region, source)
            found.earlier = earlier
            inherited, notes = inherited_settings(
                self.settings, earlier.size, record, name("continue_from"), self.profile
            )
            self.settings, self.has_own_prompts = (
                override_settings(self.settings, inherited),
                "prompt_at" not in inherited,
            )
            found.notes += notes

    def live(self) -> None:
        if not self.request.live:
            return
        settings, unsupported = self.settings, "is not supported in a live session, which is one take of one speaker."
        self.refuse("takes", settings.takes > 1, f"takes {unsupported}")
        self.refuse("boxes", settings.boxes, f"boxes {unsupported}")
        self.refuse("region", settings.region == "face", "region face is not supported in a live session.")
        self.refuse("split_channels", settings.split_channels, f"split_channels {unsupported}")
        self.refuse("subtitles", settings.subtitles, "subtitles are not supported in a live session.")
        differs = settings.first_window not in (None, settings.window or self.profile.window)
        self.refuse("first_window", differs, "first_window has no effect in a live session, whose windows are alike.")

    def speakers(self) -> None:
        request, settings, has_second = self.request, self.settings, "second_audio" in self.request.files
        is_dialogue, two_voices, boxes = False, has_second, Box.parse_all(settings.boxes)
        with self.about("text"):
            is_dialogue, two_voices = bool(dialogue_turns(request.unspoken_text)), request.has_two_voices
        if settings.region == "face":
            message = "region face takes one speaker: dub one face and then the other, choosing each with focus."
            self.refuse("region", two_voices, message)
            boxes = []  # its box is the face's
        elif two_voices or boxes:
            self.speaker_count = 2
            cause = "second_audio" if has_second else "boxes" if boxes else "text" if is_dialogue else "split_channels"
            with self.about(cause):
                self.profile.model_spec.check_two_speakers(cause)
                if not self.capacity.two_speakers:
                    subject = "A second speaker" if two_voices else "A box around a speaker"
                    raise InputError(f"{subject} needs an adapter, which `{_restore_command(self.profile)}` adds.")
        no_second = "has no effect without a second speaker's audio."
        self.refuse("speaking", settings.speaking and not has_second, f"speaking {no_second}")
        self.refuse("boxes", len(boxes) == 2 and not two_voices, f"The second of the boxes {no_second}")
        self.refuse("boxes", len(boxes) == 1 and two_voices, "boxes must have one box for each of the two speakers.")
        self.refuse("second_audio", has_second and is_dialogue, "A dialogue has two speakers already.")
        self.refuse(
            "split_channels",
            settings.split_channels and (has_second or request.unspoken_text),
            "split_channels takes both speakers from one recording, so it goes with no text and no second recording.",
        )

    def text(self) -> None:
        request, text, voice = self.request, self.request.unspoken_text, self.capacity.voice
        self.refuse("text", text and "audio" in request.files, "Give audio or text, not both.")
        with self.about("text"):
            refuse_file_name(text)
        if not (request.text or request.live):
            self.refuse("voice", self.settings.voice, "voice has no effect without a text to speak.")
        elif voice:
            with self.about("text"):
                voices = voice.choose(self.settings.voice, request.text)
                if text:
                    self.note("text", *check_text(text, *voices))

    def cues(self) -> None:
        """A mistyped hour would otherwise be found only after its silence had been written."""
        if not is_timed(text := self.request.unspoken_text):
            return
        with self.about("text"):
            script, source, minutes = read_timed_script(text), self.found.source, self.profile.limits.audio_minutes
            if late := next((cue for cue in script.cues if cue.shown.end > 60 * minutes), None):
                raise InputError(f"The subtitles' {script.label(late)} ends past the limit of {minutes:g} minutes.")
            if source and source.seconds and self.settings.region == "face":
                seconds = source.seconds
                if late := next((cue for cue in script.cues if cue.turns and cue.shown.start >= seconds), None):
                    raise InputError(
                        f"The subtitles' {script.label(late)} starts after the end of {self.request.name('source')}, "
                        f"which lasts {seconds:.2f} s."
                    )

    def framing(self) -> None:
        from warmtalk.media.read.framing import framing_notes, output_crop
        from warmtalk.media.read.masks import check_boxes_are_shown, speaker_boxes, token_masks

        found, source = self.found, self.found.source
        with self.about(None):
            settings = resolve_settings(self.settings, self.profile, source.size if source else Size(1, 1))
            if not source:
                return
            if settings.region == "frame":
                settings = self._aim_at_faces(source, settings)
            found.settings, size = settings, Size.parse(settings.size)
            found.crop = output_crop(source.size, size, settings.video_size, settings.focus_point)
            self.note("source", *source.notes)
            if settings.region == "frame":
                self.note("source", *framing_notes(source.size, size, settings.focus_point, settings.video_size))
            if self.capacity.fixed_shapes:
                self.capacity.fixed_shapes.require(settings, self.speaker_count)
            if self.speaker_count == 2:
                with self.about("boxes"):
                    found.boxes = speaker_boxes(settings.boxes, source.size)
                    found.masks = token_masks(found.boxes, source.size, size, settings.focus_point)
                    crops = source.size, size, settings.video_size, settings.focus_point
                    self.note("boxes", *check_boxes_are_shown(found.boxes, *crops, are_default=not settings.boxes))

    def _aim_at_faces(self, source: Source, settings: ResolvedSettings) -> ResolvedSettings:
        """Settings that were resolved before, such as a queued job's, must give the same crop on every machine."""
        from warmtalk.dubbing.speakers import aim_at_faces

        if isinstance(self.request.settings, ResolvedSettings):
            return settings
        may_move = not self.found.earlier  # a video that is continued has its crop already
        settings, notes = aim_at_faces(source, settings, self.profile, self.speaker_count, may_move)
        self.found.notes += notes
        return settings

    def recordings(self) -> None:
        found, request, limits = self.found, self.request, self.profile.limits
        read = partial(self.read.recording, normalize=not self.profile.model_spec.streams_audio)
        for role in [role for role in FILES if role in request.files and FILES[role].kind == "audio"]:
            with self.about(role):
                path, name = request.files[role], request.name(role)
                found.recordings[role] = recording = read(path, limits, name, is_speech=role != "music")
                if role == "music":  # only its level and length are needed until it is mixed
                    found.recordings[role] = recording.without_samples()
                if path != SILENCE:
                    self.note(role, *recording.notes)
                if role == "audio" and self.settings.split_channels:
                    if (count := len(recording.channels)) != 2:
                        message = f"split_channels needs two channels, and {name} has {count}."
                        raise InputError(message, "split_channels")
                    found.soundtrack = recording
                    found.speech += [read(path, limits, name, channel=channel) for channel in (0, 1)]
                elif role in ("audio", "second_audio"):
                    found.speech.append(recording)
        found.soundtrack = found.recordings.get("soundtrack", found.soundtrack)
        with self.about("source"):
            self._sync_own_sound()

        text_samples = round(estimate_seconds(request.unspoken_text) * SAMPLE_RATE)
        samples = [text_samples, *(len(each.speech) for each in found.speech)]
        found.frames = (sum(samples) if self.settings.speaking == "in-turn" else max(samples)) // SAMPLES_PER_FRAME
        self.refuse(
            "second_audio",
            len(found.speech) > 1 and found.frames / FPS > 60 * limits.audio_minutes + 1,
            f"{' and '.join(each.name for each in found.speech)} are too long in turn: "
            f"the limit is {limits.audio_minutes:g} minutes of audio.",
        )

    def _sync_own_sound(self) -> None:
        """The recordings wait together, since vocals that were taken from a video's sound must stay in time with it."""
        from warmtalk.media.read.sync import sync_own_sound

        found, in_turn = self.found, self.settings.speaking == "in-turn"
        if not found.source:
            return
        at_start, later = (found.speech[:1], found.speech[1:]) if in_turn else (found.speech, [])
        recordings = [*at_start, *filter(None, [found.soundtrack])]
        path = self.request.files["source"]
        source, delay, notes = sync_own_sound(found.source, path, recordings, self.profile.limits)
        if self.settings.region == "face" and source.seconds != found.source.seconds:
            raise InputError(
                f"The sound of {self.request.name('source')} starts before its picture, whose times region face "
                "keeps: give the audio as a file of its own, which starts with the picture."
            )
        found.source = source
        found.speech = [each.delayed(delay) for each in at_start] + later
        found.soundtrack = found.soundtrack and found.soundtrack.delayed(delay)
        self.note("source", *notes)

    def transcript(self) -> None:
        """What a recording that we spoke says of itself: its notes, and its subtitles."""
        found, request, is_wanted = self.found, self.request, self.settings.subtitles
        if request.live or not (found.speech and (request.text or is_wanted)):
            return
        transcript, delay = read_transcript(found.speech[0].path), found.speech[0].delay / SAMPLE_RATE
        self.note("text", *transcript.notes)
        if not is_wanted:
            return
        found.subtitles = [Cue(start + delay, end + delay, text) for start, end, text in transcript.subtitles]
        if request.text:
            message = "The text was spoken without the times that subtitles need: give it again, to be spoken anew."
        else:
            message = "subtitles need a text or a script to speak: a recording is not transcribed."
        self.refuse("subtitles", not found.subtitles, message)

    def faces(self) -> None:
        """For region face. Finding the track reads the whole video, so what can be refused without it comes first."""
        from warmtalk.dubbing.plan import model_length
        from warmtalk.request.face_region import check_length, find_track

        found, source = self.found, self.found.source
        if not (source and found.settings and found.settings.region == "face"):
            return
        with self.about("source"):
            if source.seconds is not None:
                name = self.request.name("source")
                try:
                    self.note("audio", *check_length(source.seconds, name, found.speech, self.profile.limits))
                except InputError as error:  # with the notes that say which cues are to blame
                    notes = [text for about, text in found.notes if about == "text" and is_timed(self.request.text)]
                    raise InputError(" ".join([str(error), *notes]), error.field) from error
            found.track = find_track(self.request, found.settings, source, self.profile, self.read.track)
            found.frames = found.frames if source.still else model_length(found.track.clock)
            self.note("source", *found.track.notes)

    def timeline(self) -> None:
        """What depends on the length. A text's is checked again once it has been spoken."""
        from warmtalk.dubbing.plan import plan_dub
        from warmtalk.media.read.kept_speech import HOW_TO_EXTEND
        from warmtalk.media.read.source import length_notes

        found, settings, is_estimate = self.found, self.found.settings, bool(self.request.unspoken_text)
        if not (found.source and settings):
            return
        if found.earlier:
            name = self.request.name("continue_from")
            with self.about("continue_from" if settings.at is None else "at"):
                found.kept_frames = count_kept_frames(found.earlier, name, settings)
                if not is_estimate and 0 < found.frames <= found.kept_frames:
                    raise InputError(
                        f"Nothing is left to make: {found.kept_frames / FPS:g} s of {name} are kept, and the audio "
                        f"ends at {found.frames / FPS:g} s. {HOW_TO_EXTEND}"
                    )
                if not is_estimate and found.speech:
                    self._continue_sound(found.earlier)
        frames = max(found.frames, found.kept_frames + 1)
        found.windows = plan_windows(frames, settings, self.profile.model_spec.streams_audio, found.kept_frames)
        if found.track:
            track = found.track.held(frames) if found.source.still else found.track
            found.dub = plan_dub(track, settings, found.kept_frames, getattr(found.earlier, "keyframe_times", []))
            found.windows = found.dub.windows
        if is_estimate or not found.frames:
            return

        length, used = found.frames / FPS, {prompt_of(window_spec, settings) for window_spec in found.windows}
        for seconds, text in settings.timed_prompts:
            is_late = seconds >= length and self.has_own_prompts
            self.refuse("prompt_at", is_late, f"prompt_at {seconds:g} s is past the end, at {length:g} s.")
            if text not in used:
                self.note(
                    "prompt_at", f"The prompt at {seconds:g} s is not used, because no new window starts in time."
                )
        if settings.region == "frame":
            self.note("source", *length_notes(found.source, found.frames))
        if (sound := found.soundtrack) and abs(sound.frames - found.frames) > FPS / 2:
            fitted = "cut" if sound.frames > found.frames else "padded with silence"
            self.note(
                "soundtrack", f"{sound.name} lasts {sound.frames / FPS:.1f} s, and is {fitted} to {length:.1f} s."
            )

    def _continue_sound(self, earlier: Source) -> None:
        """The kept part must keep its speech, and whatever was mixed with that."""
        from warmtalk.media.read.earlier_video import read_provenance
        from warmtalk.media.read.kept_speech import check_kept_speech
        from warmtalk.media.read.recording import place_speakers
        from warmtalk.media.read.video import VideoFile
        from warmtalk.request.earlier_sound import inherited_sound

        if not isinstance(earlier, VideoFile):  # a draft's readers keep neither frames nor samples
            return
        found = self.found
        waveforms = place_speakers([each.speech for each in found.speech], self.settings.speaking == "in-turn")
        sound = self.read.recording(earlier.path, self.profile.limits, earlier.name) if earlier.has_sound else None
        notes = check_kept_speech(
            earlier, sound, found.kept_frames, waveforms, found.soundtrack, bool(self.request.text)
        )
        self.note("continue_from", *notes)
        is_long_enough = sound is not None and sound.frames >= found.frames - 1
        found.inherited = inherited_sound(read_provenance(earlier.path), self.request, waveforms, is_long_enough)
        if found.inherited:
            found.soundtrack = sound

    def room(self) -> None:
        """With no `memory`, as before a server's worker has loaded, a job that cannot fit is refused as it starts."""
        most = self.capacity.max_takes or self.settings.takes
        self.refuse("takes", self.settings.takes > most, f"takes must be at most {most}, the length of the queue.")
        if self.capacity.memory and self.found.settings:
            with self.about("size"):
                workload = Workload.of_job(self.found.settings, self.found.frames, self.speaker_count)
                self.capacity.memory.residency(workload)


def _restore_command(profile: Profile) -> str:
    stand_in = " --tiny" if profile.tiny else " --stand-in" if profile.stand_in else ""
    return f"warmtalk restore --two-speakers{stand_in}"
