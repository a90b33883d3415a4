"""A video is continued only with audio that begins with the speech of its kept part."""

import json

import av
import numpy as np
import pytest

from tests.support.media_samples import SIZE, picture, voice, write_audio
from warmtalk import InputError, Limits, Profile, Settings, read_inputs
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.mp4 import mp4_writer
from warmtalk.pipeline.generation import fragment_encoder
from warmtalk.request.inputs import read_request
from warmtalk.request.provenance import was_made_from
from warmtalk.request.request import Request
from warmtalk.speech import Voice, speak

OLD, NEW, PAUSE = voice(2), voice(1.5, pitch=260)[2500:], np.zeros(8000, np.float32)
NOISE = np.random.default_rng(0).standard_normal(64_000).astype(np.float32)


@pytest.fixture
def read(tmp_path):
    picture().save(source := tmp_path / "picture.png")

    def read(audio, settings=None, **files):
        samples = {role: each for role, each in (files | {"audio": audio}).items() if isinstance(each, np.ndarray)}
        files |= {"audio": audio} | {
            role: write_audio(tmp_path / f"{role}.wav", each) for role, each in samples.items()
        }
        return read_inputs(source, settings=Settings(size=str(SIZE), **settings or {}), **files)

    return read


@pytest.fixture
def make(read, tmp_path):
    def make(*arguments, **files):
        inputs = read(*arguments, **files)
        with mp4_writer(path := tmp_path / "earlier.mp4", inputs.frames) as append:
            frames = np.asarray(picture())[None].repeat(
                inputs.frames - (inputs.kept.frames if inputs.kept else 0), axis=0
            )
            append(fragment_encoder(inputs, Profile(tiny=True)).encode(frames, last=True))
        return path

    return make


def joined(*parts):
    return np.concatenate(parts)


def with_record(video, record):
    with av.open(video) as source, av.open(copy := video.with_stem("copy"), "w") as target:
        target.metadata["description"] = json.dumps(record)
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = streams[packet.stream.index]
            target.mux(packet)
    return copy


@pytest.mark.parametrize(
    ("earlier", "audio", "at"),
    [
        (OLD, joined(OLD, NEW), None),
        (OLD, joined(0.02 * OLD, 2 * NEW), None),
        (OLD, joined(OLD[:17_000], NEW), 1.04),
        (OLD, joined(OLD[350:], NEW), 1.9),
        (joined(0.001 * NOISE[:8000], OLD), joined(PAUSE, OLD, NEW), None),
        (PAUSE, joined(PAUSE, NEW), None),
        (0.1 * NOISE[:16_000], 0.1 * NOISE, None),
    ],
    ids=["extended", "quieter", "corrected", "encoder delay", "denoised", "silence", "hiss"],
)
def test_the_same_speech_is_accepted(make, read, earlier, audio, at):
    assert not any("checked" in note for note in read(audio, {"at": at}, continue_from=make(earlier)).notes)


@pytest.mark.parametrize(
    ("earlier", "audio", "seconds"),
    [
        (OLD, joined(NEW, NEW), 0),
        (OLD, joined(OLD[:16_000], NEW), 1),
        (OLD, joined(PAUSE[:2400], OLD), 0),
        (OLD, joined(OLD[:8000], PAUSE, OLD[16_000:], NEW), 0.5),
        (PAUSE, NEW, 0),
    ],
    ids=["new speech only", "changed before the cut", "shifted", "a word removed", "after silence"],
)
def test_other_speech_is_refused_with_how_to_extend(make, read, earlier, audio, seconds):
    with pytest.raises(InputError, match=rf"From {seconds:.1f} s on, .* followed by the new") as refusal:
        read(audio, continue_from=make(earlier))
    assert refusal.value.field == "continue_from"


def test_new_speech_that_is_shorter_than_the_video_is_told_how_to_extend_too(make, read):
    with pytest.raises(InputError, match="followed by the new"):
        read(NEW, continue_from=make(OLD))


@pytest.mark.parametrize("speaking", ["together", "in-turn"])
def test_each_of_two_speakers_is_compared(make, read, speaking):
    settings, earlier = {"speaking": speaking}, make(0.5 * OLD, {"speaking": speaking}, second_audio=NEW)
    read(OLD, settings, second_audio=joined(0.2 * NEW, PAUSE, PAUSE, NEW), continue_from=earlier)
    with pytest.raises(InputError, match="not the speech"):
        read(OLD, settings, second_audio=voice(3, pitch=400), continue_from=earlier)


def test_under_a_soundtrack_the_speech_is_still_compared(make, read):
    earlier = make(OLD, soundtrack=(music := 0.1 * NOISE))
    notes = read(joined(OLD / 2, NEW), continue_from=earlier, soundtrack=music).notes
    assert not any("checked" in note for note in notes)
    for files in ({"soundtrack": music}, {}):
        with pytest.raises(InputError, match="not the speech"):
            read(joined(NEW, NEW), continue_from=earlier, **files)


@pytest.mark.parametrize("role", ["soundtrack", "music"])
def test_a_retake_keeps_the_sound_and_an_extension_asks_for_it(make, read, tmp_path, role):
    def sound(video):
        return read_recording(video, Limits(), video.name).speech[:30_000]

    video = first = make(OLD, **{role: voice(4, pitch=500)[3000:]}).rename(tmp_path / "first.mp4")
    for name in ("second.mp4", "third.mp4"):
        video = make(OLD, {"at": 1}, continue_from=video).rename(tmp_path / name)
        assert np.corrcoef(sound(first), sound(video))[0, 1] > 0.999
    record = read_provenance(first)
    assert was_made_from(video, record["inputs"], Settings(size=str(SIZE)), record["model"])  # so a batch keeps it

    with pytest.raises(InputError, match=f"would lose: give the {role}") as refusal:
        read(longer := joined(OLD, NEW), continue_from=video)
    assert refusal.value.field == role and not read(longer, continue_from=video, soundtrack=longer).inherited


def test_a_soundtrack_with_no_record_of_the_speech_is_continued_with_a_note(make, read):
    earlier = make(OLD, soundtrack=(music := 0.1 * NOISE))
    older_record = {key: value for key, value in read_provenance(earlier).items() if key != "speech_levels"}
    for record in (older_record, {}):
        inputs = read(joined(OLD, NEW), continue_from=with_record(earlier, record), soundtrack=music)
        assert any("could not be checked" in note for note in inputs.notes)


def test_a_text_may_be_corrected_after_the_cut(make, tmp_path):
    def spoken(text):
        speak(text, path := tmp_path / "spoken.wav", Voice())
        return path

    def retake_notes(text):
        files = {"source": tmp_path / "picture.png", "audio": spoken(text), "continue_from": earlier}
        return read_request(Request(files, text, Settings(at=1.5), spoken=True), Profile()).notes

    earlier = make(spoken("Hello and welcome to our course on history. Let us begin."))
    assert retake_notes("Hello and welcome to our course on history. Sit down.") == ()
    assert "times the kept words anew" in retake_notes("Hello and welcome to our course on chemistry.")[0]
    with pytest.raises(InputError, match="not the speech"):
        retake_notes("Today we look at the rivers of Europe.")
