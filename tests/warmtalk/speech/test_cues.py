"""SRT and WebVTT are read as people save them, and spoken at their times. Any text's subtitles follow its speech."""

import json
from functools import partial

import numpy as np
import pytest

from tests.support.loopback import QuietHandler, local_server
from tests.support.media_samples import write_audio
from warmtalk import InputError
from warmtalk.config.script import Cue, Turn
from warmtalk.media.read.recording import read_recording
from warmtalk.request.script import parse_script
from warmtalk.speech import Voice
from warmtalk.speech.cues import is_timed, read_timed_script
from warmtalk.speech.subtitles import sentence_subtitles, without_overlaps
from warmtalk.speech.synthesis import write_speech
from warmtalk.speech.wav import read_transcript

CLEAN = "1\n00:00:01,000 --> 00:00:02,500\nIt’s a café,\nQ&A too.\n\n2\n00:00:03,000 --> 00:00:04,000\n42\n"
VTT = """WEBVTT - title
Language: en

STYLE
::cue { color: red }

NOTE Not spoken.

intro
00:01.000 --> 00:02.500 align:start line:0
<v Ann><c.loud>It’s</c> a <i>café</i>,
Q&amp;A too.

00:00:03.000 --> 00:00:04.000
<ruby>42<rt>forty</rt></ruby>
"""
SAVED = {
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.encode("utf-16"),
    "styled": CLEAN.replace("It’s", '{\\an8}<font color="#fff"><I>It’s</I></font>').encode("utf-8-sig"),
    "no empty lines": CLEAN.replace("\n\n", "\n").encode(),
    "double spaced": CLEAN.replace("\n", "\r\r\n").encode(),
    "no numbers, and dots": CLEAN[2:].replace("\n2\n", "\n").replace(",000", ".000").encode(),
    "out of order": "\n".join(reversed(CLEAN.replace("\n\n", "\n|").split("|"))).encode(),
    "an empty cue": f"{CLEAN}\n3\n00:00:05,000 --> 00:00:06,000\n\n".encode(),
    "one hour": CLEAN.replace("00:00:0", "01:00:0").encode(),
    "ten hours": CLEAN.replace("00:00:0", "10:00:0").encode(),
    "webvtt": VTT.encode(),
}


def srt(*cues):
    return "".join(f"00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)


@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving_gives_the_clean_files_cues(saved):
    script = read_timed_script(parse_script(SAVED[saved], "a.srt"))
    assert [cue.shown for cue in script.cues] == [(1, 2.5, "It’s a café,\nQ&A too."), (3, 4, "42")]
    assert script.cues[0].turns == [Turn(0, "It’s a café, Q&A too.")]
    assert len(script.notes) == ("hour" in saved)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("03,000 -->", "03,000 ->"), "Line 7 .* must be like"),
        (CLEAN.replace("02,500", "02,5"), "Line 2 .* must be like"),
        (CLEAN.replace("04,000", "02,000"), "Line 7 .* must end after it starts"),
        (VTT.replace("03.000", "03,000"), "must be like 00:01:02.500"),
        (VTT.replace("too.\n\n", "too.\n"), "needs an empty line"),
        (f"Here is your translation:\n{CLEAN}", "words before their first cue"),
        (srt((1, 2, "♪ [music] ♪")), "no words"),
        ("WEBVTT", "no words"),
        ("Only words.", "a.srt has no cues"),
    ],
    ids=range(9),
)
def test_no_cue_is_lost_or_guessed_at(text, cause):
    with pytest.raises(InputError, match=cause):
        read_timed_script(parse_script(text.encode(), "a.srt"))


def test_prose_with_times_or_arrows_is_no_script():
    assert not any(map(is_timed, ["10:30 - 11:00 Welcome", "Click File --> Save.", "9:00 → Doors open"]))


def test_sounds_are_shown_and_not_spoken_and_a_mark_holds():
    cues = (0, 1, "(s2) Hi."), (1, 2, "[door slams]"), (2, 3, "- (laughs) Me.\n- (s1) You?")
    script = read_timed_script(srt(*cues))
    assert [cue.turns for cue in script.cues] == [[Turn(1, "Hi.")], [], [Turn(1, "Me."), Turn(0, "You?")]]
    assert [cue.shown.text for cue in script.cues][:2] == ["Hi.", "[door slams]"]
    assert script.notes == ["Descriptions of sounds are not spoken: '[door slams]', '(laughs)'."]


def test_rolling_captions_are_spoken_once():
    text = (
        "WEBVTT\n\n00:00.000 --> 00:01.990\n \nwell<00:00:00.500><c> hello</c>\n\n"
        "00:01.990 --> 00:02.000\nwell hello\n \n\n"
        "00:02.000 --> 00:04.000\nwell hello\nto<00:00:03.000><c> you</c>\n"
    )
    assert [cue.shown.text for cue in read_timed_script(text).cues] == ["well hello", "to you"]


@pytest.fixture
def speak(tmp_path):
    """With a server that says each word in 0.5 s, between silences of 0.2 s. Gives the sounds' times too."""

    class Handler(QuietHandler):
        def do_POST(self):
            words = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"].split()
            sound = np.pad(np.full(8000 * len(words), 0.25, np.float32), 3200)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(write_audio(tmp_path / "answer.wav", sound).read_bytes())

    def speak(url, text, subtitles=False):
        write_speech(text, {(path := tmp_path / "speech.wav"): Voice(url=url)}, subtitles)
        speech = read_recording(path, normalize=False).speech
        edges = np.flatnonzero(np.diff(speech > 0.1, prepend=False, append=False)) / 16_000
        return read_transcript(path), edges.reshape(-1, 2).tolist(), len(speech) / 16_000

    with local_server(Handler) as url:
        yield partial(speak, url)


def test_each_cue_is_spoken_at_its_time_and_an_overrun_delays_only_the_next(speak):
    cues = (1, 2, "One."), (3, 3.5, "Far too long."), (4, 6, "Late."), (7, 9, "Both"), (8, 10, "at once.")
    transcript, sounds, seconds = speak(srt(*cues))
    assert (sounds, seconds) == ([[1, 1.5], [3, 4.5], [4.6, 5.1], [7, 7.5], [8, 9]], 10)
    assert transcript.notes == [
        "These cues overran their time: cue 2 (00:00:03,000) by 1.00 s.",
        "These cues start late, since the voice was busy: cue 3 (00:00:04,000) by 0.60 s.",
    ]
    moved = [(1, 2, "One."), (3, 4.5, "Far too long."), (4.6, 6, "Late.")]
    assert transcript.subtitles == [*moved, (7, 8, "Both"), (8, 9, "Both\nat once."), (9, 10, "at once.")]


def test_sentences_are_timed_by_their_sound_and_spelt_as_written(speak, tmp_path):
    text = '# Prices\nDr. Lee pays **$49.95**. <break time="2s"/> Yes. Yes.'
    transcript, sounds, _ = speak(text, subtitles=True)
    assert [cue.text for cue in transcript.subtitles] == ["Prices", "Dr. Lee pays $49.95.", "Yes.", "Yes."]
    assert [cue.start for cue in transcript.subtitles] == [start for start, _ in sounds]
    assert all(end <= cue.end <= end + 0.51 for cue, (_, end) in zip(transcript.subtitles, sounds, strict=True))

    (path := tmp_path / "speech.wav").write_bytes(path.read_bytes().replace(b"\0\0\0\0", b"\1\0\0\0", 9))
    assert not read_transcript(path).subtitles  # an edited recording may say anything
    assert not speak(text)[0].subtitles  # sent together, the sentences have no times


@pytest.mark.parametrize(("text", "columns"), [("All of these words are shown. " * 8, 42), ("这句话很长" * 20, 21)])
def test_a_long_sentence_is_cut_to_fit(text, columns):
    cues = without_overlaps(list(sentence_subtitles([Cue(1, 11, text)])))
    assert "".join("".join(cue.text for cue in cues).split()) == text.replace(" ", "")
    assert all(len(lines := cue.text.split("\n")) <= 2 and max(map(len, lines)) <= columns for cue in cues)
    assert (cues[0].start, cues[-1].end) == (1, 11.3)


@pytest.mark.soak
def test_piper_keeps_the_times_and_the_spelling(tmp_path):
    write_speech(srt((1, 5, "<i>It costs $49.95.</i>"), (6, 6.4, "Far too long for that.")), {tmp_path / "a": Voice()})
    transcript, loud = read_transcript(tmp_path / "a"), np.abs(read_recording(tmp_path / "a").speech) > 0.01
    assert transcript.subtitles[0] == (1, 5, "It costs $49.95.") and "overran their time: cue 2" in transcript.notes[0]
    assert 1 <= loud.argmax() / 16_000 < 1.08 and 0.5 <= loud[88_000:].argmax() / 16_000 < 0.65
