import asyncio
from pathlib import Path

import numpy as np

PICTURE = Path(__file__).parents[3] / "tests/data/reference/inputs/portrait.png"
EXAMPLES = Path(__file__).parents[1] / "examples"
PATIENCE = 120  # seconds, for a busy machine
RATE = 24_000


def speech(seconds, pitch=220, rate=RATE):
    """A tone whose loudness drifts, so that no passage equals another."""
    time = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * pitch * time) * (8000 + 3000 * np.sin(time))).astype("<i2").tobytes()


def seconds(pcm):
    return len(pcm) / 2 / RATE


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)
