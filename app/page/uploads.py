"""The server's copies of the files in people's forms. They are a cache: a browser sends a missing one again."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints
from starlette.concurrency import run_in_threadpool

from warmtalk.config.limits import Limits, check_size
from warmtalk.system.atomic import AtomicFile

KEEP_SECONDS = 24 * 3600

Key = Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]  # random, and chosen by the browser


class UploadStore:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        folder.mkdir(0o700, exist_ok=True)

    def path(self, key: Key) -> Path:
        return self._folder / key

    async def receive(self, key: Key, chunks: AsyncIterator[bytes]) -> None:
        """An upload that is broken off or refused leaves nothing."""
        await run_in_threadpool(self._remove_expired)
        with AtomicFile(self.path(key), private=True) as partial, partial.open("wb") as file:
            async for chunk in chunks:
                check_size(file.tell() + len(chunk), "The file", self._limits)
                await run_in_threadpool(file.write, chunk)
            await run_in_threadpool(os.fsync, file)  # so that publishing does not hold up the event loop

    def _remove_expired(self) -> None:
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                    path.unlink()
