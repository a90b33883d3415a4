"""A repackaged file gives the published file's tensors, and our encoders read it as transformers' own classes do."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from tests.support import repackaged
from tests.support.reference import CPU, assert_within
from tests.support.repackaged import E4M3, E5M2, cast, dequantised, prefixed, save, scaled, tiny
from warmtalk.weights import layout
from warmtalk.weights.encoders import load_image_encoder, load_text_encoder
from warmtalk.weights.spellings import stored_names
from warmtalk.weights.tensors import WeightsFolder

LABEL = {"model_type.Wan2_1-I2V-14B-480P": torch.zeros(1)}


def unchanged(state):
    return state


def tied_umt5(state):
    return repackaged.transformers_umt5(state) | {"encoder.embed_tokens.weight": state["token_embedding.weight"]}


@pytest.mark.parametrize(
    ("path", "repackage", "values"),
    [
        (layout.DIT, lambda state: cast(state, torch.float16) | LABEL, lambda state: cast(state, torch.float16)),
        (layout.DIT, lambda state: prefixed(cast(state, E4M3), "model."), lambda state: cast(state, E4M3)),
        (layout.DIT, lambda state: prefixed(scaled(state), "model.diffusion_model."), dequantised),
        (layout.SINGLE_ADAPTER, lambda state: scaled(state, E5M2), lambda state: dequantised(state, E5M2)),
        (layout.SINGLE_ADAPTER, lambda state: scaled(state, spelling="weight_scale"), dequantised),
        (layout.SINGLE_ADAPTER, lambda state: scaled(state, spelling="_scale"), dequantised),
        (layout.TEXT_ENCODER, tied_umt5, unchanged),
        (layout.TEXT_ENCODER, lambda state: scaled(repackaged.transformers_umt5(state)), dequantised),
        (layout.IMAGE_ENCODER, repackaged.transformers_clip, unchanged),
        (layout.VAE, lambda state: prefixed(state, "model."), unchanged),
        (layout.AUDIO_ENCODER, repackaged.bare_wav2vec2, unchanged),
    ],
)
def test_each_layout_reads_as_the_published_one(tmp_path, path, repackage, values):
    state = tiny(path)
    tensors = WeightsFolder(tmp_path, {path: save(repackage(state), tmp_path / "file")}).tensors(path)
    left_out = ("textual.", "log_scale", "visual.head", "quantizer.", "project_")
    expected = {name: value for name, value in values(state).items() if not name.startswith(left_out)}
    assert tensors.shapes.keys() - {"visual.embeddings.position_ids"} == expected.keys()
    for name, value in expected.items():
        assert tensors.shapes[name] == value.shape and torch.equal(tensors.read(name).float(), value.float()), name


def test_no_published_name_is_changed():
    for path, entry in layout.layout("published").items():
        if "tensors" in entry:
            names = layout.shapes("published", path)
            assert stored_names(path, names) == {name: [name] for name in names}


def test_transformers_umt5_gives_our_output_from_the_same_file(tmp_path, tiny_folder):
    state = tiny(layout.TEXT_ENCODER)
    file = save(tied_umt5(state), tmp_path / "umt5.safetensors")
    ours = load_text_encoder(WeightsFolder(tiny_folder, {layout.TEXT_ENCODER: file}), CPU, torch.float32)

    heads, ffn_width = state["blocks.0.pos_embedding.embedding.weight"].shape[1], len(state["blocks.0.ffn.fc1.weight"])
    sizes = {"vocab_size": 384, "d_model": 128, "d_kv": len(state["blocks.0.attn.q.weight"]) // heads}
    theirs = UMT5EncoderModel(UMT5Config(**sizes, d_ff=ffn_width, num_layers=2, num_heads=heads)).eval()
    theirs.load_state_dict(load_file(file))
    prompt = "a woman is talking to the camera"
    assert_within(ours(prompt), theirs(torch.tensor([ours.ids(prompt)])).last_hidden_state[0].detach(), 1e-4)


def test_transformers_clip_gives_our_output_from_the_same_file(tmp_path):
    state = tiny(layout.IMAGE_ENCODER)
    file = save(repackaged.transformers_clip(state), tmp_path / "clip.safetensors")
    ours = load_image_encoder(WeightsFolder(tmp_path, {layout.IMAGE_ENCODER: file}), CPU, torch.float32)

    sizes = {"hidden_size": 160, "intermediate_size": len(state["visual.transformer.0.mlp.0.weight"]), "patch_size": 14}
    theirs = CLIPVisionModel(CLIPVisionConfig(**sizes, num_hidden_layers=3, num_attention_heads=2, hidden_act="gelu"))
    stored = {name.removeprefix("vision_model."): value for name, value in load_file(file).items()}
    assert not getattr(theirs, "vision_model", theirs).load_state_dict(stored, strict=False).missing_keys
    picture = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = theirs.eval()((picture[None] - ours.mean) / ours.std, output_hidden_states=True).hidden_states[-2][0]
    assert_within(ours(picture * 2 - 1), expected.detach(), 1e-4)
