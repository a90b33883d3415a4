"""The largest inputs that are accepted. The defaults are well above ordinary use."""

from dataclasses import dataclass
from functools import partial

from warmtalk.config.options import Validated, option
from warmtalk.errors import InputError

_limit = partial(option, minimum=1e-6, maximum=1_000_000)


@dataclass(frozen=True, kw_only=True)
class Limits(Validated):
    audio_minutes: float = _limit(60, "The longest recording.")
    megapixels: float = _limit(100, "The largest picture, or frame of a video.")
    upload_gb: float = _limit(2, "The largest file, in units of 10^9 bytes.")


DEFAULT_LIMITS = Limits()


def check_size(size: int, name: str, limits: Limits) -> None:
    if size > limits.upload_gb * 1e9:
        raise InputError(f"{name} is too large: {size / 1e9:.3g} GB, and the limit is {limits.upload_gb:g} GB.")
