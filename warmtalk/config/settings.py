"""What one request may choose. A new setting is one more field of `Settings`."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from warmtalk.config.geometry import CENTRE, SIZE_NAMES, Box, Focus, Size, check_windows
from warmtalk.config.models import Preset
from warmtalk.config.options import Validated, option, options_of
from warmtalk.config.profile import Profile
from warmtalk.config.script import TimedPrompt
from warmtalk.errors import InputError

log = logging.getLogger(__name__)

FPS = 25
SAMPLE_RATE = 16_000  # of the audio encoder's input
SAMPLES_PER_FRAME = SAMPLE_RATE // FPS

APG_MOMENTUM = -0.75
APG_NORM_THRESHOLD = 55.0
DEFAULT_PROMPT = "A person is talking to the camera."
DEFAULT_NEGATIVE_PROMPT = (
    "frozen picture, out of focus, washed out, blown highlights, blocky compression, captions, watermark, "
    "warped face, malformed hands, duplicated limbs, cluttered background"
)

Schedule = Literal["distilled", "upstream", "trimmed"]
ColorReference = Literal["each-frame", "first-frame"]
Region = Literal["frame", "face"]
Speaking = Literal["together", "in-turn"]

PRESETS: dict[Preset, dict[str, Any]] = {
    "fast": {"schedule": "distilled", "steps": 2, "shift": 5.0, "audio_guidance": 1.0},
    "draft": {"schedule": "trimmed", "steps": 3, "shift": 7.0, "audio_guidance": 1.0},
    "standard": {"schedule": "distilled", "steps": 4, "shift": 5.0, "audio_guidance": 1.0},
    "expressive": {"schedule": "distilled", "steps": 4, "shift": 5.0, "audio_guidance": 2.0},
}
MIN_UNDISTILLED_STEPS = 10  # fewer need a step-distillation LoRA
MAX_TIMED_PROMPTS = 2000  # more than an hour has windows
MAX_TEXT_LENGTH = 20_000  # characters in a form's field: many times what the text encoder reads

_video = partial(option, group="Video")
_framing = partial(option, group="Framing")
_editing = partial(option, group="Editing")
_speakers = partial(option, group="Two speakers")
_sampling = partial(option, group="Sampling")
_preset_override = partial(_sampling, None, when_unset="the preset's")


def _profile_override(name: str) -> Any:
    """A setting that replaces the profile's value for one request, with the same range and help."""
    declared = options_of(Profile)[name]
    return _sampling(
        None, declared.help, minimum=declared.minimum, maximum=declared.maximum, when_unset=declared.default_text
    )


@dataclass(frozen=True, kw_only=True)
class Settings(Validated):
    """One request's choices. `None` leaves a choice to the preset, or to the profile."""

    prompt: str = _video(DEFAULT_PROMPT, "What happens in the video.", has_flag=False)
    preset: Preset = _video(
        "standard",
        "Fast takes two steps and draft three, for some loss of quality. Standard takes four. "
        "Expressive follows the audio more strongly, and takes about twice as long.",
    )
    size: str | None = _video(
        None,
        f"WIDTHxHEIGHT in multiples of 16, or one of {', '.join(SIZE_NAMES)}.",
        check=partial(Size.choose, picture=Size(1, 1)),
        when_unset="by the picture's orientation, or for a face 512x512",
        metavar="SIZE",
    )
    seed: int | Literal["random"] = _video(
        42, "The same seed and settings give the same video; random draws one.", minimum=0, maximum=2**63 - 1
    )
    crf: int = _video(18, "H.264 quality: lower is better and larger.", minimum=1, maximum=51, label="H.264 CRF")
    voice: str | None = _video(
        None,
        "Which of the listed voices speaks a text; for a dialogue, two with a comma between.",
        when_unset="the first",
        metavar="NAME",
    )
    subtitles: bool = _video(False, "Add the text as a subtitle track, and as an .srt file beside the video.")

    region: Region = _framing(
        "frame", "Generate the whole frame, or only the face, which is then blended into the source at its own size."
    )
    focus: str | None = _framing(
        None,
        "The point of the source to crop around, as X,Y in fractions of its width and height. "
        "With region face, the face nearest to it is dubbed.",
        check=Focus.parse,
        when_unset="the largest face, or the centre",
        metavar="X,Y",
    )
    output_size: str | None = _framing(
        None,
        "Crop and resize the result to this WIDTHxHEIGHT, such as 1920x1080. It adds no detail.",
        check=Size.parse_output,
        when_unset="as generated",
        metavar="WxH",
    )

    prompt_at: tuple[str, ...] = _editing(
        (),
        "A time in seconds, and the prompt from the first window that starts then or later.",
        check=TimedPrompt.parse,
        label="Later prompts",
        metavar="SECONDS TEXT",
    )
    takes: int = _editing(1, "How many videos to make, each with the next seed.", minimum=1, maximum=32)
    at: float | None = _editing(
        None,
        "How many seconds to keep of the video that is continued.",
        minimum=0,
        maximum=1_000_000,
        when_unset="all",
        metavar="SECONDS",
    )
    keep_motion: float = _editing(
        0.0, "When dubbing, how much of the source's own motion to keep; 1 gives the source back.", minimum=0, maximum=1
    )

    speaking: Speaking | None = _speakers(
        None,
        "Whether both recordings start at once, or the second starts when the first ends.",
        when_unset="together",
        label="The two recordings play",
    )
    split_channels: bool = _speakers(False, "The audio's left channel is the first speaker, and its right the second.")
    boxes: str | None = _speakers(
        None,
        "Where each speaker is, as x1,y1,x2,y2;x1,y1,x2,y2 in the source's own pixels. "
        "One box marks the only speaker in a group, or with region face, the face.",
        check=Box.parse_all,
        when_unset="the two largest faces, or the left and right halves",
        label="Where they are",
        metavar="BOXES",
    )

    steps: int | None = _preset_override("Denoising steps for each window.", minimum=1, maximum=100)
    shift: float | None = _preset_override("Higher puts more of the steps at high noise.", minimum=0.1, maximum=100)
    schedule: Schedule | None = _preset_override("How the steps' noise levels are spaced.")
    text_guidance: float = _sampling(
        1.0, "How strongly to follow the prompt. Any value but 1 adds a forward pass per step.", minimum=0, maximum=30
    )
    audio_guidance: float | None = _preset_override(
        "How strongly to follow the audio. Any value but 1 adds a forward pass per step.", minimum=0, maximum=30
    )
    negative_prompt: str | None = _sampling(
        None, "What to steer away from. Needs a text guidance other than 1.", when_unset="a list of common faults"
    )
    apg: bool = _sampling(
        False, "Reduces the oversaturation that strong guidance causes.", label="Adaptive projected guidance (APG)"
    )
    apg_momentum: float | None = _sampling(
        None,
        "How much of the previous step's guidance APG adds.",
        minimum=-1,
        maximum=1,
        when_unset=f"{APG_MOMENTUM:g}",
        label="APG momentum",
    )
    apg_norm_threshold: float | None = _sampling(
        None,
        "The norm to which APG clips the guidance; 0 turns the clipping off.",
        minimum=0,
        maximum=1_000_000,
        when_unset=f"{APG_NORM_THRESHOLD:g}",
        label="APG threshold",
    )
    window: int | None = _profile_override("window")
    first_window: int | None = _profile_override("first_window")
    motion_frames: int | None = _profile_override("motion_frames")
    color_correction: float = _sampling(
        1.0, "How far each frame is pulled towards the source's colours.", minimum=0, maximum=1
    )
    color_reference: ColorReference = _sampling(
        "each-frame", "When dubbing, whose colours those are: the source's at the same time, or its first frame's."
    )

    def __post_init__(self) -> None:
        if isinstance(self.prompt_at, list | tuple):  # Python's callers may give (seconds, text)
            object.__setattr__(self, "prompt_at", tuple(map(_as_line, self.prompt_at)))
        super().__post_init__()
        times = [prompt.seconds for prompt in self.timed_prompts]
        if len(times) > MAX_TIMED_PROMPTS or len(set(times)) < len(times):
            raise InputError(f"prompt_at takes up to {MAX_TIMED_PROMPTS} prompts, each at its own time.", "prompt_at")
        check_windows(self.window, self.first_window, self.motion_frames)
        if self.first_window and self.window and self.first_window > self.window:
            raise InputError(
                f"first_window ({self.first_window}) must not be longer than the window ({self.window}).",
                "first_window",
            )

        # An option that would have no effect is refused, not ignored.
        if self.negative_prompt is not None and self.text_guidance == 1:
            raise InputError(
                "negative_prompt has no effect unless text_guidance is set to something other than 1.",
                "negative_prompt",
            )
        if self.color_reference != "each-frame" and not self.color_correction:
            raise InputError("color_reference has no effect when color_correction is 0.", "color_reference")
        if self.region == "face":
            self._check_face_region()
        for name in ("apg_momentum", "apg_norm_threshold"):
            if getattr(self, name) is not None and not self.apg:
                raise InputError(f"{name} has no effect unless apg is on.", name)
        if self.apg and self.text_guidance == self._own_or_preset("audio_guidance") == 1:
            raise InputError(
                "apg has no effect unless text_guidance or audio_guidance is something other than 1.", "apg"
            )

    def _check_face_region(self) -> None:
        if self.output_size:
            raise InputError("output_size has no effect with region face, which keeps the source's.", "output_size")
        if self.size and (size := Size.choose(self.size, Size(1, 1))).width != size.height:
            raise InputError(f"size must be square with region face, such as 512x512, not {size}.", "size")
        if self.color_reference != "each-frame":
            raise InputError("color_reference must be each-frame with region face.", "color_reference")
        if len(Box.parse_all(self.boxes)) > 1:
            raise InputError("boxes must be one box with region face, around the face to dub.", "boxes")
        if self.boxes and self.focus:
            raise InputError("focus has no effect with region face when boxes gives the face.", "focus")

    @cached_property
    def timed_prompts(self) -> list[TimedPrompt]:
        return sorted(map(TimedPrompt.parse, self.prompt_at))

    @property
    def focus_point(self) -> Focus:
        return Focus.parse(self.focus) if self.focus else CENTRE

    def each_take(self) -> list[Self]:
        seeds = [self.seed if self.seed == "random" else (self.seed + take) % 2**63 for take in range(self.takes)]
        return [replace(self, takes=1, seed=seed) for seed in seeds]

    def _own_or_preset(self, name: str) -> Any:
        value = getattr(self, name)
        return PRESETS[self.preset][name] if value is None else value

    def resolved(self, profile: Profile, picture: Size) -> "ResolvedSettings":
        """These settings with every `None` filled in from the preset or the profile, for a picture of this size."""
        if self.region == "face":
            profile, picture = profile.for_faces(), Size(1, 1)
        window, motion_frames = self.window or profile.window, self.motion_frames or profile.motion_frames
        first_window = profile.first_window if motion_frames < (profile.first_window or 0) < window else window
        chosen: dict[str, Any] = {name: self._own_or_preset(name) for name in PRESETS[self.preset]} | {
            "size": str(self._generated_size(profile, picture)),
            "output_size": self.output_size and str(Size.parse_output(self.output_size)),
            "seed": secrets.randbits(32) if self.seed == "random" else self.seed,
            "window": window,
            "first_window": self.first_window or first_window,
            "motion_frames": motion_frames,
        }
        model = profile.model_spec
        model.check_windows(window, chosen["first_window"], motion_frames)
        model.check_sampling(self.preset, text_guidance=self.text_guidance, audio_guidance=self.audio_guidance)
        if not self.schedule and model.distilled_steps and chosen["steps"] not in model.distilled_steps:
            chosen["schedule"] = "upstream"  # as its authors do
        has_lora = profile.lora_scale or profile.extra_loras
        distilled = has_lora or not model.distillation_lora or profile.uses_stand_ins
        if not distilled and chosen["steps"] < MIN_UNDISTILLED_STEPS:
            log.warning(
                "With no LoRA, %d steps are too few for a clean picture. The recipe for that is schedule upstream, "
                "40 steps, shift 7, text guidance 5 and audio guidance 4.",
                chosen["steps"],
            )
        return ResolvedSettings(**asdict(self) | chosen)

    def _generated_size(self, profile: Profile, picture: Size) -> Size:
        shape = Size.parse_output(self.output_size) if self.output_size else picture
        if self.size:
            return Size.choose(self.size, shape)
        usual = profile.size_for(shape)
        return usual.with_shape_of(shape) if self.output_size and not profile.needs_engines else usual


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(Settings):
    """Settings that no longer depend on a preset or a profile."""

    if TYPE_CHECKING:  # only narrows the types: at run time, these lines would replace the declarations
        size: str
        seed: int
        steps: int
        shift: float
        schedule: Schedule
        audio_guidance: float
        window: int
        first_window: int
        motion_frames: int

    @property
    def new_frames(self) -> int:
        """Those that a window adds to the one before."""
        return self.window - self.motion_frames

    @property
    def video_size(self) -> Size:
        return Size.parse_output(self.output_size or self.size)


def take_paths(output: Path, takes: int) -> list[Path]:
    return [output] if takes == 1 else [output.with_stem(f"{output.stem}-{take}") for take in range(1, takes + 1)]


def _as_line(prompt: object) -> object:
    if isinstance(prompt, tuple | list):
        prompt = " ".join(map(str, prompt))
    return " ".join(prompt.split()) if isinstance(prompt, str) else prompt


# What a form or a request may set. A server opens no path that a client names.
FORM_OPTIONS = {name: each for name, each in options_of(Settings).items() if each.value_type is not Path}


def parse_settings(form: Mapping[str, object]) -> Settings:
    return override_settings(Settings(), form)


def override_settings(settings: Settings, form: Mapping[str, object]) -> Settings:
    """With the values of a form or a table's row: any value may be text, and an empty one counts as left out.

    A repeatable setting is a list, or a text with one item on each line.
    """
    values: dict[str, object] = {}
    for name, value in form.items():
        if name not in FORM_OPTIONS:
            raise InputError(f"{name[:80]!r} is not a setting. The settings are {', '.join(FORM_OPTIONS)}.", name[:80])
        if value is None or value == "":
            continue
        if isinstance(value, str):
            if len(value) > MAX_TEXT_LENGTH:
                raise InputError(f"{name} is too long: the limit is {MAX_TEXT_LENGTH:,} characters.", name)
            text = value.encode(errors="replace").decode()  # a lone surrogate could not be sent back as UTF-8
            value = [*filter(str.strip, text.splitlines())] if FORM_OPTIONS[name].repeatable else text
        values[name] = tuple(map(_as_line, value)) if isinstance(value, list) else value
    return Settings.from_text(asdict(settings) | values)


def format_settings(settings: Settings) -> dict[str, str]:
    """The inverse of `parse_settings`: as text, each setting that differs from its default."""
    changed = {name: value for name, each in FORM_OPTIONS.items() if (value := getattr(settings, name)) != each.default}
    return {name: "\n".join(map(str, it)) if isinstance(it, tuple) else str(it) for name, it in changed.items()}
