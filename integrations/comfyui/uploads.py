"""ComfyUI's IMAGE, AUDIO and VIDEO values, as files for the server."""

import io
import tempfile
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from comfy_api.input_impl import VideoFromFile
from PIL import Image

from .client import Upload, WarmtalkError


def picture_upload(image: Any) -> Upload:
    """`image` is [batch, height, width, channels], from 0 to 1."""
    pixels = np.rint(_only_item(image, "image").clip(0, 1) * 255).astype(np.uint8)
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(
        file := io.BytesIO(), "PNG", compress_level=1
    )
    file.seek(0)
    return "image.png", file


def audio_upload(audio: dict[str, Any] | None, name: str = "audio") -> Upload:
    """`audio["waveform"]` is [batch, channels, samples], from -1 to 1."""
    if audio is None:  # what Get Video Components gives for a silent video
        raise WarmtalkError(f"The {name} input is empty: connect a recording of speech.")
    channels = _only_item(audio["waveform"], name)
    samples = np.rint(channels.T * 32768).clip(-32768, 32767).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setnchannels(len(channels))
        wav.setsampwidth(2)
        wav.setframerate(audio["sample_rate"])
        wav.writeframes(samples.tobytes())
    file.seek(0)
    return f"{name}.wav", file


@contextmanager
def video_upload(video: Any) -> Iterator[Upload]:
    """A loaded video goes as its own file, with no loss. ComfyUI encodes any other."""
    with tempfile.TemporaryDirectory() as folder:
        if _is_whole_file(video):
            source = video.get_stream_source()
        else:
            video.save_to(source := str(Path(folder, "video.mp4")))
        if isinstance(source, io.BytesIO):
            yield "video.mp4", source
        else:
            with Path(source).open("rb") as file:
                yield Path(source).name, file


def _is_whole_file(video: Any) -> bool:
    """False too for a trimmed or cropped video, whose source is still the file that it was cut from."""
    if not isinstance(video, VideoFromFile):
        return False
    whole = VideoFromFile(video.get_stream_source())
    return (video.get_duration(), video.get_dimensions()) == (whole.get_duration(), whole.get_dimensions())


def _only_item(batch: Any, name: str) -> np.ndarray:
    if len(batch) != 1:
        raise WarmtalkError(f"The {name} input is a batch of {len(batch)}, and this node takes one.")
    item = batch[0].detach().cpu().float().numpy()
    if not np.isfinite(item).all():  # it would arrive as black, or as silence
        raise WarmtalkError(f"The {name} input has values that are not finite: check the node that made it.")
    return item
