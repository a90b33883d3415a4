import asyncio
import time
from pathlib import Path

import numpy as np

PICTURE = Path(__file__).parents[3] / "tests/data/reference/inputs/portrait.png"
EXAMPLES = Path(__file__).parents[1] / "examples"
PATIENCE = 120  # seconds, for a busy machine
RATE = 24_000


def speech(seconds, pitch=220, rate=RATE):
    """A tone whose loudness drifts, so that no passage equals another."""
    times = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * pitch * times) * (8000 + 3000 * np.sin(times))).astype("<i2").tobytes()


def seconds(pcm):
    return len(pcm) / 2 / RATE


def warnings(caplog):
    """With none, the speech came through the server, and not by the fallback."""
    return [each.message for each in caplog.records if each.name == "warmtalk_agents" and each.levelname == "WARNING"]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)
