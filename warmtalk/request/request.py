"""What a user asks for. The command line, batches, HTTP, the page and live sessions all build one of these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.config.script import dialogue_turns
from warmtalk.config.settings import Settings
from warmtalk.errors import InputError

if TYPE_CHECKING:
    from warmtalk.dubbing.track import FaceTrack


@dataclass(frozen=True)
class Request:
    """It holds paths and no content, so a batch of any size is small. It may be wrong until `validate` has seen it."""

    files: Mapping[str, Path]  # by role: see `FILES`
    text: str = ""  # to speak, in place of the audio
    settings: Settings = field(default_factory=Settings)
    names: Mapping[str, str] = field(default_factory=dict)  # the user's name for a file, where its path has another
    spoken: bool = False  # the text's recordings are among the files
    live: bool = False  # the speech arrives later, as a stream
    track: "FaceTrack | None" = None  # for region face, once `validate` has found it
    script: Path | None = None  # the file that `text` was read from, which no output may replace

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.text.encode(errors="replace").decode())  # UTF-8 has no lone surrogates

    def name(self, role: str) -> str:
        return self.names.get(role) or self.files[role].name or str(self.files[role])

    @property
    def input_paths(self) -> list[Path]:
        return [*self.files.values(), *filter(None, [self.script])]

    @property
    def unspoken_text(self) -> str:
        return "" if self.spoken else self.text

    @property
    def has_two_voices(self) -> bool:
        return bool(dialogue_turns(self.unspoken_text)) or "second_audio" in self.files or self.settings.split_channels

    @property
    def speakers(self) -> int:
        """Two need their own adapter. With one box, the second is everyone outside it, and is silent."""
        return 2 if self.has_two_voices or (self.settings.boxes and self.settings.region == "frame") else 1

    def missing_inputs(self) -> list[InputError]:
        missing = []
        if "source" not in self.files:
            missing.append(InputError("The picture is missing: add one, or a video to dub.", "source"))
        if not ("audio" in self.files or self.text.strip() or self.live):
            missing.append(InputError("The speech is missing: add a recording, or a text to speak.", "audio"))
        return missing


def spoken_roles(text: str | None) -> tuple[str, ...]:
    """The recordings that are made of a text."""
    if not text:
        return ()
    return ("audio", "second_audio") if dialogue_turns(text) else ("audio",)
