"""A video service for Pipecat, which goes between the voice and the transport's output."""

import asyncio
from typing import Any

import numpy as np
from pipecat.frames.frames import (
    EndFrame,
    Frame,
    InterruptionFrame,
    OutputImageRawFrame,
    SystemFrame,
    TTSAudioRawFrame,
    TTSStoppedFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor, FrameProcessorSetup
from pipecat.services.ai_service import AIService
from pipecat.services.settings import ServiceSettings
from pipecat.transports.base_output import BaseOutputTransport

from warmtalk_agents.avatar import Avatar
from warmtalk_agents.client import Image


class WarmtalkVideoService(AIService):
    """Takes the arguments of `Avatar`.

    The face delays the speech, so the frames that travel with it (its text, its end, the pipeline's end) wait in their
    places. Otherwise the context would record words that an interruption kept from being said.
    """

    def __init__(self, image: Image, *, name: str | None = None, **options: Any) -> None:
        super().__init__(settings=ServiceSettings(model=None), name=name)
        self._avatar: Avatar[Frame] = Avatar(image, **options)
        self._player: asyncio.Task[None] | None = None
        self._playing: TTSAudioRawFrame  # the frame whose samples are coming back
        self._sync_with_audio = True

    async def setup(self, setup: FrameProcessorSetup) -> None:
        await super().setup(setup)
        self._sync_with_audio = not _has_live_video(self.next)
        await self._avatar.start()

    async def cleanup(self) -> None:
        await super().cleanup()
        if self._player:
            await self.cancel_task(self._player)
        await self._avatar.aclose()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InterruptionFrame):
            dropped = self._avatar.interrupt()
            await self.push_frame(frame, direction)
            for kept in map(self._to_frame, dropped):
                if kept and not kept.interruptible:
                    await self.push_frame(kept)
        elif isinstance(frame, SystemFrame) or direction == FrameDirection.UPSTREAM:
            await self.push_frame(frame, direction)
        else:
            if isinstance(frame, TTSStoppedFrame | EndFrame):
                self._avatar.flush()
            self._avatar.mark(frame)
            if isinstance(frame, TTSAudioRawFrame):
                self._avatar.speak(frame.audio, frame.sample_rate, frame.num_channels)
        # The first frame is the StartFrame, which no picture may precede.
        self._player = self._player or self.create_task(self._play())

    async def _play(self) -> None:
        async for item in self._avatar:
            if frame := self._to_frame(item):
                await self.push_frame(frame)
            if isinstance(item, EndFrame):
                return

    def _to_frame(self, item: np.ndarray | bytes | Frame) -> Frame | None:
        if isinstance(item, np.ndarray):
            height, width, _ = item.shape
            picture = OutputImageRawFrame(item.tobytes(), (width, height), "RGB")
            picture.sync_with_audio = self._sync_with_audio
            return picture
        if isinstance(item, bytes):
            speech = TTSAudioRawFrame(item, self._avatar.sample_rate, 1, context_id=self._playing.context_id)
            speech.interruptible = self._playing.interruptible
            speech.transport_destination = self._playing.transport_destination
            return speech
        if isinstance(item, TTSAudioRawFrame):
            self._playing = item
            return None
        return item


def _has_live_video(processor: FrameProcessor | None) -> bool:
    """Whether the next output has `video_out_is_live`, with which it never shows a picture that is synced to audio."""
    while processor and not isinstance(processor, BaseOutputTransport):
        processor = processor.next
    return processor is not None and processor._params.video_out_is_live
