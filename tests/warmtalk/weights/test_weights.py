"""The published files load as they are, and whatever is wrong with one is named."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import warmtalk
from tests.support.reference import CPU, assert_within, values
from warmtalk import Profile, WeightsError
from warmtalk.backends.attention import attention_named
from warmtalk.backends.build import quantised_dit, reference_dit
from warmtalk.kernels.formats import FORMATS
from warmtalk.kernels.ops import PLAIN
from warmtalk.runtime.load import load_encoders, open_profile_checkpoint
from warmtalk.weights import layout
from warmtalk.weights.encoders import load_audio_encoder, load_vae
from warmtalk.weights.stand_in import StandIn
from warmtalk.weights.tensors import WeightsFolder, open_tensors
from warmtalk.weights.transfer import CHUNK_BYTES, read_bytes, upload

SHARD = f"{layout.WAN}/diffusion_pytorch_model-00003-of-00007.safetensors"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "weights"))


def edit(path, change):
    safe = path.suffix == ".safetensors"
    state = {name: value.clone() for name, value in (load_file(path) if safe else torch.load(path)).items()}
    change(state)
    (save_file if safe else torch.save)(state, path)


def load(folder):
    return warmtalk.load(Profile(weights=folder, backend="reference"))


def test_lora_is_merged_in_fp32(tiny_folder):
    checkpoint = open_profile_checkpoint(WeightsFolder(tiny_folder), Profile(lora_scale=0.7))
    for name, expected in values("lora_merged").items():
        assert_within(checkpoint.read(name, CPU).flatten()[:512], expected, 1e-6)


def test_the_published_layout_loads_with_no_tensor_unknown(caplog):
    meta = torch.device("meta")
    weights, attention = StandIn("published", meta), attention_named("sdpa", meta)
    encoders, vae = load_encoders(weights, meta), load_vae(weights, meta)
    checkpoint = open_profile_checkpoint(weights, Profile())
    open_profile_checkpoint(weights, Profile(), speakers=2)
    dit = reference_dit(checkpoint, meta, torch.bfloat16, attention)

    def count(*modules):
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    listed = {path: entry.get("parameters") for path, entry in layout.layout("published").items()}
    assert count(dit.stem, *dit.blocks) == listed[layout.DIT] + listed[layout.SINGLE_ADAPTER]
    assert sum(len(keys) for keys in checkpoint.loras[0].changes.values()) == 1749
    assert count(vae) == listed[layout.VAE]
    assert (encoders.text.model.config.num_heads, encoders.text.model.config.num_layers) == (64, 24)
    assert (encoders.image.model.config.num_attention_heads, encoders.image.model.config.image_size) == (16, 224)
    assert len(encoders.audio.model.encoder.layers) == 12
    assert not [record for record in caplog.records if record.name.startswith("warmtalk")]

    quantised = quantised_dit(checkpoint, meta, attention, PLAIN)
    assert sum(value.nbytes for block in quantised.blocks for value in block.state_dict().values()) < 21.1e9


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (SHARD, "blocks.0.cross_attn.v.bias"),
        (layout.SINGLE_ADAPTER, "blocks.2.norm_x.bias"),
        (layout.SINGLE_ADAPTER, "audio_proj.proj1.weight"),
        (layout.TEXT_ENCODER, "blocks.1.ffn.gate.0.weight"),
        (layout.IMAGE_ENCODER, "visual.transformer.1.attn.to_qkv.bias"),
        (layout.VAE, "decoder.head.2.bias"),
        (layout.AUDIO_ENCODER, "wav2vec2.encoder.pos_conv_embed.conv.weight_v"),
    ],
)
def test_a_missing_tensor_is_named(folder, path, name):
    edit(folder / path, lambda state: state.pop(name))
    with pytest.raises(WeightsError, match=name):
        load(folder)


def test_a_misshapen_tensor_is_named(folder):
    edit(folder / layout.VAE, lambda state: state.update({"conv2.bias": torch.zeros(7)}))
    with pytest.raises(WeightsError, match=r"conv2\.bias .* \(7,\), not \(16,\)"):
        load(folder)


@pytest.mark.parametrize("name", ["diffusion_model.blocks.9.ffn.0.diff_b", "diffusion_model.blocks.0.ffn.0.dora_scale"])
def test_an_unapplied_lora_tensor_is_named(folder, name):
    edit(folder / layout.LORA, lambda state: state.update({name: torch.zeros(640)}))
    with pytest.raises(WeightsError, match=name):
        load(folder)


def test_half_of_a_loras_pair_is_named(folder):
    edit(folder / layout.LORA, lambda state: state.pop("diffusion_model.blocks.1.ffn.0.lora_up.weight"))
    with pytest.raises(WeightsError, match=r"blocks\.1\.ffn\.0\.lora_down"):
        load(folder)


def test_an_unknown_tensor_is_a_warning(folder, caplog):
    paths = [SHARD, layout.SINGLE_ADAPTER, layout.TEXT_ENCODER, layout.IMAGE_ENCODER, layout.VAE, layout.AUDIO_ENCODER]
    for index, path in enumerate(paths):
        edit(folder / path, lambda state, index=index: state.update({f"surplus{index}": torch.zeros(1)}))
    load(folder)
    assert all(f"surplus{index}" in caplog.text for index in range(len(paths)))


def test_an_adapters_tensor_wins_over_the_base(folder):
    edit(folder / layout.SINGLE_ADAPTER, lambda state: state.update({"head.modulation": torch.ones(1, 2, 256)}))
    assert (open_profile_checkpoint(WeightsFolder(folder), Profile()).read("head.modulation", CPU) == 1).all()


@pytest.mark.parametrize("path", [SHARD, layout.DIT, layout.DIT_CONFIG, layout.VAE, layout.TOKENIZER])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_missing_or_truncated_file_is_named(folder, path, harm):
    harm(folder / path)
    with pytest.raises(WeightsError, match=Path(path).name):
        load(folder)


def test_a_pth_in_the_format_before_torch_1_6_loads(folder, tiny_folder):
    torch.save(torch.load(folder / layout.VAE), folder / layout.VAE, _use_new_zipfile_serialization=False)
    older, newer = (load_vae(WeightsFolder(each), CPU).state_dict() for each in (folder, tiny_folder))
    torch.testing.assert_close(older, newer, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, *(format.dtype for format in FORMATS.values())])
def test_a_large_tensor_is_read_in_chunks_and_never_mapped(tmp_path, device, dtype):
    state = {"small": torch.ones(3), "large": torch.randn(CHUNK_BYTES // 1000 + 1, 1000).to(dtype)}
    save_file(state, path := tmp_path / "block.safetensors")
    tensors = open_tensors(path)
    with mock.patch("warmtalk.weights.tensors.read_bytes", wraps=read_bytes) as read_in_chunks:
        loaded = {name: tensors.load(name, torch.device(device)) for name in state}
    assert read_in_chunks.call_count == 1 and str(path) not in Path("/proc/self/maps").read_text()
    for name, expected in state.items():
        for actual in (loaded[name], upload(expected, torch.device(device))):
            assert actual.dtype == expected.dtype and torch.equal(actual.cpu().float(), expected.float())


def test_a_pickle_cannot_run_code(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": Payload()}, folder / layout.VAE)
    with pytest.raises(WeightsError, match="not safe"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_the_audio_encoder_on_real_weights_matches_the_librarys_own_loading(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import Wav2Vec2Model

    ours = tmp_path / Path(layout.AUDIO_CONFIG).parent
    ours.mkdir()
    for name in ("config.json", "model.safetensors"):
        (ours / name).symlink_to(hf_hub_download("facebook/wav2vec2-base-960h", name))
    speech = values("audio_encoder")["normalized"]
    features = load_audio_encoder(WeightsFolder(tmp_path), CPU)(speech)

    theirs, outputs = Wav2Vec2Model.from_pretrained(ours).eval().requires_grad_(False), []
    theirs.feature_extractor.register_forward_hook(
        lambda _, __, x: torch.nn.functional.interpolate(x, 37, mode="linear", align_corners=True)
    )
    for layer in theirs.encoder.layers:
        layer.register_forward_hook(lambda _, __, x: outputs.append(x[0].reshape(37, 768)))
    theirs(speech[None])
    assert_within(features, torch.stack(outputs, dim=1), 1e-3)
