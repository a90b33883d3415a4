"""Building the pipeline that was selected. If a part of it is rejected, the selection is made again."""

import gc
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from warmtalk.backends.attention import ATTENTIONS
from warmtalk.backends.build import OnBlock, quantised_dit, reference_dit
from warmtalk.backends.dit import Dit
from warmtalk.backends.vae import vae_functions
from warmtalk.config.profile import Profile
from warmtalk.config.residency import ALL_RESIDENT, NO_ROOM_FOR_GRAPHS
from warmtalk.config.runtime import ENGINE_FALLBACK, Runtime
from warmtalk.errors import UnavailableError
from warmtalk.kernels.ops import KERNEL_SETS
from warmtalk.pipeline.conditioning import Encoders
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.pipeline.memory import apply_residency, limit_fragmentation
from warmtalk.runtime import tensorrt
from warmtalk.runtime.device import DeviceChecks, choose_device, compute_dtype
from warmtalk.runtime.select import select_runtime
from warmtalk.runtime.verify import needs_proof, verify_pipeline, verify_selected_vae
from warmtalk.weights import layout
from warmtalk.weights.checkpoint import Checkpoint, open_adapter, open_checkpoint
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.encoders import load_audio_encoder, load_image_encoder, load_text_encoder, load_vae
from warmtalk.weights.lora import open_lora
from warmtalk.weights.prepared import Prepared, open_prepared
from warmtalk.weights.stand_in import StandIn
from warmtalk.weights.tensors import Weights, WeightsFolder

log = logging.getLogger(__name__)


def load_on_device(
    profile: Profile, artifacts: Artifacts | None = None, on_block: OnBlock | None = None
) -> DevicePipeline:
    """`load`, onto this process's current device.

    What has no valid proof is proved first, and the results are added to those of `artifacts`.
    """
    device, artifacts = choose_device(profile), artifacts or Artifacts()
    restored = artifacts.is_calibrated and profile.weights_folder.exists()
    weights = WeightsFolder.of(profile) if restored else open_weights(profile, device)
    if profile.uses_stand_ins or (profile.weights_folder / layout.STAND_IN_MARKER).exists():
        log.warning("These are stand-in weights: the video will be coloured noise.")

    checks = DeviceChecks(device, weights)
    while True:  # each further round follows a new result
        runtime = select_runtime(profile, checks, artifacts)
        if runtime.fast_vae and not verify_selected_vae(profile, checks, runtime.fp16_vae_encoder, artifacts):
            continue
        fallback = runtime.without_engines()
        if runtime.engines and needs_proof(fallback.variant, fallback.kernels, artifacts):  # which is their baseline
            verify_pipeline(load_pipeline(profile, fallback, weights, device, on_block), artifacts)
            gc.collect()
            continue
        try:
            pipeline = load_pipeline(profile, runtime, weights, device, on_block)
        except tensorrt.EngineLoadError as error:
            if profile.needs_engines:
                raise
            log.warning("Running the %s backend, because the engines did not load: %s", ENGINE_FALLBACK, str(error))
            artifacts = replace(artifacts, engines=None)
        else:
            if verify_pipeline(pipeline, artifacts):
                return pipeline
            del pipeline
        gc.collect()  # the GPU has room for one pipeline at a time


def load_pipeline(
    profile: Profile,
    runtime: Runtime,
    weights: Weights,
    device: torch.device,
    on_block: OnBlock | None = None,
    source: Checkpoint | Prepared | None = None,
) -> DevicePipeline:
    """The encoders load on another thread, while this one reads the DiT: from `source`, if one is given."""
    if source is None:
        source = open_prepared(runtime.prepared) if runtime.prepared else open_profile_checkpoint(weights, profile)
    budget = runtime.loading_budget
    residency = budget.require() if budget else ALL_RESIDENT
    if profile.cuda_graphs and residency.encoders:
        raise UnavailableError(NO_ROOM_FOR_GRAPHS)
    limit_fragmentation(budget)
    with ThreadPoolExecutor(1) as pool:
        encoders = pool.submit(load_encoders, weights, device)
        if residency.encoders:  # they have to be off the GPU before the DiT fills it
            log.warning("The GPU has no room for the whole model on %s, so %s.", runtime.backend, residency)
            apply_residency(replace(residency, blocks=frozenset()), encoders.result(), [], device)

        def after_block(done: int, total: int) -> None:
            if encoders.done():
                encoders.result()  # so that a bad file shows early
            if on_block:
                on_block(done, total)

        vae = load_vae(weights, device)
        try:
            dit = load_dit(runtime, source, device, after_block, residency.blocks)
        except tensorrt.EngineLoadError:
            encoders.result()  # a bad file of theirs is not the engines' fault
            raise
    encode, decode = vae_functions(vae, runtime.fast_vae, runtime.fp16_vae_encoder)
    parts = profile, device, encoders.result(), dit, encode, decode, partial(_adapter_source, weights, profile, source)
    if not runtime.engines:
        return DevicePipeline(*parts, runtime=runtime)
    load_fallback = None if profile.needs_engines else partial(load_dit, runtime.without_engines(), source, device)
    return tensorrt.EnginePipeline(*parts, load_fallback, runtime=runtime)


def open_weights(profile: Profile, device: torch.device) -> Weights:
    if profile.draws_weights:
        return StandIn(profile.layout_name, device)
    return WeightsFolder.of(profile)


def open_profile_checkpoint(weights: Weights, profile: Profile, speakers: int = 1) -> Checkpoint:
    model = profile.model_spec
    loras = []
    if model.distillation_lora and profile.lora_scale:
        loras.append((weights.tensors(model.distillation_lora), profile.lora_scale))
    loras += [open_lora(path, strength) for path, strength in profile.extra_loras]
    return open_checkpoint(weights, loras, model, speakers)


def _adapter_source(
    weights: Weights, profile: Profile, source: Checkpoint | Prepared, speakers: int
) -> Checkpoint | Prepared:
    """Beside prepared weights no shard is opened, nor the distillation LoRA, which changes no audio layer."""
    if not isinstance(source, Prepared):
        return open_profile_checkpoint(weights, profile, speakers)
    if speakers == 1:
        return source
    loras = [open_lora(path, strength) for path, strength in profile.extra_loras]
    adapter = weights.tensors(layout.MULTI_ADAPTER)
    return open_adapter(adapter, loras, source.stem_sizes, source.block_sizes, source.blocks)


def load_dit(
    runtime: Runtime,
    source: Checkpoint | Prepared,
    device: torch.device,
    on_block: OnBlock | None = None,
    offloaded: Collection[int] = (),
) -> Dit:
    attention, in_16_bits = ATTENTIONS[runtime.attention], runtime.plan.attentions
    if runtime.engines:
        dit, in_16_bits = tensorrt.load_engines(runtime.engines, source, device, attention, on_block)
    elif runtime.backend == "reference":
        assert isinstance(source, Checkpoint)
        dit = reference_dit(source, device, compute_dtype(device, torch.bfloat16), attention, on_block, offloaded)
    else:
        dit = quantised_dit(source, device, attention, KERNEL_SETS[runtime.kernels], on_block, runtime.plan, offloaded)
    sixteen_bit = ATTENTIONS[runtime.sixteen_bit_attention or runtime.attention]
    attentions = [sixteen_bit if block in in_16_bits else attention for block in range(len(dit.blocks))]
    return replace(dit, attentions=attentions)


def load_encoders(weights: Weights, device: torch.device) -> Encoders:
    return Encoders(
        load_text_encoder(weights, device, compute_dtype(device, torch.bfloat16)),
        load_image_encoder(weights, device, compute_dtype(device, torch.float16)),
        load_audio_encoder(weights, device),
    )
