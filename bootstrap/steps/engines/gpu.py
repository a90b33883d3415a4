"""Build plans, look inside one, time it, and run them. TensorRT may crash or hang in any of these."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from warmtalk.backends import quantised
from warmtalk.backends.attention import attention_named
from warmtalk.backends.tensorrt.answers import KnownInput
from warmtalk.backends.tensorrt.building import build_plans, fp8_output_width, is_all_fp8
from warmtalk.backends.tensorrt.running import Engine, EngineResources
from warmtalk.backends.tensorrt.timing import time_block
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import ENGINE_FALLBACK
from warmtalk.errors import UnavailableError
from warmtalk.kernels.ops import KERNEL_SETS
from warmtalk.runtime.device import DeviceChecks, choose_device
from warmtalk.runtime.load import open_profile_checkpoint, open_weights
from warmtalk.runtime.select import select_kernels, select_variant
from warmtalk.system.process import Parent
from warmtalk.weights.checkpoint import Checkpoint
from warmtalk.weights.derived import calibration, prepared
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.engine_build import EngineBuildConfig, answer_path, plan_path
from warmtalk.weights.derived.results import is_transient
from warmtalk.weights.prepared import open_prepared


def build(parent: Parent, profile: Profile, folder: Path, build_config: EngineBuildConfig, plans: list[int]) -> None:
    device = choose_device(profile)
    for plan in build_plans(folder, _checkpoint(profile, device), build_config, plans, device):
        parent.send(plan)


def build_trial(
    parent: Parent, profile: Profile, folder: Path, build_config: EngineBuildConfig, plan: int, timed: bool
) -> None:
    """Sends whether its large products are all in FP8 and, if `timed`, its `BlockTimes`."""
    device = choose_device(profile)
    resources, checkpoint = EngineResources(device), _checkpoint(profile, device)
    list(build_plans(folder, checkpoint, build_config, [plan], device))
    engine = Engine(plan_path(folder, plan), resources)
    (folder / "layers.json").write_text(layers := engine.layers())
    is_fp8 = is_all_fp8(layers, build_config.spec.tokens, fp8_output_width(build_config, plan, checkpoint.block_sizes))
    times = None
    if timed and is_fp8 is not False:
        checks = DeviceChecks(device, open_weights(profile, device))
        variant = select_variant(replace(profile, backend=ENGINE_FALLBACK), checks, Artifacts())
        sizes, linears = checkpoint.block_sizes, calibration.read_plans(profile)["fp8"].formats(plan)
        state = quantised.quantise_block(checkpoint.read_block(plan, device), linears)
        block = quantised.make_block(sizes, state, KERNEL_SETS[select_kernels(variant, ["fp8"], checks)])
        inputs = KnownInput.draw(checkpoint.stem_sizes, build_config.spec, device).expanded()
        times = time_block(engine, block, attention_named(variant.attention, device), inputs)
    parent.send((is_fp8, times))


def validate(parent: Parent, profile: Profile, folder: Path, build_config: EngineBuildConfig, plans: list[int]) -> None:
    """Sends None once it is set up, and then what is wrong with each plan, or None."""
    device, prepared_folder = choose_device(profile), profile.paths.prepared
    resources = EngineResources(device)
    is_prepared = (prepared_folder / prepared.MODEL).exists()
    sizes = (open_prepared(prepared_folder) if is_prepared else _checkpoint(profile, device)).stem_sizes
    known = KnownInput.draw(sizes, build_config.spec, device)
    inputs = known.expanded()
    parent.send(None)
    for plan in plans:
        try:
            engine = Engine(plan_path(folder, plan), resources)
        except UnavailableError as reason:
            if is_transient(str(reason)):
                raise
            parent.send(str(reason))
            continue
        answer = load_file(answer_path(folder, plan), str(device))
        error = known.error(engine(inputs, resources.scratch()), answer)
        parent.send(None if error <= answer["allowed"].item() else f"It is {error:.0%} off its known answer.")


def _checkpoint(profile: Profile, device: torch.device) -> Checkpoint:
    return open_profile_checkpoint(open_weights(profile, device), profile)
