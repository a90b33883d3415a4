"""An avatar for LiveKit Agents. It runs in the agent's process, and publishes as the agent's own participant."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from livekit import rtc
from livekit.agents import AgentSession, get_job_context
from livekit.agents.voice.avatar import AudioSegmentEnd, AvatarOptions, AvatarRunner, QueueAudioOutput, VideoGenerator

from warmtalk_agents.avatar import Avatar
from warmtalk_agents.client import FPS, SAMPLE_BYTES, Image

FALLBACK_SIZE = (720, 416)  # declared for the track if the server is away at the start


class WarmtalkAvatar:
    """Takes the arguments of `Avatar`."""

    def __init__(self, image: Image, **options: Any) -> None:
        self._avatar: Avatar[AudioSegmentEnd] = Avatar(image, **options)
        self._runner: AvatarRunner | None = None
        self._closing: asyncio.Task[None] | None = None

    async def start(self, agent_session: AgentSession, room: rtc.Room) -> None:
        """Send the agent's speech through the face. Call it before `agent_session.start`."""
        if job := get_job_context(required=False):
            job.add_shutdown_callback(self.aclose)
        agent_session.on("close", lambda _: self._start_closing())  # a job outlives its call by a while
        await self._avatar.start()
        width, height = self._avatar.size or FALLBACK_SIZE
        sample_rate = self._avatar.sample_rate
        options = AvatarOptions(width, height, video_fps=FPS, audio_sample_rate=sample_rate, audio_channels=1)
        speech = QueueAudioOutput(sample_rate=sample_rate, wait_playback_start=True)
        self._runner = AvatarRunner(room, audio_recv=speech, video_gen=_Generator(self._avatar), options=options)
        await self._runner.start()
        agent_session.output.replace_audio_tail(speech)

    async def aclose(self) -> None:
        await self._start_closing()

    def _start_closing(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        if self._runner:
            await self._runner.aclose()
        await self._avatar.aclose()


class _Generator(VideoGenerator):
    """The runner counts all sound that it gets as speech played, so no silence is yielded."""

    def __init__(self, avatar: Avatar[AudioSegmentEnd]) -> None:
        self._avatar = avatar
        self._sound_in_flight = asyncio.Lock()

    async def push_audio(self, frame: rtc.AudioFrame | AudioSegmentEnd) -> None:
        if isinstance(frame, AudioSegmentEnd):
            self._avatar.flush()
            self._avatar.mark(frame)
        else:
            self._avatar.speak(bytes(frame.data), frame.sample_rate, frame.num_channels)

    async def clear_buffer(self) -> None:
        self._avatar.interrupt()
        # The runner reports the position when this returns. Sound that it is still pushing must count towards this
        # utterance, and not the next.
        async with self._sound_in_flight:
            pass

    async def __aiter__(self) -> AsyncIterator[rtc.VideoFrame | rtc.AudioFrame | AudioSegmentEnd]:
        async for item in self._avatar:
            if isinstance(item, np.ndarray):
                height, width, _ = item.shape
                yield rtc.VideoFrame(width, height, rtc.VideoBufferType.RGB24, item.tobytes())
            elif isinstance(item, bytes):
                async with self._sound_in_flight:
                    yield rtc.AudioFrame(item, self._avatar.sample_rate, 1, len(item) // SAMPLE_BYTES)
            else:
                yield item
