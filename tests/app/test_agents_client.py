"""warmtalk-agents' client and `Avatar` against a real server. Its adapters need the frameworks: `nox -s agents`."""

import asyncio
import socket
import time
from contextlib import aclosing, suppress

import numpy as np
import pytest

from tests.support.media_samples import likeness, voice
from tests.support.server import PATIENCE, PICTURE, pixels
from tests.support.speech import pcm
from warmtalk_agents import Avatar, Frame, Interrupted, LiveError, Note, SpeechEnded, SpeechStarted, TextFailed, connect

RATE = 24_000
SPEECH = pcm(voice(0.5, RATE))


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def play(avatar, until):
    """The speech and the number of pictures that come before that marker."""
    speech, pictures = b"", 0
    async for item in avatar:
        if isinstance(item, str):
            assert item == until
            break
        speech += item if isinstance(item, bytes) else b""
        pictures += isinstance(item, np.ndarray)
    return speech, pictures


def say(avatar, samples, marker):
    avatar.speak(samples[:101], RATE)  # cut within a sample, as a stream from HTTP may be
    avatar.speak(samples[101:], RATE)
    avatar.flush()
    avatar.mark(marker)


@pytest.fixture
def server(live_server, monkeypatch):
    monkeypatch.setenv("WARMTALK_SERVER", live_server.url)
    monkeypatch.setenv("WARMTALK_TOKEN", live_server.token)
    monkeypatch.setenv("ws_proxy", "unusable://")  # which this machine's server must not be asked through
    monkeypatch.setenv("no_proxy", "")
    return live_server


def test_the_client_yields_the_speech_its_events_and_the_pictures_of_the_recording(server):
    async def session():
        async with connect(PICTURE, idle=False, record=True) as client:
            client.speak(SPEECH)
            client.say("This is unspeakable.")
            client.end()
            return client.id, [event async for event in client]

    job_id, events = run(session())
    frames = [event for event in events if isinstance(event, Frame)]
    assert [frame.index for frame in frames] == list(range(len(frames)))
    assert b"".join(frame.speech for frame in frames) == SPEECH
    assert SpeechStarted(0, frame=0) in events and SpeechEnded(0, frame=13, seconds=0.5, interrupted=False) in events
    assert any(isinstance(event, TextFailed) for event in events)
    assert np.array_equal([frame.picture for frame in frames], pixels(server.video(job_id)))


def test_the_client_yields_a_texts_note_and_how_much_of_it_was_said(server):
    async def session():
        events = []
        async with connect(PICTURE, idle=False) as client:
            client.say("Good morning 🙂.")
            async for event in client:
                events.append(event)
                if isinstance(event, SpeechStarted):
                    client.speak(SPEECH * 100)
                    client.interrupt()
                    client.end()
        return events

    events = run(session())
    assert any(isinstance(event, Note) for event in events)
    ends = [event for event in events if isinstance(event, SpeechEnded)]
    samples = sum(event.speech_samples for event in events if isinstance(event, Frame))
    assert sum(end.seconds for end in ends) == pytest.approx(samples / RATE) and ends[1].interrupted
    assert isinstance(events[events.index(ends[1]) + 1], Interrupted)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [({"token": "wrong"}, "invalid_token", "WARMTALK_TOKEN"), ({"settings": {"size": "9x9"}}, "invalid_input", "size")],
)
def test_a_refusal_names_its_cause(server, options, code, message):
    with pytest.raises(LiveError, match=message) as refusal:
        run(connect(PICTURE, **options).__aenter__())
    assert refusal.value.code == code


def test_an_avatar_drops_interrupted_speech_outlives_its_session_and_gets_another(server, caplog):
    long_speech = pcm(voice(20, RATE, pitch=120))

    async def until_speech(avatar):
        while not isinstance(item := await anext(avatar), bytes):
            pass
        return item

    async def call():
        async with aclosing(Avatar(PICTURE, timeout=PATIENCE)) as avatar:
            await avatar.start()
            say(avatar, long_speech, "never reached")
            await until_speech(avatar)
            await asyncio.sleep(0.1)  # so that some speech is waiting here too
            assert avatar.interrupt()[-1] == "never reached"
            say(avatar, SPEECH, "whole")
            speech, pictures = await play(avatar, until="whole")
            assert speech == SPEECH and pictures >= 13

            say(avatar, long_speech, "lost")
            beginning = await until_speech(avatar)
            server.cancel(server.http.get("/v1/videos").json()["data"][0]["id"])
            assert beginning + (await play(avatar, until="lost"))[0] == long_speech
            assert "goes on with its voice" in caplog.text

            await asyncio.to_thread(server.until, lambda: not server.status()["unfinished"], "the slot")
            say(avatar, SPEECH, "no face yet")
            assert await play(avatar, until="no face yet") == (SPEECH, 0)
            avatar.interrupt()  # or the face would wait while a listener hears all that speech
            assert (await anext(avatar)).shape == (16, 16, 3)

    run(call())


def test_an_avatar_whose_connection_dies_takes_its_slot_back_and_hangs_up_cleanly(server, monkeypatch, caplog):
    monkeypatch.setattr("warmtalk_agents.avatar.HANG_UP_SECONDS", PATIENCE)
    connections = []

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(from_agent, to_agent):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        connections.append((to_agent, to_server))
        await asyncio.gather(copy(from_agent, to_server), copy(from_server, to_agent))

    async def call():
        async with await asyncio.start_server(relay, "127.0.0.1", 0) as network:
            url = f"127.0.0.1:{network.sockets[0].getsockname()[1]}"
            async with aclosing(Avatar(PICTURE, url=url, record=True, timeout=PATIENCE)) as avatar:
                await avatar.start()
                await anext(avatar)
                connections[0][0].transport.abort()  # the server's end stays open
                while len(connections) < 2:
                    await asyncio.sleep(0.01)
                avatar.interrupt()  # drops the old session's last picture
                await anext(avatar)
                say(avatar, SPEECH, "end")
                speech, pictures = await play(avatar, until="end")
                assert speech == SPEECH and pictures >= 13
            for connection in connections:
                for writer in connection:
                    writer.close()

    run(call())
    assert caplog.text.count("goes on with its voice") == 1
    second, first = server.http.get("/v1/videos").json()["data"][:2]
    assert "same key" in str(server.ended(first["id"])["notes"])
    assert "went away" not in str(server.ended(second["id"])["notes"])


def test_silent_frames_that_piled_up_are_skipped_and_delay_no_later_speech(server):
    async def call():
        async with aclosing(Avatar(PICTURE, timeout=PATIENCE)) as avatar:
            await avatar.start()
            await anext(avatar)
            time.sleep(1)  # the event loop stalls, and 25 frames wait in the socket
            started = time.monotonic()
            for _ in range(12):
                await anext(avatar)
            return time.monotonic() - started

    assert run(call()) > 8 / 25


@pytest.mark.soak
def test_an_avatar_whose_server_freezes_speaks_after_its_timeout(server, caplog):
    async def call():
        async with aclosing(Avatar(PICTURE)) as avatar:
            await avatar.start()
            await anext(avatar)
            with server.paused():
                say(avatar, SPEECH, "end")
                return (await play(avatar, until="end"))[0]

    assert run(call()) == SPEECH
    assert "sent nothing for 5 s" in caplog.text


def test_an_avatar_with_no_server_speaks_at_its_own_rate_whatever_it_is_given(caplog):
    async def call(url):
        async with aclosing(Avatar(PICTURE, url=url)) as avatar:
            await avatar.start()
            avatar.speak(pcm(voice(0.5, 44_100).repeat(2)), 44_100, channels=2)
            avatar.flush()
            avatar.mark("end")
            return (await play(avatar, until="end"))[0]

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        speech = run(call(url := f"http://127.0.0.1:{not_listening.getsockname()[1]}"))
    assert len(speech) == len(SPEECH)
    assert likeness(np.frombuffer(speech, "<i2") / 32768, voice(0.5, RATE)) > 0.99
    assert f"No warmtalk server answers at {url}" in caplog.text
