"""The proof's video: the 16-bit model on the left and the served one on the right, with the sample's sound."""

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

from warmtalk.config.geometry import Size
from warmtalk.config.profile import Profile
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.request.inputs import Inputs
from warmtalk.weights.derived import calibration

CAPTION_HEIGHT = 24


def encode_comparison(served: np.ndarray, caption: str, inputs: Inputs, profile: Profile) -> bytes:
    """A calibration in the older format has no frames, and the served ones are then shown alone."""
    stored = profile.paths.calibration / calibration.FRAMES
    reference = [_captioned(load_file(stored)["frames"], "16-bit model")] if stored.exists() else []
    frames = np.concatenate([*reference, _captioned(served, f"served: {caption}")], axis=2)
    count, height, width, _ = frames.shape
    encoder = FragmentEncoder(Size(width, height), Soundtrack(inputs.recordings, count, False), inputs.settings.crf, "")
    return encoder.encode(frames, last=True)


def _captioned(frames: np.ndarray, text: str) -> np.ndarray:
    """With a strip under the picture, so that none of it is covered."""
    count, _, width, _ = frames.shape
    strip = Image.new("RGB", (width, CAPTION_HEIGHT))
    ImageDraw.Draw(strip).text((8, CAPTION_HEIGHT / 2), text, anchor="lm", font_size=16)
    return np.concatenate([frames, np.broadcast_to(np.asarray(strip), (count, CAPTION_HEIGHT, width, 3))], axis=1)
