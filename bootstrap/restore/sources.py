"""What the derived folders are made from, as the entries of their records."""

from typing import Any

from bootstrap.restore.step import CheckResult, StepContext
from warmtalk.system.machine import Gpu, find_gpu
from warmtalk.weights import layout, manifest

_DIT_FILES = {layout.DIT_CONFIG, layout.DIT, *manifest.DIT_SHARDS, layout.SINGLE_ADAPTER, layout.LORA}


def dit_sources(context: StepContext) -> dict[str, Any]:
    profile = context.profile
    files = context.fingerprints(*(file.path for file in manifest.files_for(profile) if file.path in _DIT_FILES))
    extra = [[*context.sha256(path), strength] for path, strength in profile.extra_loras]
    return files | {"the LoRA's strength": float(profile.lora_scale), "the extra LoRAs": extra}


def model_sources(context: StepContext) -> dict[str, Any]:
    """The DiT, the encoders and the VAE."""
    paths = [file.path for file in manifest.files_for(context.profile) if file.path != layout.MULTI_ADAPTER]
    return context.fingerprints(*paths) | dit_sources(context)


def without_gpu(context: StepContext) -> CheckResult | None:
    """The finding of a step that runs the model, if this machine cannot."""
    gpu = find_gpu()
    return (
        None if context.profile.tiny or isinstance(gpu, Gpu) else CheckResult("skipped", f"it needs a GPU, but {gpu}")
    )
