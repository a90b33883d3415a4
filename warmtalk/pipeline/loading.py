"""From a profile to a pipeline."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from warmtalk.backends import vae as fast_vae
from warmtalk.backends.attention import attention_named
from warmtalk.backends.build import OnBlock
from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt.running import engine_dit
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.model.layers import relative_error
from warmtalk.model.stem import LATENT_CHANNELS
from warmtalk.model.vae import Vae
from warmtalk.pipeline.conditioning import Encoders
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.pipeline.engine_pipeline import EnginePipeline
from warmtalk.pipeline.runtime import (
    choose_device,
    compute_dtype,
    load_dit,
    open_profile_checkpoint,
    open_weights,
    select_runtime,
)
from warmtalk.weights import layout
from warmtalk.weights.encoders import load_audio_encoder, load_image_encoder, load_text_encoder
from warmtalk.weights.prepared import open_prepared
from warmtalk.weights.tensors import Weights, fill

log = logging.getLogger(__name__)

LARGEST_VAE_ERROR = 0.05  # bf16 costs about a fifth of this

Coder = Callable[..., Tensor]


def load_on_device(
    profile: Profile, prepared: Path | None = None, engines: Path | None = None, on_block: OnBlock | None = None
) -> DevicePipeline:
    """`load`, onto this process's current device."""
    device = choose_device(profile)
    asked, profile = profile.backend, select_runtime(profile, device)
    if asked == "tensorrt" and engines is None:
        raise UnavailableError(
            "The tensorrt backend needs engines, which `warmtalk restore --backend tensorrt` builds."
        )
    weights = open_weights(profile, device)
    if profile.tiny or profile.stand_in or (profile.weights_folder / layout.STAND_IN_MARKER).exists():
        log.warning("These are stand-in weights: the video will be coloured noise.")
    checkpoint_for = partial(open_profile_checkpoint, weights, profile)
    # The DiT's names and shapes are checked first and its values read last, so that a bad file shows early.
    source = open_prepared(prepared) if prepared and profile.backend != "reference" else checkpoint_for(1)
    encoders, vae = load_encoders(weights, device), load_vae(weights, device)
    coders = vae_functions(vae, profile)
    dit: Dit | None = None
    if engines and asked in ("auto", "tensorrt") and profile.backend != "reference":
        try:
            dit = engine_dit(engines, source, device, attention_named(profile.attention, device), on_block)
        except Exception as error:  # whatever ails TensorRT, `auto` serves
            if asked == "tensorrt":
                raise
            log.warning("Running the fp8 backend, because the engines did not load: %s", str(error))
    if dit:
        load_fp8 = partial(load_dit, profile, source, device) if asked == "auto" else None
        return EnginePipeline(profile, device, encoders, dit, *coders, checkpoint_for, load_fp8)
    dit = load_dit(profile, source, device, on_block)
    return DevicePipeline(profile, device, encoders, dit, *coders, checkpoint_for)


def load_encoders(weights: Weights, device: torch.device) -> Encoders:
    return Encoders(
        load_text_encoder(weights, device, compute_dtype(device, torch.bfloat16)),
        load_image_encoder(weights, device, compute_dtype(device, torch.float16)),
        load_audio_encoder(weights, device),
    )


def load_vae(weights: Weights, device: torch.device) -> Vae:
    tensors = weights.tensors(layout.VAE)
    with torch.device("meta"):
        vae = Vae(tensors.shape("encoder.conv1.weight")[0])
    return fill(vae, tensors, device, torch.float32)


def vae_functions(vae: Vae, profile: Profile) -> tuple[Coder, Coder]:
    """The encoder and the decoder of a settled profile."""
    if profile.compile and profile.backend != "reference":
        try:
            return _checked(vae, fast_vae.fast_encoder(vae), fast_vae.fast_decoder(vae))
        except Exception as error:  # whatever Triton raises on a GPU that the kernels were not written for
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            log.warning(
                "The VAE's kernels cannot run here: %s. Falling back to the plain VAE, which is slower.", reason
            )
    return vae.encode, vae.decode


@torch.no_grad()
def _checked(vae: Vae, encode: Coder, decode: Coder) -> tuple[Coder, Coder]:
    """Compare both with the plain VAE on a small clip, which also compiles every kernel."""
    latent = torch.randn(LATENT_CHANNELS, 2, 6, 6, generator=torch.Generator().manual_seed(0)).to(
        vae.conv1.weight.device
    )
    frames = vae.decode(latent)
    for actual, expected in (decode(latent), frames), (encode(frames), vae.encode(frames)):
        if not (error := relative_error(actual, expected).item()) <= LARGEST_VAE_ERROR:
            raise UnavailableError(f"their answer is {error:.0%} off")
    return encode, decode
