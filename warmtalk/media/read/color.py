"""Wide-gamut and HDR pixels to the sRGB that the model expects. Codes are those of ITU-T H.273."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PQ, HLG = 16, 18
HDR_TRANSFERS = (PQ, HLG)

_TO_SRGB_PRIMARIES = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # BT.2020
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_WHITE_NITS = 203  # HDR reference white (BT.2408)
_KNEE = 0.6  # of that white: darker tones keep their level, and highlights share what is left above


def needs_conversion(primaries: int, transfer: int) -> bool:
    return primaries in _TO_SRGB_PRIMARIES or transfer in HDR_TRANSFERS


def to_srgb(pixels: NDArray[np.uint8] | NDArray[np.uint16], primaries: int, transfer: int) -> Image.Image:
    """[H, W, 3] pixels that use the whole range of their type, as an sRGB image."""
    curve = _to_linear(np.linspace(0, 1, np.iinfo(pixels.dtype).max + 1), transfer).astype(np.float32)
    matrix = np.array(_TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32)
    result = np.empty(pixels.shape, np.uint8)
    for row in range(0, len(pixels), 64):  # in bands, to bound the memory
        light = curve[pixels[row : row + 64]]
        if transfer == HLG:  # scene light, to that of a 1000-nit display
            luminance = light @ np.array([0.2627, 0.6780, 0.0593], np.float32)
            light *= luminance[..., None] ** 0.2 * (1000 / _WHITE_NITS)
        light = np.maximum(light @ matrix.T, 0)
        if transfer in HDR_TRANSFERS:
            peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
            excess = (peak - _KNEE) / (1 - _KNEE)
            light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        result[row : row + 64] = np.rint(255 * np.minimum(encoded, 1))
    return Image.fromarray(result)


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """What a viewer shows of a cut-out. The colours under transparent pixels are arbitrary, and must not appear."""
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def hdr_note(name: str) -> str:
    return f"{name} is HDR, and is tone-mapped to the standard range."


def transparency_note(name: str) -> str:
    return f"{name} has transparent parts, which are filled with white."


def _to_linear(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return light * 10_000 / _WHITE_NITS
    if transfer == HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
