"""From a profile to a pipeline."""

import gc
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from warmtalk.backends import vae as fast_vae
from warmtalk.backends.attention import attention_named
from warmtalk.backends.build import OnBlock, fp8_dit, reference_dit
from warmtalk.backends.dit import Dit
from warmtalk.backends.tensorrt.running import engine_dit
from warmtalk.config.profile import Profile
from warmtalk.config.residency import ALL_RESIDENT, NO_ROOM_FOR_GRAPHS, PLAIN
from warmtalk.errors import UnavailableError, describe
from warmtalk.kernels import ops
from warmtalk.kernels.vae import color as fast_color
from warmtalk.model.block import BlockSizes
from warmtalk.model.color import correct_color
from warmtalk.model.layers import relative_error
from warmtalk.model.stem import LATENT_CHANNELS
from warmtalk.model.vae import Vae
from warmtalk.pipeline.conditioning import Encoders
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.pipeline.memory import apply_residency, measure_budget
from warmtalk.pipeline.runtime import Runtime
from warmtalk.runtime.select import choose_device, compute_dtype, select_runtime
from warmtalk.runtime.tensorrt import EnginePipeline
from warmtalk.runtime.verify import verify_dit, verify_vae
from warmtalk.weights import layout
from warmtalk.weights.checkpoint import Checkpoint, open_adapter, open_checkpoint
from warmtalk.weights.derived import proof
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import CheckResult, has_passed, is_transient, vae_candidate
from warmtalk.weights.encoders import load_audio_encoder, load_image_encoder, load_text_encoder
from warmtalk.weights.lora import open_lora
from warmtalk.weights.prepared import Prepared, open_prepared
from warmtalk.weights.stand_in import StandIn
from warmtalk.weights.tensors import Weights, WeightsFolder, fill

log = logging.getLogger(__name__)

LARGEST_VAE_ERROR = 0.05  # bf16 costs about a fifth of this
LARGEST_FP16_ERROR = 0.01  # of the encoder, which is usually off by a tenth of this

Coder = Callable[..., Tensor]


def load_on_device(
    profile: Profile, artifacts: Artifacts | None = None, on_block: OnBlock | None = None
) -> DevicePipeline:
    """`load`, onto this process's current device. A variant that the restore has not tried is proved first."""
    device, artifacts = choose_device(profile), artifacts or Artifacts()
    artifacts = replace(artifacts, results=dict(artifacts.results))
    restored = artifacts.prepared and profile.weights_folder.exists()
    weights = WeightsFolder(profile.weights_folder) if restored else open_weights(profile, device)
    if profile.tiny or profile.stand_in or (profile.weights_folder / layout.STAND_IN_MARKER).exists():
        log.warning("These are stand-in weights: the video will be coloured noise.")

    while True:  # each further round follows a rejection
        runtime = select_runtime(profile, device, artifacts)
        try_vae = partial(verify_fast_vae, profile, weights, device)
        if runtime.fast_vae and not _verify_if_new(vae_candidate(profile), try_vae, profile, artifacts):
            continue
        pipeline = load_pipeline(profile, runtime, weights, device, on_block)
        variant = pipeline.runtime.variant
        if variant.backend == "tensorrt" and not has_passed(artifacts.results, variant.on("fp8")):
            if artifacts.proof_identity:
                log.warning("The engines are unproved with %s; `warmtalk restore` proves them.", variant.attention)
            return pipeline
        if _verify_if_new(str(variant), partial(verify_dit, pipeline, artifacts), profile, artifacts):
            return pipeline
        del pipeline
        gc.collect()


def _verify_if_new(candidate: str, verify: Callable[[], CheckResult], profile: Profile, artifacts: Artifacts) -> bool:
    """Try what a valid proof has not tried yet, and add the result to `artifacts` and to the workspace."""
    earlier = artifacts.results.get(candidate)
    if not artifacts.proof_identity or (earlier and earlier.outcome == "passed"):
        return True
    try:
        result = artifacts.results[candidate] = verify()
    except (RuntimeError, UnavailableError) as error:
        if not is_transient(describe(error)):
            raise
        log.warning("This run is unproved, because %s could not be tried now (%s).", candidate, describe(error))
        return True
    path = profile.paths.proof
    if proof.identity(path) == artifacts.proof_identity:
        with suppress(OSError):  # in a read-only workspace, the next start tries it again
            proof.write_results(path, proof.read_results(path) | {candidate: result})
    return result.outcome != "rejected"


def verify_fast_vae(profile: Profile, weights: Weights, device: torch.device) -> CheckResult:
    vae = load_vae(weights, device)
    encode, decode = vae_functions(vae, fast=True)
    if decode == vae.decode:
        return CheckResult("unavailable", "Its kernels failed their check on a small clip.")
    return verify_vae(vae, encode, decode, profile)


def load_pipeline(
    profile: Profile, runtime: Runtime, weights: Weights, device: torch.device, on_block: OnBlock | None = None
) -> DevicePipeline:
    source = open_prepared(runtime.prepared) if runtime.prepared else open_profile_checkpoint(weights, profile)
    return assemble_pipeline(profile, runtime, weights, source, device, on_block)


def assemble_pipeline(
    profile: Profile,
    runtime: Runtime,
    weights: Weights,
    source: Checkpoint | Prepared,
    device: torch.device,
    on_block: OnBlock | None = None,
) -> DevicePipeline:
    """The encoders load on another thread, while this one reads the DiT from `source`."""
    fp8 = replace(runtime, backend="fp8", engines=None)
    fp8, runtime = (replace(each, budget=measure_budget(profile, each, device)) for each in (fp8, runtime))
    if runtime.backend == "tensorrt" and profile.backend == "auto" and runtime.budget and runtime.budget.problem():
        log.warning("Running the fp8 backend, because the engines need %s.", runtime.budget.problem())
        runtime = fp8
    residency = runtime.budget.require() if runtime.budget else ALL_RESIDENT
    if profile.cuda_graphs and residency.encoders:
        raise UnavailableError(NO_ROOM_FOR_GRAPHS)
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
        except Exception as error:  # whatever is wrong with TensorRT, `auto` serves
            if runtime.backend != "tensorrt" or profile.backend != "auto":
                raise
            log.warning("Running the fp8 backend, because the engines did not load: %s", str(error))
            dit = None
    if dit is None:  # outside the handler, whose traceback keeps the engines' memory
        runtime, dit = fp8, load_dit(fp8, source, device, on_block)
    encode, decode = vae_functions(vae, runtime.fast_vae)
    if runtime.fast_vae and decode == vae.decode:
        runtime = replace(runtime, fast_vae=False, budget=runtime.budget and replace(runtime.budget, activations=PLAIN))
    parts = profile, device, encoders.result(), dit, encode, decode, partial(_adapter_source, weights, profile, source)
    if runtime.backend != "tensorrt":
        return DevicePipeline(*parts, runtime=runtime)
    load_fp8 = partial(load_dit, fp8, source, device) if profile.backend == "auto" else None
    return EnginePipeline(*parts, load_fp8, runtime=replace(runtime, budget=fp8.budget))  # fp8 takes any other shape


def open_weights(profile: Profile, device: torch.device) -> Weights:
    if profile.weights is None and (profile.tiny or profile.stand_in):
        return StandIn(profile.layout_name, device)
    return WeightsFolder(profile.weights_folder)


def open_profile_checkpoint(weights: Weights, profile: Profile, speakers: int = 1) -> Checkpoint:
    model = profile.model_spec
    loras = [(weights.tensors(layout.LORA), profile.lora_scale)] if profile.distillation_strength else []
    loras += [open_lora(path, strength) for path, strength in profile.extra_loras]
    return open_checkpoint(weights, loras, model.adapter if speakers == 1 else model.two_speaker_adapter, model.dit)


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
    attention = attention_named(runtime.attention, device)
    if runtime.engines:
        return engine_dit(runtime.engines, source, device, attention, on_block)
    if runtime.backend == "fp8":
        fused = fused_ops(runtime, source.block_sizes, device)
        return fp8_dit(source, device, attention, fused, on_block, runtime.plan, offloaded)
    assert isinstance(source, Checkpoint)
    dtype = compute_dtype(device, torch.bfloat16)
    return reference_dit(source, device, dtype, attention, on_block, runtime.plan, offloaded)


def fused_ops(runtime: Runtime, sizes: BlockSizes, device: torch.device) -> ops.FusedOps:
    return ops.fastest(device, sizes.width, sizes.ffn_width) if runtime.compile else ops.PLAIN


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


def vae_functions(vae: Vae, fast: bool) -> tuple[Coder, Coder]:
    """The encoder and the decoder."""
    if fast:
        try:
            return _checked_fast_functions(vae)
        except Exception as error:  # whatever Triton raises on a GPU that the kernels were not written for
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            log.warning(
                "The VAE's kernels cannot run here: %s. Falling back to the plain VAE, which is slower.", reason
            )
    return vae.encode, vae.decode


@torch.no_grad()
def _checked_fast_functions(vae: Vae) -> tuple[Coder, Coder]:
    """Compare both, and the colour correction, with the plain ones on a small clip, which compiles every kernel."""
    latent = torch.randn(LATENT_CHANNELS, 2, 6, 6, generator=torch.Generator().manual_seed(0)).to(
        vae.conv1.weight.device
    )
    frames = vae.decode(latent)
    encoded, encode, decode = vae.encode(frames), fast_vae.fast_encoder(vae), fast_vae.fast_decoder(vae)
    # Apart from `encode`, which would take a broken kernel's NaN for an overflow, and hide it.
    if not relative_error(fast_vae.encoder_in(vae, torch.float16)(frames), encoded) <= LARGEST_FP16_ERROR:
        log.warning("The VAE's encoder misses its known answer in fp16. Falling back to fp32, which is slower.")
        encode = fast_vae.encoder_in(vae, torch.float32)
    corrected = [correct(frames, frames[:, :1], 1.0) for correct in (fast_color.correct_color, correct_color)]
    for actual, expected in (decode(latent), frames), (encode(frames), encoded), corrected:
        if not (error := relative_error(actual, expected).item()) <= LARGEST_VAE_ERROR:
            raise UnavailableError(f"their answer is {error:.0%} off")
    return encode, decode
