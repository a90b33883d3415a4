"""What a live session adds to the making of a window: it can be dropped, and its frames leave as they are decoded."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from warmtalk.request.inputs import LiveFeed


class WindowDropped(Exception):
    pass


class LiveHooks:
    """For one window, of which the video takes the `new` frames."""

    def __init__(
        self, feed: LiveFeed, new: slice, to_pixels: Callable[[Tensor], np.ndarray], device: torch.device
    ) -> None:
        self._feed, self._new, self._to_pixels, self._on_gpu = feed, new, to_pixels, device.type == "cuda"
        self._queued: deque[torch.cuda.Event] = deque()
        self._decoded = 0

    def after_block(self, max_queued: int) -> None:
        """Work that is queued cannot be taken back, so the host stays only that many blocks ahead of the GPU."""
        if self._on_gpu:
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > max_queued:
                self._queued.popleft().synchronize()
        self._raise_if_dropped()

    def on_chunk(self, chunk: Tensor) -> None:
        start, self._decoded = self._decoded, self._decoded + chunk.shape[1]
        new = chunk[:, max(0, self._new.start - start) : max(0, self._new.stop - start)]
        if new.shape[1]:
            self._feed.on_frames(self._to_pixels(new))
        self._raise_if_dropped()

    def _raise_if_dropped(self) -> None:
        if self._feed.is_dropped():
            raise WindowDropped
