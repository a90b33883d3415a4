"""A real AgentSession and AvatarRunner. With no LiveKit server to join, the room is a mock."""

import asyncio
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentServer, AgentSession

from support import EXAMPLES, PATIENCE, PICTURE, RATE, seconds, speech, until, warnings
from warmtalk_agents.livekit import WarmtalkAvatar


@pytest.fixture
async def call(server, monkeypatch):
    """Records what reaches the room's tracks, and each playback that the agent is told of."""
    call = SimpleNamespace(sound=bytearray(), pictures=[], started=[], finished=[], cleared_at=[])
    call.session = AgentSession(vad=None)
    capture_sound, capture_picture = rtc.AudioSource.capture_frame, rtc.VideoSource.capture_frame

    async def record_sound(source, frame):
        call.sound += bytes(frame.data)
        await capture_sound(source, frame)

    def record_picture(source, frame):
        call.pictures.append((frame.width, frame.height))
        capture_picture(source, frame)

    monkeypatch.setattr(rtc.AudioSource, "capture_frame", record_sound)
    monkeypatch.setattr(rtc.VideoSource, "capture_frame", record_picture)
    avatar = WarmtalkAvatar(PICTURE, timeout=PATIENCE)
    await avatar.start(call.session, mock.Mock(local_participant=mock.AsyncMock()))
    call.session.output.audio.on("playback_started", call.started.append)
    call.session.output.audio.on("playback_finished", call.finished.append)
    call.session.output.audio.on("clear_buffer", lambda: call.cleared_at.append(seconds(call.sound)))
    await call.session.start(Agent(instructions=""))
    yield call
    await call.session.aclose()
    await avatar.aclose()


def say(call, pcm):
    async def frames():
        for start in range(0, len(pcm), 4800):
            piece = pcm[start : start + 4800]
            yield rtc.AudioFrame(piece, RATE, 1, len(piece) // 2)

    return call.session.say("Some words.", audio=frames())


async def test_an_interrupted_utterance_and_a_whole_one_report_what_was_played(call, server, caplog):
    await until(lambda: len(call.pictures) > 5)
    assert not call.sound  # idling is not speech

    first, second = speech(20), speech(1.5, pitch=330)
    handle = say(call, first)
    await until(lambda: seconds(call.sound) >= 1)
    handle.interrupt()
    await asyncio.wait_for(say(call, second).wait_for_playout(), PATIENCE)

    heard = len(call.sound) - len(second)
    assert call.sound == first[:heard] + second
    assert seconds(first[:heard]) - call.cleared_at[0] < 0.041  # the frame that was on its way
    assert [(each.interrupted, each.playback_position) for each in call.finished] == [
        (True, pytest.approx(seconds(first[:heard]))),
        (False, pytest.approx(1.5)),
    ]
    assert len(call.started) == 2
    assert set(call.pictures) == {(16, 16)} and len(call.pictures) >= 25 * seconds(call.sound)
    assert not warnings(caplog)

    await call.session.aclose()
    await until(lambda: not server.sessions())


async def test_an_agent_keeps_its_face_while_the_server_drains_and_its_voice_after(call, server, caplog):
    server.process.terminate()
    await until(lambda: warnings(caplog))
    handle = say(call, pcm := speech(8))
    await until(lambda: seconds(call.sound) >= 0.5)
    (warning,) = warnings(caplog)
    assert "server is stopping" in warning

    server.process.terminate()  # the second signal does not wait
    await asyncio.to_thread(server.process.wait, PATIENCE)
    await asyncio.wait_for(handle.wait_for_playout(), PATIENCE)
    await asyncio.wait_for(say(call, later := speech(1, pitch=330)).wait_for_playout(), PATIENCE)

    assert call.sound == pcm + later
    assert [(each.interrupted, each.playback_position) for each in call.finished] == [
        (False, pytest.approx(8)),
        (False, pytest.approx(1)),
    ]
    assert "goes on with its voice" in warnings(caplog)[1]


def test_the_example_loads():
    assert isinstance(runpy.run_path(EXAMPLES / "livekit_agent.py")["server"], AgentServer)
