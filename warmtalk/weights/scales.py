"""Quantised weights: the scales that other tools store beside them are applied as they are read, or refused by name."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmtalk.errors import WeightsError
from warmtalk.weights.tensor_file import Tensors

# A scale's name within its layer, and that of the values which it multiplies: ComfyUI's two spellings, and quanto's.
_WEIGHT_SCALES = {"scale_weight": "weight", "weight_scale": "weight", "weight._scale": "weight._data"}
# These say how to round a layer's activations, and are divided out again. They leave its meaning as it is.
_ACTIVATION_SCALES = ("scale_input", "input_scale", "output_scale")
_FP8_MARKER = "scaled_fp8"  # an empty tensor
_DESCRIPTION, _HEADER_DESCRIPTIONS = "comfy_quant", "_quantization_metadata"
_PLAIN_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")  # the weight is the stored value times its scale
_SPEED_HINTS = ("full_precision_matrix_mult",)


def apply_scales(stored: Tensors) -> Tensors:
    """The same file as if it had never been quantised: without its scales, and with each scaled weight in fp32.

    What is not understood stays among the names, for `Tensors.require` or `match_lora` to refuse.
    """
    descriptions = _header_descriptions(stored)
    scaled: dict[str, tuple[str, str]] = {}  # by weight: the names of its stored values and of its scale
    consumed: set[str] = set()
    for name, shape in stored.shapes.items():
        layer, _, kind = name.rpartition(".")
        if kind == _FP8_MARKER or (kind in _ACTIVATION_SCALES and shape in ((), (1,))):
            consumed.add(name)
        elif kind == _DESCRIPTION:
            descriptions[layer] = _parse(stored.read(name).to(torch.uint8).numpy().tobytes(), name, stored.file)
            consumed.add(name)
        elif ending := next((each for each in _WEIGHT_SCALES if name.endswith(f".{each}")), None):
            prefix = name.removesuffix(ending)
            weight, values = f"{prefix}weight", prefix + _WEIGHT_SCALES[ending]
            _check_scale(stored, name, values)
            if weight in scaled:
                raise WeightsError(f"{weight} in {stored.file} has two scales: {scaled[weight][1]} and {name}.")
            scaled[weight] = values, name
            consumed |= {values, name}
    for layer, description in descriptions.items():
        _check_description(stored.file, layer, description)
        if f"{layer}.weight" in stored.shapes and f"{layer}.weight" not in scaled:
            raise WeightsError(f"{stored.file} describes {layer} as quantised, and lacks {layer}.weight_scale.")

    def load(name: str, device: torch.device) -> Tensor:
        if name in scaled:
            return _dequantise(stored, *scaled[name], device)
        value = stored.load(name, device)
        if not value.is_floating_point() and value.numel() > 1:  # a LoRA's alpha is often a whole number
            raise WeightsError(f"{name} in {stored.file} is quantised to {value.dtype}, and has no scale.")
        return value

    shapes = {name: shape for name, shape in stored.shapes.items() if name not in consumed}
    shapes |= {weight: stored.shapes[values] for weight, (values, _) in scaled.items()}
    return replace(stored, shapes=shapes, read=partial(load, device=torch.device("cpu")), read_onto=load)


def has_scales(stored: Tensors) -> bool:
    return any(name.endswith(f".{ending}") for name in stored.shapes for ending in _WEIGHT_SCALES)


def _dequantise(stored: Tensors, values_name: str, scale_name: str, device: torch.device) -> Tensor:
    values, scale = stored.load(values_name, device), stored.read(scale_name)
    if not (scale.is_floating_point() and scale.float().isfinite().all() and scale.float().any()):
        raise WeightsError(f"The scale {scale_name} in {stored.file} is zero, or not a finite floating-point number.")
    if not values.dtype.is_signed:  # such values are packed, or have a zero point
        raise WeightsError(f"{values_name} in {stored.file} is quantised to {values.dtype}, which is not supported.")
    return values.to(torch.float32, copy=True).mul_(scale.float().to(device).view(-1, *[1] * (values.ndim - 1)))


def _check_scale(stored: Tensors, name: str, values: str) -> None:
    if values not in stored.shapes:
        raise WeightsError(f"{stored.file} has the scale {name}, and lacks {values}, which it would scale.")
    shape = stored.shapes[name]
    if shape[:1] not in ((), (1,), stored.shapes[values][:1]) or any(side != 1 for side in shape[1:]):
        raise WeightsError(
            f"The scale {name} in {stored.file} has the shape {shape}. "
            "Only one number for a layer, or one for each of its outputs, is supported."
        )


def _check_description(file: str, layer: str, description: Any) -> None:
    """Any other format or option, such as a rotation (`convrot`), gives the stored values another meaning."""
    options = description if isinstance(description, dict) else {"format": description}
    unknown = [key for key, value in options.items() if value and key not in ("format", *_SPEED_HINTS)]
    if unknown or options.get("format") not in _PLAIN_FORMATS:
        raise WeightsError(
            f"{layer} in {file} is quantised as {json.dumps(description)[:200]} ({_DESCRIPTION}), which is not "
            "supported. Use a 16-bit file, or one in plain or scaled FP8."
        )


def _header_descriptions(stored: Tensors) -> dict[str, Any]:
    header = _parse(stored.metadata.get(_HEADER_DESCRIPTIONS, '{"layers": {}}'), _HEADER_DESCRIPTIONS, stored.file)
    if not isinstance(layers := header.get("layers"), dict):
        raise WeightsError(f"{_HEADER_DESCRIPTIONS} in {stored.file} does not list its layers.")
    return layers


def _parse(text: str | bytes, name: str, file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise WeightsError(f"{name} in {file} is damaged: it is not a JSON object.") from error
