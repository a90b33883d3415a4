"""The checks of who speaks, and of the request's recordings."""

from functools import partial

from warmtalk.config.geometry import Box
from warmtalk.config.script import dialogue_turns
from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.errors import InputError
from warmtalk.media.read.sync import sync_own_sound
from warmtalk.request.checked import CheckedRequest
from warmtalk.request.files import FILES, SILENCE
from warmtalk.speech import estimate_seconds


def check_speakers(check: CheckedRequest) -> None:
    request, settings, has_second = check.request, check.asked, "second_audio" in check.request.files
    is_dialogue, two_voices, boxes = False, has_second, Box.parse_all(settings.boxes)
    with check.about("text"):
        is_dialogue, two_voices = bool(dialogue_turns(request.unspoken_text)), request.has_two_voices
    if settings.region == "face":
        message = "region face takes one speaker: dub one face and then the other, choosing each with focus."
        check.refuse("region", two_voices, message)
        boxes = []  # its box is the face's
    elif two_voices or boxes:
        check.speakers = 2
        cause = "second_audio" if has_second else "boxes" if boxes else "text" if is_dialogue else "split_channels"
        with check.about(cause):
            check.profile.model_spec.check_two_speakers(cause)
            if not check.capacity.two_speakers:
                subject = "A second speaker" if two_voices else "A box around a speaker"
                stand_in = f" --{check.profile.weights_kind}" if check.profile.uses_stand_ins else ""
                raise InputError(f"{subject} needs an adapter, which `warmtalk restore --two-speakers{stand_in}` adds.")
    no_second = "has no effect without a second speaker's audio."
    check.refuse("speaking", settings.speaking and not has_second, f"speaking {no_second}")
    check.refuse("boxes", len(boxes) == 2 and not two_voices, f"The second of the boxes {no_second}")
    check.refuse("boxes", len(boxes) == 1 and two_voices, "boxes must have one box for each of the two speakers.")
    check.refuse("second_audio", has_second and is_dialogue, "A dialogue has two speakers already.")
    check.refuse(
        "split_channels",
        settings.split_channels and (has_second or request.unspoken_text),
        "split_channels takes both speakers from one recording, so it goes with no text and no second recording.",
    )


def read_recordings(check: CheckedRequest) -> None:
    request, limits = check.request, check.profile.limits
    read = partial(check.read.recording, normalize=not check.profile.model_spec.streams_audio)
    for role in [role for role in FILES if role in request.files and FILES[role].kind == "audio"]:
        with check.about(role):
            path, name = request.files[role], request.name(role)
            check.recordings[role] = recording = read(path, limits, name, is_speech=role != "music")
            if role == "music":  # only its level and length are needed until it is mixed
                check.recordings[role] = recording.without_samples()
            if path != SILENCE:
                check.note(role, *recording.notes)
            if role == "audio" and check.asked.split_channels:
                if (count := len(recording.channels)) != 2:
                    message = f"split_channels needs two channels, and {name} has {count}."
                    raise InputError(message, "split_channels")
                check.soundtrack = recording
                check.speech += [read(path, limits, name, channel=channel) for channel in (0, 1)]
            elif role in ("audio", "second_audio"):
                check.speech.append(recording)
    check.soundtrack = check.recordings.get("soundtrack", check.soundtrack)
    with check.about("source"):
        _sync_with_source(check)

    text_samples = round(estimate_seconds(request.unspoken_text, check.timecode) * SAMPLE_RATE)
    samples = [text_samples, *(len(each.speech) for each in check.speech)]
    check.frames = (sum(samples) if check.asked.speaking == "in-turn" else max(samples)) // SAMPLES_PER_FRAME
    check.refuse(
        "second_audio",
        len(check.speech) > 1 and check.frames / FPS > 60 * limits.audio_minutes + 1,
        f"{' and '.join(each.name for each in check.speech)} are too long in turn: "
        f"the limit is {limits.audio_minutes:g} minutes of audio.",
    )


def _sync_with_source(check: CheckedRequest) -> None:
    """All recordings get one delay, since vocals that were taken from a video's sound must stay in time with it."""
    in_turn = check.asked.speaking == "in-turn"
    if not check.source:
        return
    at_start, later = (check.speech[:1], check.speech[1:]) if in_turn else (check.speech, [])
    recordings = [*at_start, *filter(None, [check.soundtrack])]
    path = check.request.files["source"]
    source, delay, notes = sync_own_sound(check.source, path, recordings, check.profile.limits)
    if check.asked.region == "face" and source.seconds != check.source.seconds:
        raise InputError(
            f"The sound of {check.request.name('source')} starts before its picture, whose times region face "
            "keeps: give the audio as a file of its own, which starts with the picture."
        )
    check.source = source
    check.speech = [each.delayed(delay) for each in at_start] + later
    check.soundtrack = check.soundtrack and check.soundtrack.delayed(delay)
    check.note("source", *notes)
