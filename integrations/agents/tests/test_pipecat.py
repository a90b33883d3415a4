"""A real pipeline, up to an output transport that plays in real time."""

import asyncio

import pytest
from pipecat.frames.frames import EndFrame, InterruptionFrame, TTSAudioRawFrame, TTSStoppedFrame, TTSTextFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from support import PATIENCE, PICTURE, RATE, seconds, speech, until, warnings
from warmtalk_agents.pipecat import WarmtalkVideoService


class Call(BaseOutputTransport):
    def __init__(self, video_is_live):
        video = {"video_out_enabled": True, "video_out_width": 16, "video_out_height": 16, "video_out_framerate": 25}
        audio = {"audio_out_enabled": True, "audio_out_end_silence_secs": 0}
        super().__init__(TransportParams(**audio, **video, video_out_is_live=video_is_live))
        self.sound, self.pictures, self.said = bytearray(), set(), []
        face = WarmtalkVideoService(PICTURE, timeout=PATIENCE)
        self.worker = PipelineWorker(Pipeline([face, self]), enable_rtvi=False)

    async def process_frame(self, frame, direction):
        if isinstance(frame, InterruptionFrame):
            self.interrupted_at = seconds(self.sound)
        await super().process_frame(frame, direction)

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self.sound += frame.audio
        await asyncio.sleep(seconds(frame.audio) * 0.95)  # a sleep always overruns
        return True

    async def write_video_frame(self, frame):
        self.pictures.add(frame.image)
        return True

    async def write_transport_frame(self, frame):
        if isinstance(frame, TTSTextFrame):
            self.said.append((frame.text, seconds(self.sound)))

    async def say(self, text, pcm, interruptible=True):
        sound = TTSAudioRawFrame(pcm, RATE, 1)
        sound.interruptible = interruptible
        await self.worker.queue_frames([sound, TTSTextFrame(text, text_type="sentence"), TTSStoppedFrame()])

    async def interrupt(self):
        await self.worker.queue_frame(InterruptionFrame())

    async def hang_up(self):
        await self.worker.queue_frame(EndFrame())
        await asyncio.wait_for(self.running, PATIENCE)


@pytest.fixture
async def call(server, request):
    call, runner = Call(video_is_live=getattr(request, "param", False)), WorkerRunner(handle_sigint=False)
    await runner.add_workers(call.worker)
    call.running = asyncio.create_task(runner.run())
    await until(lambda: call.pictures)
    yield call
    await runner.cancel()
    await call.running


@pytest.mark.parametrize("call", [False, True], ids=["video_follows_audio", "video_is_live"], indirect=True)
async def test_an_interrupted_utterance_stops_unrecorded_and_the_next_plays_whole_before_the_end(call, caplog):
    first, second = speech(20), speech(1.6, pitch=330)
    await call.say("Cut short.", first)
    await until(lambda: seconds(call.sound) >= 1)
    await call.interrupt()
    await call.say("Said in full.", second)
    await call.hang_up()

    heard = len(call.sound) - len(second)
    assert call.sound == first[:heard] + second
    assert seconds(first[:heard]) - call.interrupted_at < 0.041  # the frame that was on its way
    assert call.said == [("Said in full.", seconds(call.sound))]
    assert len(call.pictures) > 10
    assert not warnings(caplog)


async def test_uninterruptible_speech_outlasts_an_interruption(call):
    await call.say("This call is recorded.", pcm := speech(2), interruptible=False)
    await until(lambda: call.sound)
    await call.interrupt()
    await call.hang_up()
    assert call.sound == pcm


async def test_an_agent_that_loses_the_server_says_everything(call, server, caplog):
    await call.say("All of it.", pcm := speech(6))
    await until(lambda: seconds(call.sound) >= 0.5)
    server.cancel_session()
    await call.hang_up()

    assert call.sound == pcm
    assert call.said == [("All of it.", 6)]
    assert "goes on with its voice" in caplog.text
