"""The misleading names in a ComfyUI folder of tiny weights, and what the `weights` step makes of that folder."""

import torch

from bootstrap.restore.runner import restore
from bootstrap.restore.step import Note
from warmtalk.weights import layout, manifest

DIT, ADAPTER, MULTI = "vae/sdxl_vae.safetensors", "model_patches/multi.safetensors", "model_patches/single.safetensors"
UMT5, VAE, LORA = "loras/old/anime.safetensors", "diffusion_models/download (1)", "checkpoints/flux.safetensors"
CLIP, WAV2VEC2 = "text_encoders/t5xxl.sft", "clip_vision/clip_vision_h.safetensors"
SMALL_FILES = (layout.DIT_CONFIG, layout.TOKENIZER, layout.AUDIO_CONFIG)


def run(profile, only="weights", **options):
    """The step's last state, and all that it said."""
    events = []
    (state,) = restore(profile, only=only, on_event=events.append, **options)
    return state, "\n".join(event.text for event in events if isinstance(event, Note))


def chosen(profile):
    return {part: str(path.relative_to(profile.weights)) for part, path in profile.own_files.items()}


def fetched(profile):
    return {file.path for file in manifest.FILES if (profile.paths.weights / file.path).exists()} - {*SMALL_FILES}


def tuned(state):
    """Closer to `state` than its own rounding to FP8 is."""
    torch.manual_seed(0)
    return {name: value * (1 + 0.01 * torch.randn_like(value)) for name, value in state.items()}
