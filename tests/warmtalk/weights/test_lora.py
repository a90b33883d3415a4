"""An extra LoRA, in any usual spelling, gives the weights that merging it by hand gives."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support.reference import CPU
from warmtalk import InputError, Profile, WeightsError
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.weights import layout
from warmtalk.weights.stand_in import StandIn

WEIGHTS = StandIn("tiny", CPU)
BASE = WEIGHTS.tensors(layout.DIT)
LINEARS = [name.removesuffix(".weight") for name, shape in BASE.shapes.items() if len(shape) == 2]
QUERY, RANK = "blocks.1.self_attn.q", 4


def factors(module, seed=0):
    rows, columns = BASE.shapes[f"{module}.weight"]
    noise = torch.Generator().manual_seed(seed + LINEARS.index(module))
    return torch.randn(rows, RANK, generator=noise), torch.randn(RANK, columns, generator=noise)


def plain(module=QUERY, seed=0):
    return dict(zip((f"{module}.lora_up.weight", f"{module}.lora_down.weight"), factors(module, seed), strict=True))


def merged(*loras, lora_scale=0):
    return open_profile_checkpoint(WEIGHTS, Profile(tiny=True, lora_scale=lora_scale, loras=loras))


def assert_changed(checkpoint, name, change):
    torch.testing.assert_close(checkpoint.read(name, CPU), BASE.read(name) + change)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "style:v2.safetensors"


@pytest.fixture(scope="module")
def in_diffusers():
    """Each of our tensors' names as diffusers' own converter spells it."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    converted = convert_wan_transformer_to_diffusers({name: name for name in BASE.shapes})
    return {ours.removesuffix(".weight"): theirs.removesuffix(".weight") for theirs, ours in converted.items()}


@pytest.mark.parametrize("names", ["wan", "diffusers"])
@pytest.mark.parametrize(
    "prefix, dot, up, down",
    [
        ("diffusion_model.", ".", "lora_up", "lora_down"),
        ("diffusion_model.", ".", "lora_B", "lora_A"),
        ("model.diffusion_model.", ".", "lora_up", "lora_down"),
        ("transformer.", ".", "lora_B", "lora_A"),
        ("base_model.model.", ".", "lora_B", "lora_A"),
        ("", ".", "lora_B.default", "lora_A.default"),
        ("lora_unet_", "_", "lora_up", "lora_down"),
    ],
)
def test_every_linear_layer_in_every_spelling(file, in_diffusers, names, prefix, dot, up, down):
    tensors = {}
    for module in LINEARS:
        stem = prefix + (in_diffusers[module] if names == "diffusers" else module).replace(".", dot)
        tensors[f"{stem}.{up}.weight"], tensors[f"{stem}.{down}.weight"] = factors(module)
    save_file(tensors, file)
    checkpoint = merged(f"{file}:0.5")
    for module in LINEARS:
        assert_changed(checkpoint, f"{module}.weight", 0.5 * torch.matmul(*factors(module)))


def test_norms_by_the_names_of_diffusers(file, in_diffusers):
    norms = [name for name, shape in BASE.shapes.items() if len(shape) == 1 and name.endswith(".weight")]
    changes = {name: torch.full(BASE.shapes[name], float(index)) for index, name in enumerate(norms, 1)}
    save_file({f"{in_diffusers[name.removesuffix('.weight')]}.diff": diff for name, diff in changes.items()}, file)
    checkpoint = merged(file)
    for name, diff in changes.items():
        assert_changed(checkpoint, name, diff)


def test_alpha_bias_and_modulation(file):
    bias, modulation = torch.ones(256), torch.ones(6, 256)
    extras = {f"{QUERY}.alpha": torch.tensor(2), f"{QUERY}.diff_b": bias, "blocks.1.diff_m": modulation}
    save_file(plain() | extras, file)
    checkpoint = merged(f"{file}:-2")
    assert_changed(checkpoint, f"{QUERY}.weight", -2 * 2 / RANK * torch.matmul(*factors(QUERY)))
    assert_changed(checkpoint, f"{QUERY}.bias", -2 * bias)
    assert_changed(checkpoint, "blocks.1.modulation", -2 * modulation)


@pytest.mark.parametrize("stabilised, scale", [(False, 1 / 4), (True, 1 / 2)])
def test_alpha_in_the_header(file, stabilised, scale):
    config = {"transformer.r": RANK, "transformer.lora_alpha": 1, "transformer.use_rslora": stabilised}
    save_file(plain(), file, {"lora_adapter_metadata": json.dumps(config)})
    assert_changed(merged(file), f"{QUERY}.weight", scale * torch.matmul(*factors(QUERY)))


def test_loras_add_to_the_distillation_and_to_each_other(file):
    save_file(plain(), file)
    torch.save(plain(seed=7), other := file.with_suffix(".pt"))
    distilled = merged(lora_scale=1).read(f"{QUERY}.weight", CPU) - BASE.read(f"{QUERY}.weight")
    assert distilled.any()
    change = distilled + torch.matmul(*factors(QUERY)) + 0.25 * torch.matmul(*factors(QUERY, seed=7))
    assert_changed(merged(file, f"{other}:.25", "unused.safetensors:0", lora_scale=1), f"{QUERY}.weight", change)


@pytest.mark.parametrize(
    "tensors, header, cause",
    [
        (None, None, "is not a file"),
        ({}, None, "holds no tensors"),
        (plain() | {"blocks.99.ffn.0.diff_b": torch.ones(640)}, None, "blocks.99.ffn.0.diff_b .* fits nothing"),
        (plain() | {f"{QUERY}.lora_up.weight": torch.ones(8, RANK)}, None, "fits nothing"),
        (plain(), "[", "damaged"),
        (plain(), '{"r": 4, "lora_alpha": 4, "alpha_pattern": {"q": 8}}', "by pattern"),
    ],
)
def test_a_lora_is_applied_whole_or_refused(file, tensors, header, cause):
    if tensors is not None:
        save_file(tensors, file, header and {"lora_adapter_metadata": header})
    with pytest.raises(WeightsError, match=cause) as refusal:
        merged(file)
    assert file.name in str(refusal.value)


@pytest.mark.parametrize("text, cause", [("", "PATH:STRENGTH"), (":1", "PATH:STRENGTH"), ("a.pt:9", "from -4 to 4")])
def test_what_is_no_lora(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        Profile(loras=(text,))


def test_a_lora_is_known_by_its_content_and_must_be_finite(tmp_path):
    change = {f"{QUERY}.diff_b": torch.ones(256)}
    save_file(change, download := tmp_path / "1234567")
    assert_changed(merged(download), f"{QUERY}.bias", 1)
    save_file({name: value * torch.nan for name, value in change.items()}, download)
    with pytest.raises(WeightsError, match=r"diff_b in .*1234567 holds values that are not finite"):
        merged(download)
