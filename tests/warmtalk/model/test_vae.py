"""The plain autoencoder equals upstream's values and diffusers' class, under the published names."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import warmtalk.weights
from warmtalk.model.vae import HALO, Vae

FILE = "Wan2.1-I2V-14B-480P/Wan2.1_VAE.pth"
VALUES = load_file(Path(__file__).parents[2] / "data/reference/vae.safetensors")


@pytest.fixture(scope="module")
def vae(tiny_folder):
    with torch.device("meta"):
        vae = Vae(16)
    vae.load_state_dict(torch.load(tiny_folder / FILE), assign=True)
    return vae


def diffusers_name(name):
    def up_block(match):
        block, index = divmod(int(match[1]), 4)
        return f"up_blocks.{block}." + ("upsamplers.0" if index == 3 else f"resnets.{index}")

    for old, new in {
        r"^conv1": "quant_conv",
        r"^conv2": "post_quant_conv",
        r"coder\.conv1": "coder.conv_in",
        r"head\.0": "norm_out",
        r"head\.2": "conv_out",
        r"middle\.0": "mid_block.resnets.0",
        r"middle\.1": "mid_block.attentions.0",
        r"middle\.2": "mid_block.resnets.1",
        r"residual\.0": "norm1",
        r"residual\.2": "conv1",
        r"residual\.3": "norm2",
        r"residual\.6": "conv2",
        r"shortcut": "conv_shortcut",
        r"downsamples": "down_blocks",
        r"upsamples\.(\d+)": up_block,
    }.items():
        name = re.sub(old, new, name)
    return name


@pytest.mark.parametrize(("layout", "width"), [("published", 96), ("tiny", 16)])
def test_names_and_shapes_are_the_published_ones(layout, width):
    files = json.loads((Path(warmtalk.weights.__file__).parent / f"layouts/{layout}.json").read_text())["files"]
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in Vae(width).state_dict().items()}
    assert shapes == files[FILE]["tensors"]


def test_encode_equals_upstream(vae):
    frames = VALUES["frames"].permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(vae.encode(frames), VALUES["encoded"], atol=1e-4, rtol=0)


def test_decode_equals_upstream(vae):
    torch.testing.assert_close(vae.decode(VALUES["latent"]), VALUES["decoded"], atol=1e-4, rtol=0)


def test_a_first_frame_alone_is_the_start_of_its_clip(vae):
    frames = VALUES["frames"].permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(vae.encode(frames[:, :1]), VALUES["encoded"][:, :1], atol=1e-4, rtol=0)
    torch.testing.assert_close(vae.decode(VALUES["latent"][:, :1]), VALUES["decoded"][:, :1], atol=1e-4, rtol=0)


def test_a_region_is_right_but_for_its_reach(vae):
    latent = torch.randn(16, 2, 1, 20, generator=torch.Generator().manual_seed(0))
    part, whole = vae.decode(latent, (slice(None), slice(2, 18))), vae.decode(latent)[..., 16:-16]
    torch.testing.assert_close(*(x[..., 8 * HALO : -8 * HALO] for x in (part, whole)), atol=1e-5, rtol=0)

    x = torch.zeros(64, 1, 1, 12)
    x[..., 0] = torch.nan  # which marks every pixel that it has any bearing on
    reached = vae.decoder.halves()[1](x, {})[0, 0, 0].isnan().sum() - 8
    assert 8 * (HALO - 1) < reached <= 8 * HALO


def test_the_clamp_does_not_hide_nan(vae):
    assert vae.decode(torch.full((16, 1, 2, 2), torch.nan)).isnan().all()


def test_diffusers_agrees_on_a_longer_clip(vae):
    from diffusers import AutoencoderKLWan

    other = AutoencoderKLWan(base_dim=16).requires_grad_(False)
    other.load_state_dict({diffusers_name(name): tensor for name, tensor in vae.state_dict().items()})
    mean, std = torch.tensor([other.config.latents_mean, other.config.latents_std])[..., None, None, None]
    frames = torch.rand(3, 17, 16, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1

    latent = (other.encode(frames[None]).latent_dist.mode()[0] - mean) / std
    torch.testing.assert_close(vae.encode(frames), latent, atol=1e-4, rtol=0)
    decoded = other.decode((latent * std + mean)[None]).sample[0]
    torch.testing.assert_close(vae.decode(latent), decoded, atol=1e-4, rtol=0)
