"""Which requests a set of engines can serve: their shapes are fixed, and their scales hold for certain timesteps."""

import math
from dataclasses import dataclass

from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.config.schedule import noise_levels
from warmtalk.config.settings import PRESETS, ResolvedSettings, Schedule
from warmtalk.config.windows import latent_frames
from warmtalk.errors import InputError

PIXELS_PER_TOKEN = 16 * 16


@dataclass(frozen=True)
class EngineSpec:
    size: str  # any size of the same area fits too, since the rotations are an input
    window: int
    timesteps: list[float]

    @classmethod
    def of(cls, profile: Profile) -> "EngineSpec":
        """What a restore builds for."""
        presets = [PRESETS[name] for name in profile.model_spec.presets]
        calibrated = {t for each in presets for t in timesteps(each["schedule"], each["steps"], each["shift"])}
        return cls(str(profile.default_sizes[0]), profile.window, sorted(calibrated))

    @property
    def frame_tokens(self) -> int:
        return math.prod(Size.parse(self.size)) // PIXELS_PER_TOKEN

    @property
    def tokens(self) -> int:
        return latent_frames(self.window) * self.frame_tokens

    def why_unsupported(self, settings: ResolvedSettings, speakers: int) -> str | None:
        """Why the engines cannot serve a request, as what follows "the engines"."""
        return self._why_no_engine_fits(settings, speakers) or self._why_shape_differs(settings)

    def require(self, settings: ResolvedSettings, speakers: int) -> None:
        if why := self._why_no_engine_fits(settings, speakers):
            raise InputError(f"The TensorRT engines {why}: use --backend auto or fp8.")
        if why := self._why_shape_differs(settings):
            raise InputError(
                f"The TensorRT engines {why}: use --backend auto, or put `sizes: [{settings.size}]` and "
                f"`window: {settings.window}` in a profile and rebuild them with "
                "`warmtalk restore --backend tensorrt --profile FILE`."
            )

    def _why_no_engine_fits(self, settings: ResolvedSettings, speakers: int) -> str | None:
        if speakers > 1:
            return "take one speaker"
        if settings.region == "face":
            return "take no shorter windows, with which region face ends each shot"
        if settings.first_window != settings.window:
            return "take no shorter first window"
        for timestep in timesteps(settings.schedule, settings.steps, settings.shift, settings.keep_motion):
            if not any(math.isclose(timestep, calibrated) for calibrated in self.timesteps):
                return f"were calibrated on the presets' timesteps, and {timestep:.1f} is not one of them"
        return None

    def _why_shape_differs(self, settings: ResolvedSettings) -> str | None:
        if (math.prod(Size.parse(settings.size)), settings.window) == (math.prod(Size.parse(self.size)), self.window):
            return None
        return f"take {self.window} frames of {self.size}, not {settings.window} of {settings.size}"


def fixed_shapes(profile: Profile) -> EngineSpec | None:
    """What every request has to fit under this profile, or None if it serves any shape."""
    return EngineSpec.of(profile) if profile.needs_engines else None


def timesteps(schedule: Schedule, steps: int, shift: float, keep_motion: float = 0) -> list[float]:
    return [1000 * sigma for sigma in noise_levels(schedule, steps, shift, keep_motion)[:-1]]
