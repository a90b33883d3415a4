"""The values that upstream InfiniteTalk computed on the tiny weights, and the ways to compare with them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from warmtalk import Profile, Settings, read_inputs
from warmtalk.pipeline.conditioning import Encoders

VALUES = Path(__file__).parents[1] / "data/reference"
_LISTING = json.loads((VALUES / "cases.json").read_text(encoding="utf-8"))
TEXTS, CASES = _LISTING["texts"], _LISTING["cases"]
FLASHTALK_CASES = json.loads((VALUES / "flashtalk_cases.json").read_text())
PORTRAIT, SPEECH = VALUES / "inputs/portrait.png", VALUES / "inputs/speech_37.wav"
CPU = torch.device("cpu")


def values(name):
    return load_file(VALUES / f"{name}.safetensors")


def assert_within(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=0)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def psnr(frames, expected):
    return 10 * np.log10(255**2 / np.mean((frames.astype(float) - expected.astype(float)) ** 2))


def case_inputs(name):
    case, model = (CASES[name], "infinitetalk") if name in CASES else (FLASHTALK_CASES[name], "flashtalk")
    as_named = "prompt window motion_frames steps shift text_guidance audio_guidance color_correction seed"
    as_named += " apg apg_momentum apg_norm_threshold"
    boxes = ";".join("{left},{top},{right},{bottom}".format(**box) for box in case.get("boxes", []))
    settings = Settings(
        **{key: case[key] for key in as_named.split() if key in case},
        negative_prompt=TEXTS["negative"] if case["text_guidance"] != 1 else None,
        size=f"{case['width']}x{case['height']}",
        schedule="distilled" if "u" in case or model == "flashtalk" else "upstream",
        speaking={"para": "together", "add": "in-turn"}.get(case.get("audio_type")),
        boxes=boxes or None,
        color_reference="first-frame" if case["source"].endswith(".mkv") else "each-frame",  # upstream's rule
    )
    audio, second_audio, *_ = [VALUES / path for path in case["audio"]] + [None]
    inputs = read_inputs(VALUES / case["source"], audio, settings, Profile(model=model), second_audio=second_audio)
    return replace(inputs, frames=min(inputs.frames, case.get("max_frames", inputs.frames)))


def all_frames(windows):
    return np.concatenate([window.frames for window in windows])


def case_psnr(pipeline, name):
    return psnr(all_frames(pipeline.windows(case_inputs(name))), values(f"e2e_{name}")["frames"].numpy())


def typical_psnr(pipeline, name, inputs, draws=24):
    """A run's PSNR moves by a decibel or more with how its roundings fall.

    So each draw perturbs the DiT's conditions by about one rounding of bf16, and they all fall anew.
    """
    torch.manual_seed(0)

    def perturbed(encoder):
        return lambda *arguments: (encoded := encoder(*arguments).float()) * (1 + 2e-3 * torch.randn_like(encoded))

    encoders = Encoders(*map(perturbed, vars(pipeline.encoders).values()))
    pipeline = replace(pipeline, encoders=encoders, encode=perturbed(pipeline.encode))
    expected = values(f"e2e_{name}")["frames"].numpy()
    found = [psnr(all_frames(pipeline.windows(inputs)), expected) for _ in range(draws)]
    pipeline.use_adapter(1)  # it shares its tensors with the pipeline that it was made from
    return np.array(found)


def assert_as_good_as(pipeline, simulation, name, inputs):
    """Within 1 dB. Two speakers' draws scatter by over 2 dB, so a miss is measured again with more of them."""
    for draws in (24, 120):
        ours, plain = (typical_psnr(each, name, inputs, draws) for each in (pipeline, simulation))
        print(f"{name}: {ours.mean():.2f} ± {ours.std():.2f} dB, simulated {plain.mean():.2f} ± {plain.std():.2f} dB")
        if ours.mean() >= plain.mean() - 1:
            break
    assert ours.mean() >= plain.mean() - 1


def assert_as_upstream(windows, name):
    expected = values(f"e2e_{name}")
    windows = list(windows)
    assert_within(torch.stack([window.latent for window in windows]), expected["latents"], 2e-3)
    frames, wanted = all_frames(windows), expected["frames"].numpy()
    assert frames.shape == wanted.shape
    assert np.abs(frames.astype(int) - wanted).max() <= 1
    assert psnr(frames, wanted) >= 60
