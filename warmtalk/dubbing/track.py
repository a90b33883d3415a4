"""What was found in a source: its shots, and for each frame the face and the crop. It is stored with a job."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.geometry import Size
from warmtalk.errors import GenerationError, abbreviate
from warmtalk.media.clock import Clock

TRACK_FORMAT = 1


class Shot(NamedTuple):
    """Frames with no cut between them, in which one face is dubbed or none is."""

    start: int
    stop: int
    skipped: Literal["no face", "too small a face", "too short a shot"] | None = None  # why it passes through
    faces: int = 1  # of which one was chosen

    @property
    def frames(self) -> range:
        return range(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class FaceTrack:
    """Positions are in the pixels of the source as it is shown, and are NaN in a shot that passes through."""

    size: Size  # of the source
    clock: Clock
    shots: tuple[Shot, ...]  # all the frames, in order
    faces: NDArray[np.float64]  # [frames, 4]: the x and y of the centre, the width and the height
    crops: NDArray[np.float64]  # [frames, 4]: left, top, right and bottom
    video_size: Size  # of the result, as it is shown
    notes: tuple[str, ...] = ()

    def held(self, frames: int) -> FaceTrack:
        """A picture's track, for a video of that many frames."""
        faces, crops = (np.broadcast_to(each[0], (frames, 4)) for each in (self.faces, self.crops))
        shots = (self.shots[0]._replace(stop=frames),)
        return replace(self, clock=Clock.at_model_rate(frames), shots=shots, faces=faces, crops=crops)

    def describe_shots(self) -> list[dict[str, Any]]:
        """As JSON. Times are in seconds, and boxes are those of a shot's first frame, in fractions of the picture."""

        def describe(shot: Shot) -> dict[str, Any]:
            face, sides = self.faces[shot.start], [*self.size, *self.size]
            boxes = {"face": [*face[:2] - face[2:] / 2, *face[:2] + face[2:] / 2], "crop": self.crops[shot.start]}
            return {
                "start": float(self.clock.times[shot.start]),
                "end": float(self.clock.times[shot.stop]),
                "skipped": shot.skipped,
                "faces": shot.faces,
            } | {name: None if shot.skipped else np.divide(box, sides).round(4).tolist() for name, box in boxes.items()}

        return list(map(describe, self.shots))

    def summary(self, chosen_by: str) -> tuple[str, ...]:
        """Which shots pass through, and which of several faces was chosen."""
        times, notes = self.clock.times, []
        dubbed = [shot for shot in self.shots if not shot.skipped]
        if len(self.shots) > 1:
            seconds = sum(times[shot.stop] - times[shot.start] for shot in dubbed)
            notes.append(f"A face is dubbed in {len(dubbed)} of {len(self.shots)} shots, for {seconds:.1f} s.")
        spans = [f"{times[it.start]:.2f} to {times[it.stop]:.2f} s ({it.skipped})" for it in self.shots if it.skipped]
        if spans:
            notes.append(f"The picture is left as it is from {abbreviate(spans, 5)}.")
        if crowded := [shot for shot in dubbed if shot.faces > 1]:
            places = ["{:.2f},{:.2f}".format(*self.faces[shot.start, :2] / self.size) for shot in crowded]
            if self.clock.frames > 1:
                places = [f"{at} from {times[shot.start]:.1f} s" for at, shot in zip(places, crowded, strict=True)]
            notes.append(f"Of several faces, {chosen_by} is dubbed: that at {abbreviate(places, 5)}.")
        return tuple(notes)

    def to_bytes(self) -> bytes:
        facts = {name: getattr(self, name) for name in ("size", "shots", "video_size", "notes")}
        record = json.dumps(facts | {"format": TRACK_FORMAT, "timescale": self.clock.timescale})
        np.savez(file := io.BytesIO(), record=record, ticks=self.clock.ticks, faces=self.faces, crops=self.crops)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> FaceTrack:
        stored = np.load(io.BytesIO(data))
        record = json.loads(str(stored["record"]))
        if record["format"] != TRACK_FORMAT:
            raise GenerationError(
                f"The job's face track was saved in format {record['format']}, and this release reads {TRACK_FORMAT}."
            )
        return cls(
            Size(*record["size"]),
            Clock(stored["ticks"], record["timescale"]),
            tuple(Shot(*shot) for shot in record["shots"]),
            stored["faces"],
            stored["crops"],
            Size(*record["video_size"]),
            tuple(record["notes"]),
        )
