"""A tensor that changes what a layer means is applied or refused by name, and a video says whose weights made it."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import CPU
from warmtalk import Profile, WeightsError
from warmtalk.request.model_record import model_record
from warmtalk.runtime.load import load_encoders, load_vae, open_profile_checkpoint
from warmtalk.system.digests import Digests
from warmtalk.weights import layout, manifest
from warmtalk.weights.lora import match_lora, open_lora
from warmtalk.weights.tensors import WeightsFolder

WEIGHT = torch.tensor([[1.0, -2.0, 4.0], [0.5, 8.0, -1.0]])
FP8, HALF = WEIGHT.to(torch.float8_e4m3fn), torch.tensor(0.5)


def described(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def read_layer(folder, state, header=None):
    metadata = header and {"_quantization_metadata": json.dumps({"layers": {"q": header}})}
    save_file({f"q.{name}": value.clone() for name, value in state.items()}, folder / "file.safetensors", metadata)
    tensors = WeightsFolder(folder).tensors("file.safetensors")
    tensors.require({"q.weight": (2, 3)})
    return tensors.read("q.weight").float()


@pytest.mark.parametrize(
    ("state", "header", "factor"),
    [
        ({"weight": FP8}, None, 1),
        ({"weight": FP8, "scale_weight": HALF, "scale_input": HALF, "scaled_fp8": FP8[0, :0]}, None, 0.5),
        ({"weight": WEIGHT.to(torch.float8_e5m2), "scale_weight": HALF.view(1)}, None, 0.5),
        ({"weight": FP8, "weight_scale": HALF, "input_scale": HALF}, {"format": "float8_e4m3fn"}, 0.5),
        ({"weight": FP8, "weight_scale": HALF, "comfy_quant": described(format="float8_e4m3fn")}, None, 0.5),
        ({"weight._data": (2 * WEIGHT).to(torch.int8), "weight._scale": torch.tensor([[1.0], [2]])}, None, [[2], [4]]),
    ],
)
def test_scales_are_applied(tmp_path, caplog, state, header, factor):
    assert torch.equal(read_layer(tmp_path, state, header), WEIGHT * torch.tensor(factor))
    assert not caplog.records


@pytest.mark.parametrize(
    ("state", "header", "cause"),
    [
        ({"weight_scale": HALF, "comfy_quant": described(format="int8_tensorwise", convrot=True)}, None, "convrot"),
        ({"weight_scale": HALF}, {"format": "int8_tensorwise", "params": {"convrot": True}}, "convrot"),
        ({"weight_scale": HALF}, {"format": "nvfp4"}, "nvfp4"),
        ({}, {"format": "float8_e4m3fn"}, "lacks q.weight_scale"),
        ({"comfy_quant": torch.ones(3, dtype=torch.uint8)}, None, "q.comfy_quant .* damaged"),
        ({"weight_scale": torch.ones(2, 3)}, None, "q.weight_scale .* shape"),
        ({"weight_scale": HALF, "scale_weight": HALF}, None, "two scales"),
        ({"scale_weight": torch.tensor(torch.nan)}, None, "q.scale_weight .* finite"),
        ({"other.scale_weight": HALF}, None, "lacks q.other.weight"),
        ({"weight": WEIGHT.to(torch.int8)}, None, "q.weight .* no scale"),
        ({"weight": WEIGHT.abs().to(torch.uint8), "weight_scale": HALF}, None, "q.weight .*uint8"),
        *(({name: torch.ones(3)}, None, f"q.{name}") for name in ("weight_scale_inv", "input_scale", "bias", "SCB")),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, state, header, cause):
    with pytest.raises(WeightsError, match=cause):
        read_layer(tmp_path, {"weight": FP8} | state, header)


def test_every_part_of_the_model_applies_its_scales(tiny_folder, tmp_path):
    def values(folder):
        weights = WeightsFolder(folder)
        encoders, checkpoint = load_encoders(weights, CPU), open_profile_checkpoint(weights, Profile())
        modules = encoders.text.model, encoders.image.model, encoders.audio.model, load_vae(weights, CPU)
        dit = checkpoint.read_stem(CPU), checkpoint.read_block(0, CPU)
        return [*dit, *(module.state_dict() for module in modules), encoders.text.embeddings]

    scaled = shutil.copytree(tiny_folder, tmp_path / "weights")
    for path in (path for path in scaled.rglob("*") if path.suffix in (".safetensors", ".pth", ".bin")):
        load, save = (load_file, save_file) if path.suffix == ".safetensors" else (torch.load, torch.save)
        state = {name: value.clone() for name, value in load(path).items()}
        for name in [name for name, value in state.items() if name.endswith(".weight") and value.ndim > 1]:
            state |= {name: 2 * state[name], name.removesuffix("weight") + "scale_weight": HALF.clone()}
        save(state, path)
    torch.testing.assert_close(values(scaled), values(tiny_folder), rtol=0, atol=0)


def test_a_lora_applies_its_scales(tmp_path):
    state = {"q.lora_up.weight": torch.eye(2), "q.lora_down.weight": FP8, "q.lora_down.scale_weight": HALF}
    save_file(state | {"q.alpha": torch.tensor(2)}, path := tmp_path / "lora.safetensors")
    lora = match_lora(*open_lora(path, 1), {"q.weight": (2, 3)})
    assert torch.equal(lora.merge("q.weight", torch.zeros(2, 3)), WEIGHT / 2)


def test_only_verified_weights_are_recorded_as_published(tmp_path, monkeypatch):
    content, profile = b"published", Profile(workspace=tmp_path)
    vae = next(file for file in manifest.FILES if file.path == layout.VAE)
    vae = replace(vae, size=len(content), sha256=hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(manifest, "FILES", (vae,))
    (path := profile.weights_folder / layout.VAE).parent.mkdir(parents=True)

    def recorded(written, hashed=False):
        path.write_bytes(written)
        if hashed:
            Digests(tmp_path, remember=True).of([path], lambda *_: None)
        return model_record(profile)["weights"]

    assert recorded(content, hashed=True) == "published"
    assert recorded(b"finetuned") == "unverified"
    assert recorded(b"finetuned", hashed=True) == recorded(b"scaled") == "custom"
    (profile.weights_folder / layout.STAND_IN_MARKER).touch()
    assert recorded(content) == "stand-in"
