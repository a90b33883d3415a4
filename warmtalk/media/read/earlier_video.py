"""A video that is continued: what is kept of it, and what it records of how it was made."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import av
import numpy as np

from warmtalk.config.limits import Limits
from warmtalk.config.settings import FPS
from warmtalk.errors import InputError
from warmtalk.media.read.files import main_stream, open_media, packets
from warmtalk.media.read.segments import Segment

PROVENANCE_TAG, PROVENANCE_FORMAT = "description", 2  # format 1 has the prompts themselves, and the LoRAs' names


@dataclass(frozen=True, eq=False)
class KeptPart:
    """The start of an earlier video, which a new one begins with."""

    path: Path
    name: str
    limits: Limits
    frames: int
    motion: np.ndarray  # its last frames, as the model would have made them: uint8, [frames, height, width, RGB]

    @contextmanager
    def open(self) -> Iterator[av.VideoStream]:
        with _open(self.path, self.name) as container:
            yield cast(av.VideoStream, main_stream(container, "video", self.name))

    def whole_packets(self, stream: av.VideoStream) -> list[av.Packet]:
        """The longest run from the start that decodes to kept frames and no others. Each `pts` is a frame number.

        A B-frame is stored after the later frame that it is predicted from, so the run may stop a few frames short.
        """
        run: list[av.Packet] = []
        whole, latest = 0, -1
        for packet in packets(cast(av.container.InputContainer, stream.container), stream, self.name):
            if packet.pts is None or packet.is_discard or packet.is_corrupt:
                break
            packet.pts = round((packet.pts - (stream.start_time or 0)) * packet.time_base * FPS)
            if (latest := max(latest, packet.pts)) >= self.frames:
                break
            run.append(packet)
            whole = len(run) if len(run) == latest + 1 else whole
        return run[:whole]


def read_provenance(path: Path) -> dict[str, Any]:
    """What one of our videos records of how it was made. Empty for any other file."""
    with suppress(InputError, OSError, KeyError, TypeError, ValueError), _open(path, path.name) as container:
        if (record := json.loads(container.metadata[PROVENANCE_TAG]))["format"] in (1, PROVENANCE_FORMAT):
            return dict(record) | {key: dict(record[key]) for key in ("settings", "requested", "model", "inputs")}
    return {}


def recorded_files(record: dict[str, Any]) -> dict[str, str]:
    """The hashes of a video's inputs, with those whose sound it took over from an earlier video."""
    inherited = record.get("inherited")
    return (inherited if isinstance(inherited, dict) else {}) | record.get("inputs", {})


def _open(path: Path, name: str) -> Any:
    return open_media(path, Segment(0, path.stat().st_size), name, "a video")
