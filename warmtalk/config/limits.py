"""How much input is too much. The defaults lie above what people bring."""

from dataclasses import dataclass, fields

from warmtalk.config.settings import check_range
from warmtalk.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    audio_minutes: float = 60  # of each recording
    megapixels: float = 100  # of a picture, or of one frame of a video
    upload_gb: float = 2  # of each file, in units of 10^9 bytes

    def __post_init__(self) -> None:
        for field in fields(self):
            check_range(field.name, getattr(self, field.name), 1e-6, 1e6)


DEFAULT_LIMITS = Limits()


def check_size(size: int, name: str, limits: Limits) -> None:
    if size > limits.upload_gb * 1e9:
        raise InputError(f"{name} is too large: {size / 1e9:.3g} GB, and the limit is {limits.upload_gb:g} GB.")
