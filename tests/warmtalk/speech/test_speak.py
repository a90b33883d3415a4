"""Text becomes a recording: by the real Piper voice, and by a speech server on loopback."""

import json
import os
import sys
import wave
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import media_samples
from tests.support.loopback import QuietHandler, local_server
from warmtalk import InputError, UnavailableError, speech
from warmtalk.media.read.recording import read_recording
from warmtalk.speech import Voice, speak
from warmtalk.speech.piper import voice_file


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/speech.wav"


@pytest.fixture
def server(tmp_path):
    """Answers with each of `answers` (status, body, *headers) in turn, and then with a second of sound."""
    sound = media_samples.write_audio(tmp_path / "answer.wav", rate=24_000, piped=True).read_bytes()
    state = SimpleNamespace(requests=[], answers=[], sound=sound)

    class Handler(QuietHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], request))
            status, body, *headers = state.answers.pop(0) if state.answers else (200, sound)
            if status:
                self.send_response(status)
                for header in headers:
                    self.send_header(*header.split(": "))
                self.end_headers()
                self.wfile.write(body)

    with local_server(Handler) as url:
        state.url = f"{url}/v1"
        yield state


def seconds(path):
    with wave.open(str(path)) as wav:
        return wav.getnframes() / wav.getframerate()


def test_piper_speaks_the_same_by_name_and_from_a_file(out):
    speak("Good morning.\nThe train to the coast leaves at nine.", out, Voice())
    assert 2 < seconds(out) < 6
    assert read_recording(out).notes == ()  # so it is not silent
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

    local = Voice(voice=str(voice_file(speech.DEFAULT_PIPER_VOICE)))
    speak("Good morning. The train to the coast leaves at nine.", again := out.with_name("again.wav"), local)
    assert again.read_bytes() == out.read_bytes()


def test_a_voice_file_that_is_missing_or_damaged(out, tmp_path):
    voice = Voice(voice=str(tmp_path / "mine.onnx"))
    with pytest.raises(UnavailableError, match=r"mine\.onnx does not exist"):
        speak("Hello.", out, voice)
    for name in ("mine.onnx", "mine.onnx.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(UnavailableError, match=r"mine\.onnx cannot speak"):
        speak("Hello.", out, voice)


def test_without_piper_it_says_how_to_install_it(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(UnavailableError, match="install tts"):
        speak("Hello.", out, Voice())


def test_a_speech_server(out, server, monkeypatch):
    monkeypatch.setenv("WARMTALK_SPEECH_KEY", "open-sesame")
    speak("Grüß dich.", out, Voice(url=server.url + "/", model="higgs", voice="ann"))
    request = {"input": "Grüß dich.", "model": "higgs", "voice": "ann", "response_format": "wav"}
    assert server.requests == [("/v1/audio/speech", "Bearer open-sesame", request)]
    assert seconds(out) == 1
    assert media_samples.likeness(read_recording(out).speech, media_samples.voice()) > 0.99


def test_a_streamed_answer_is_pcm_unless_it_is_a_file(server):
    server.answers = [(200, b"\0\x40" * 12_000), (200, server.sound), (200, b"")]
    blocks = speech.synthesizer(Voice(url=server.url), streamed=True)("One, e.g. this. Two! … Three.")
    sound = []
    with pytest.raises(UnavailableError, match="The speech server's answer"):
        sound.extend(samples for _, samples in blocks)
    assert [request["input"] for *_, request in server.requests] == ["One, e.g. this.", "Two! …", "Three."]
    assert sound[0][0] == 0.5 and sum(map(len, sound)) == 12_000 + 24_000


def test_a_long_text_goes_in_whole_sentences(out, server, tmp_path):
    flac = media_samples.write_audio(tmp_path / "other.flac", codec="flac", format="flac")
    server.answers = [(200, server.sound), (200, flac.read_bytes())]
    text = " ".join(f"This is sentence number {number}." for number in range(40))
    speak(text, out, Voice(url=server.url))
    pieces = [request["input"] for _, _, request in server.requests]
    assert " ".join(pieces) == text
    assert all(len(piece) <= 500 and piece.endswith(".") for piece in pieces)
    assert seconds(out) == len(pieces) == 3


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("words, limit", [("and so on ", 500), ("天气很好，", 170), ("天天天天", 170)])
def test_a_request_stays_short_even_within_one_sentence(server, words, limit, streamed):
    text = words * 100
    list(speech.synthesizer(Voice(url=server.url), streamed)(text))
    pieces = [request["input"] for *_, request in server.requests]
    assert "".join(pieces).replace(" ", "") == text.replace(" ", "")
    assert limit * 0.9 < max(map(len, pieces)) <= limit


@pytest.mark.parametrize(
    "headers",
    [
        ["x-audio-sample-rate: 44100", "x-audio-channels: 2"],
        ["X-Sample-Rate: 44100", "X-Channels: 2"],
        ["Content-Type: audio/pcm;rate=44100;channels=2"],
    ],
)
def test_streamed_pcm_has_the_rate_and_channels_of_its_headers(server, headers):
    server.answers = [(200, b"\0\x40\0\0" * 44_100, *headers), (200, server.sound)]
    rates, blocks = zip(*speech.synthesizer(Voice(url=server.url), streamed=True)("One. Two."), strict=True)
    sound = np.concatenate(blocks)
    assert set(rates) == {44_100} and len(sound) == 2 * 44_100
    assert (sound[:44_100] == 0.25).all()


def test_a_server_gets_the_words_without_markup_and_its_own_cues(out, server, caplog):
    text = '<break time="500ms"/>\n# Preis\n- **49,95 €** um 8:00 😊\n- 北京\n\n[laughs] Gut. <break time="2s"/> Ja'
    speak(text, out, Voice(url=server.url))
    pieces = [request["input"] for *_, request in server.requests]
    assert pieces == ["Preis. 49,95 € um 8:00. 北京。[laughs] Gut.", "Ja"]
    assert seconds(out) == 0.5 + 1 + 2 + 1
    assert "'[laughs]' as written" in caplog.text and "not spoken: '😊'" in caplog.text


@pytest.mark.parametrize(
    "answer, cause",
    [
        ((401, b"wrong key"), "401: check WARMTALK_SPEECH_KEY"),
        ((404, b'{"error":\n"no such model"}'), "404: .*no such model"),
        ((200, b"<html>Welcome</html>"), "not an audio file"),
        ((None, b""), "did not answer"),
        ((200, bytes(4800), "Content-Type: audio/pcm", "x-audio-truncated: true"), "truncated its answer to 'word"),
        ((200, bytes(4800), "Content-Type: audio/pcm", "X-Finish-Reason: length"), "truncated"),
        ((200, bytes(4800), "Content-Type: audio/pcm", "X-Sample-Rate: 0"), "'0' as its sample-rate"),
    ],
)
def test_a_server_that_fails_midway_leaves_nothing(out, server, answer, cause):
    server.answers = [(200, server.sound), answer]
    with pytest.raises(UnavailableError, match=cause):
        speak("word " * 1000, out, Voice(url=server.url))
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("text, cause", [(" \n", "no words"), ("...", "no words"), ("a" * 50_001, "too long")], ids=len)
def test_what_cannot_be_spoken(out, text, cause):
    with pytest.raises(InputError, match=cause):
        speak(text, out, Voice())


@pytest.mark.parametrize("fields", [{"voice": "alloy"}, {"model": "higgs"}, {"url": "localhost:8091"}])
def test_voices_are_checked(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Voice(**fields)


def test_a_dialogue_is_spoken_by_two_voices_in_turn(out):
    text, other = "(s1) Good morning. (s2) Hello there. (S1) Shall we start?", out.with_name("other.wav")
    voices = Voice().choose(None, text)
    speech.speak_turns(text, dict(zip((out, other), voices, strict=True)))
    first, second = (read_recording(path, normalize=False).speech for path in (out, other))
    talking = [int(a > b) for a, b in zip(abs(second[::80]), abs(first[::80]), strict=True) if max(a, b) > 0.01]
    assert voices[0] != voices[1] and [speaker for speaker, _ in groupby(talking)] == [0, 1, 0]


def test_a_request_chooses_only_among_the_listed_voices():
    voice = Voice(voices=("/voices/anna.onnx", "en_GB-cori-high"))
    assert voice.choose("anna") == [Voice(voice="/voices/anna.onnx")]
    assert [each.voice for each in voice.choose("en_GB-cori-high", "(s2) Hi.")] == [
        "en_GB-cori-high",
        speech.DEFAULT_PIPER_VOICE,
    ]
    for names, text, cause in [
        ("/voices/anna.onnx", "Hi.", "must be one of en_US-ljspeech-medium, anna, en_GB-cori-high"),
        ("anna,anna", "Hi.", "only a dialogue"),
        (None, "(s1) Hi. (s3) Hi.", r"speaker \(s3\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            voice.choose(names, text)
    with pytest.raises(InputError, match="needs a second voice"):
        Voice(voice="en_GB-cori-high").choose(None, "(s1) Hi. (s2) Hi.")
