"""Drawn clips with a "face" whose place is known, a detector that finds it, and stand-ins for the model."""

import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from scipy import ndimage

from warmtalk.config.profile import Profile
from warmtalk.media.planes import planes_of
from warmtalk.pipeline.core import Pipeline, Window, WindowState

NTSC = Fraction(30_000, 1001)
SKIN = (230, 90, 70)


def file_from(variable):
    """A file that cannot be part of the project. The test is skipped where it is not at hand."""
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    return Path(os.environ[variable])


def draw(size, scene=0, faces=(), stamp=128):
    """Each face is (x, y, width). Its mouth is a bright dot, with a square of grey `stamp` on either side."""
    width, height = size
    x, y = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    shade = 40 + 70 * (scene % 3) + 25 * np.sin(x * 40 / width + scene) * np.cos(y * 20 / height)
    pixels = np.stack([0.6 * shade, shade, shade], axis=-1)
    for centre_x, centre_y, face_width in faces:

        def cover(left, top, half_width, half_height):
            across, down = half_width + 0.5 - abs(x - left), half_height + 0.5 - abs(y - top)
            return across.clip(0, 1) * down.clip(0, 1)

        mouth_y, unit = centre_y + 0.4 * face_width, face_width / 12
        layers = [(cover(centre_x, centre_y, face_width / 2, face_width * 0.625), SKIN)]
        layers += [(cover(centre_x + side * 4 * unit, mouth_y, unit, unit), [stamp] * 3) for side in (-1, 1)]
        layers.append((np.exp(-((x - centre_x) ** 2 + (y - mouth_y) ** 2) / unit**2), [255] * 3))
        for alpha, color in layers:
            pixels += alpha[..., None] * (np.array(color, np.float32) - pixels)
    return pixels.round().astype(np.uint8)


def detect_drawn(pixels):
    redness = pixels[..., 0].astype(float) - pixels[..., 1]
    labels, _ = ndimage.label(redness > 50)
    boxes = [(columns.start, rows.start, columns.stop, rows.stop) for rows, columns in ndimage.find_objects(labels)]
    boxes = np.reshape(boxes, (-1, 4)).astype(float)
    return np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def write_clip(
    path, pictures, times=None, rate=NTSC, *, turns=0, pix_fmt="yuv420p", codec="libx264", tags=None, prepare=None
):
    """With `times`, whose last is the end, the rate varies. `turns` are anticlockwise, and left to the player."""
    tick = Fraction(1, 90_000) if times else 1 / Fraction(rate)
    with av.open(str(path), "w") as container:
        container.metadata.update(tags or {})
        options = {"crf": "10", "preset": "veryfast", "g": "12"} | ({"bf": "0"} if times else {})
        stream = container.add_stream(codec, Fraction(rate), options if codec == "libx264" else {}, pix_fmt=pix_fmt)
        stream.codec_context.time_base = tick
        if prepare:
            prepare(stream.codec_context)
        if turns:
            stream.set_display_rotation(90 * turns)
        packets = []
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(picture, -turns)), "rgb24")
            if not index:
                stream.width, stream.height = frame.width, frame.height
            frame = frame.reformat(format=pix_fmt, dst_colorspace="ITU709" if frame.height > 576 else "ITU601")
            frame.pts, frame.time_base = round(times[index] / tick) if times else index, tick
            packets += stream.encode(frame)
        packets += stream.encode(None)
        if times:
            packets[-1].duration = round(times[-1] / tick) - packets[-1].pts
        container.mux(packets)
    return path


def decode(path):
    """Each frame's time, and its planes as they are stored."""
    with av.open(str(path)) as container:
        frames = [(each.pts * each.time_base, *map(np.copy, planes_of(each))) for each in container.decode(video=0)]
    return [frame[0] for frame in frames], [frame[1:] for frame in frames]


class CropPipeline(Pipeline):
    """In place of the model: it answers with `change` of the crops that it is given."""

    def __init__(self, change=lambda crops: crops):
        self.profile, self._change = Profile(tiny=True), change

    def describe(self):
        return "a stand-in"

    def windows(self, inputs, resume=None, on_progress=None):
        window_specs = inputs.planned_windows()
        for index, (window_spec, source) in enumerate(zip(window_specs, inputs.footage(window_specs), strict=True)):
            crops = source.frames.repeat(window_spec.length // len(source.frames), axis=0)
            state = None if window_spec.last else WindowState(index + 1, torch.empty(0), torch.empty(0))
            yield Window(index, self._change(crops[window_spec.new]), torch.empty(0), state, {}, None)
