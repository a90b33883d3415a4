"""How long a job will take, from how long windows have taken on this machine."""

from typing import NamedTuple

from warmtalk.config.settings import ResolvedSettings, Size
from warmtalk.config.windows import plan_windows


class _Rate(NamedTuple):
    """Seconds for each pixel of a window's frames."""

    forward: float
    rest: float


class Estimator:
    def __init__(self) -> None:
        self._rates: dict[int, _Rate] = {}  # by a window's pixels

    def measured(self, settings: ResolvedSettings, seconds: dict[str, float]) -> None:
        """Take in a whole window's seconds by stage."""
        pixels = _area(settings) * settings.window
        rest = sum(took for stage, took in seconds.items() if stage not in ("denoise", "compress"))
        rate = _Rate(seconds["denoise"] / _forwards(settings) / pixels, rest / pixels)
        before = self._rates.get(pixels, rate)
        self._rates = self._rates | {pixels: _Rate(*((a + b) / 2 for a, b in zip(before, rate, strict=True)))}

    def estimate(self, settings: ResolvedSettings, frames: int) -> float | None:
        """Seconds, or None until something has been measured."""
        rates, pixels = self._rates, _area(settings) * settings.window
        if not rates:
            return None
        nearest = min(rates, key=lambda measured: abs(measured - pixels))
        attention = (1 + pixels / nearest) / 2  # about half of a forward, and it grows with the square
        per_pixel = rates[nearest].forward * attention * _forwards(settings) + rates[nearest].rest
        return per_pixel * _area(settings) * sum(span.length for span in plan_windows(frames, settings))


def _area(settings: ResolvedSettings) -> int:
    size = Size.parse(settings.size)
    return size.width * size.height


def _forwards(settings: ResolvedSettings) -> int:
    return settings.steps * (1 + (settings.text_guidance != 1) + (settings.audio_guidance != 1))
