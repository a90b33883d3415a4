"""What one request may choose. The command line, the HTTP API and the page all build a `Settings`."""

from __future__ import annotations

import logging
import math
import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from warmtalk.errors import InputError

if TYPE_CHECKING:
    from warmtalk.config.profile import Profile

log = logging.getLogger(__name__)

FPS = 25
SAMPLE_RATE = 16_000  # of the speech that the model hears
SAMPLES_PER_FRAME = SAMPLE_RATE // FPS

DEFAULT_PROMPT = "A person is talking to the camera."
DEFAULT_NEGATIVE_PROMPT = (
    "frozen picture, out of focus, washed out, blown highlights, blocky compression, captions, watermark, "
    "warped face, malformed hands, duplicated limbs, cluttered background"
)

Preset = Literal["draft", "standard", "expressive"]
Schedule = Literal["distilled", "upstream", "trimmed"]
Speaking = Literal["together", "in-turn"]

PRESETS: dict[Preset, dict[str, Any]] = {
    "draft": {"schedule": "trimmed", "steps": 3, "shift": 7.0, "audio_guidance": 1.0},
    "standard": {"schedule": "distilled", "steps": 4, "shift": 5.0, "audio_guidance": 1.0},
    "expressive": {"schedule": "distilled", "steps": 4, "shift": 5.0, "audio_guidance": 2.0},
}
FEWEST_PLAIN_STEPS = 10  # fewer than these count on a step-distillation LoRA

SHAPES = {
    "16:9": "832x448",
    "9:16": "448x832",
    "1:1": "640x640",
    "720p-16:9": "1280x704",
    "720p-9:16": "704x1280",
    "720p-1:1": "960x960",
}
# Upstream's sizes, from the widest to the tallest. Of each list, a picture gets the one nearest to its own shape.
BUCKETS = {
    "480p": "1216x320 1024x384 896x448 768x512 704x576 640x640 576x704 512x768 448x832 448x896 384x960 384x1088 "
    "320x1152 320x1216 320x1280",
    "720p": "2048x448 1792x512 1600x576 1408x640 1280x704 1216x768 1088x832 1024x896 960x960 896x1024 832x1088 "
    "768x1152 768x1216 704x1280 704x1344 640x1408 640x1472 576x1536 576x1664 512x1856 512x1920",
}
SIZE_NAMES = (*BUCKETS, *SHAPES)


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> Size:
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*[xX×]\s*([0-9]{1,5})\s*", text)
        if not match:
            raise InputError(f"size must be WIDTHxHEIGHT, such as 832x448, not {text!r}.")
        size = cls(int(match[1]), int(match[2]))
        if any(side % 16 or not 16 <= side <= 2048 for side in size):
            raise InputError(f"size must have sides that are multiples of 16, from 16 to 2048, not {size}.")
        return size

    @classmethod
    def choose(cls, text: str, picture: Size) -> Size:
        """What a name, or WIDTHxHEIGHT, means for a picture of the given size."""
        name = text.strip().lower()
        if name in BUCKETS:
            sizes = map(cls.parse, BUCKETS[name].split())  # upstream rounds their shapes, which moves the boundaries
            return min(sizes, key=lambda size: abs(round(size.height / size.width, 2) - picture.height / picture.width))
        if name not in SHAPES and not re.search("[0-9] *[x×]", name):
            raise InputError(f"size must be WIDTHxHEIGHT or one of {', '.join(SIZE_NAMES)}, not {text!r}.")
        return cls.parse(SHAPES.get(name, text))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Box(NamedTuple):
    left: int
    top: int
    right: int  # this and the bottom lie just outside
    bottom: int

    @classmethod
    def parse_pair(cls, text: str) -> list[Box]:
        one = ",".join([r"\s*([0-9]{1,6})\s*"] * 4)
        match = re.fullmatch(f"{one};{one}", text)
        if not match:
            raise InputError(
                f"boxes must be two of x1,y1,x2,y2 in whole pixels, with a semicolon between, not {text!r}."
            )
        numbers = [int(number) for number in match.groups()]
        boxes = [cls(*numbers[:4]), cls(*numbers[4:])]
        if any(box.left >= box.right or box.top >= box.bottom for box in boxes):
            raise InputError(f"boxes must each have x1 less than x2 and y1 less than y2, which {text!r} do not.")
        return boxes


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One request's choices. `None` leaves a choice to the preset, or to the profile."""

    prompt: str = DEFAULT_PROMPT
    negative_prompt: str | None = None  # steered away from, under text guidance
    preset: Preset = "standard"
    size: str | None = None  # WIDTHxHEIGHT or a name; by default the profile's size that lies as the picture does
    seed: int = 42
    steps: int | None = None
    shift: float | None = None  # higher spends more of the steps at high noise
    schedule: Schedule | None = None
    text_guidance: float = 1.0
    audio_guidance: float | None = None
    apg: bool = False  # adaptive projected guidance, against the oversaturation of strong guidance
    apg_momentum: float | None = None
    apg_norm_threshold: float | None = None  # 0 turns the clipping off
    window: int | None = None  # frames made at once
    first_window: int | None = None  # fewer, for an earlier first picture
    motion_frames: int | None = None  # frames that a window takes over from the one before
    color_correction: float = 1.0
    crf: int = 18
    speaking: Speaking | None = None  # how two recordings play; together by default
    boxes: str | None = None  # where two speakers are in the picture's own pixels: "x1,y1,x2,y2;x1,y1,x2,y2"

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, get_args(Preset))
        check_choice("schedule", self.schedule, (None, *get_args(Schedule)))
        check_choice("speaking", self.speaking, (None, *get_args(Speaking)))
        if self.size is not None:
            Size.choose(self.size, picture=Size(1, 1))
        if self.boxes is not None:
            Box.parse_pair(self.boxes)
        check_range("seed", self.seed, 0, 2**63 - 1, whole=True)
        check_range("steps", self.steps, 1, 100, whole=True)
        check_range("shift", self.shift, 0.1, 100)
        check_range("text_guidance", self.text_guidance, 0, 30)
        check_range("audio_guidance", self.audio_guidance, 0, 30)
        check_range("apg_momentum", self.apg_momentum, -1, 1)
        check_range("apg_norm_threshold", self.apg_norm_threshold, 0, 1e6)
        check_range("color_correction", self.color_correction, 0, 1)
        check_range("crf", self.crf, 1, 51, whole=True)
        check_window(self.window, self.motion_frames)
        check_window(self.first_window, self.motion_frames, "first_window")
        if self.first_window and self.window and self.first_window > self.window:
            raise InputError(f"first_window ({self.first_window}) must not be longer than the window ({self.window}).")

        # An option that would have no effect is refused, not ignored.
        if self.negative_prompt is not None and self.text_guidance == 1:
            raise InputError("negative_prompt has no effect unless text_guidance is set to something other than 1.")
        if not self.apg and (self.apg_momentum is not None or self.apg_norm_threshold is not None):
            raise InputError("apg_momentum and apg_norm_threshold have no effect unless apg is on.")
        if self.apg and self.text_guidance == self._chosen("audio_guidance") == 1:
            raise InputError("apg has no effect unless text_guidance or audio_guidance is something other than 1.")

    def _chosen(self, name: str) -> Any:
        value = getattr(self, name)
        return PRESETS[self.preset][name] if value is None else value

    def resolved(self, profile: Profile, picture: Size) -> ResolvedSettings:
        """These settings with the open choices made, for a picture of the given size."""
        window, motion_frames = self.window or profile.window, self.motion_frames or profile.motion_frames
        first_window = profile.first_window if motion_frames < (profile.first_window or 0) < window else window
        chosen: dict[str, Any] = {name: self._chosen(name) for name in PRESETS[self.preset]} | {
            "size": str(Size.choose(self.size, picture) if self.size else profile.size_for(picture)),
            "window": window,
            "first_window": self.first_window or first_window,
            "motion_frames": motion_frames,
        }
        distilled = profile.lora_scale or profile.extra_loras or profile.tiny or profile.stand_in
        if not distilled and chosen["steps"] < FEWEST_PLAIN_STEPS:
            log.warning(
                "With no LoRA, %d steps are too few for a clean picture. The recipe for that is schedule upstream, "
                "40 steps, shift 7, text guidance 5 and audio guidance 4.",
                chosen["steps"],
            )
        return ResolvedSettings(**asdict(self) | chosen)


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(Settings):
    """Settings that no longer depend on a preset or a profile."""

    size: str
    steps: int
    shift: float
    schedule: Schedule
    audio_guidance: float
    window: int
    first_window: int
    motion_frames: int


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def check_range(name: str, value: float | None, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not low <= value <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r}.")


def check_window(window: int | None, motion_frames: int | None, name: str = "window") -> None:
    for label, frames, least in ((name, window, 5), ("motion_frames", motion_frames, 1)):
        check_range(label, frames, least, 241, whole=True)
        if frames is not None and frames % 4 != 1:
            raise InputError(f"{label} must be one more than a multiple of 4, such as 9 or 81, not {frames}.")
    if window and motion_frames and motion_frames >= window:
        raise InputError(f"motion_frames ({motion_frames}) must be fewer than the {window} frames of the {name}.")
