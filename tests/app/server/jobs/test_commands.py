"""What waits between a live client and its worker."""

from itertools import islice

import pytest

from app.server.jobs.commands import CommandQueue, Text
from app.server.workers.messages import Interrupt
from tests.support.speech import write_wav
from warmtalk import InputError
from warmtalk.speech import Voice


@pytest.fixture
def commands():
    return CommandQueue(Voice(), 16_000, window_seconds=1.12, max_minutes=1, on_text_error=pytest.fail, on_note=print)


def test_an_interruption_passes_what_waits_and_keeps_the_end(commands):
    for command in (b"\0\0", Text("Hello."), "flush", "end", "interrupt", "interrupt"):
        commands.put(command)
    assert list(islice(commands, 3)) == [Interrupt(unfed_utterances=2), Interrupt(), "end"]
    with pytest.raises(InputError, match="only interrupt may follow end"):
        commands.put(b"\0\0")


@pytest.mark.parametrize("command", [b"\0\0", "flush", "interrupt", Text("Hello. " * 100)])
def test_a_flood_of_any_kind_meets_the_limit(commands, command):
    with pytest.raises(InputError, match="Too much speech"):
        for _ in range(20_000):
            commands.put(command)


def test_the_worker_gets_whole_samples_so_that_a_text_after_an_odd_piece_is_not_noise(commands):
    for command in (b"abc", b"de", "flush", b"fg"):
        commands.put(command)
    assert list(islice(commands, 6)) == ["utterance", b"ab", b"cd", "flush", "utterance", b"fg"]


def test_a_wav_file_is_refused_before_it_reaches_the_worker(commands, tmp_path):
    with pytest.raises(InputError, match="WAV"):
        commands.put(write_wav(tmp_path / "piece.wav", bytes(4800), 16_000).read_bytes())


def test_a_text_that_cannot_be_said_is_named_and_the_session_goes_on():
    errors = []
    commands = CommandQueue(
        Voice(), 16_000, window_seconds=1.12, max_minutes=1, on_text_error=errors.append, on_note=print
    )
    for command in (Text("Our office in 北京市 opens today."), "end"):
        commands.put(command)
    assert list(islice(commands, 3)) == ["utterance", b"", "end"]
    assert "北京市" in str(errors[0])


@pytest.mark.parametrize("no_sample", [b"", b"\0"])
def test_a_piece_with_no_sample_does_not_keep_a_text_from_its_flush(no_sample):
    commands = CommandQueue(Voice(), 16_000, 1.12, max_minutes=1, on_text_error=print, on_note=print)
    commands.put(Text(""))
    commands.put(no_sample)
    assert list(islice(commands, 3)) == ["utterance", b"", "flush"]
