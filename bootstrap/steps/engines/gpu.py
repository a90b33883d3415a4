"""Build plans, look inside one, and run them. TensorRT may crash or hang in any of these."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from bootstrap.restore.worker import StepChannel
from warmtalk.backends.tensorrt.answers import Question
from warmtalk.backends.tensorrt.building import build_plans, fp8_products
from warmtalk.backends.tensorrt.recipe import Recipe, answer_path, plan_path
from warmtalk.backends.tensorrt.running import Engine, Shared
from warmtalk.config.profile import Profile
from warmtalk.errors import UnavailableError
from warmtalk.pipeline.runtime import choose_device, open_profile_checkpoint, open_weights
from warmtalk.weights.checkpoint import Checkpoint


def build(voice: StepChannel, profile: Profile, folder: Path, recipe: Recipe, plans: list[int]) -> None:
    device = choose_device(profile)
    for plan in build_plans(folder, _checkpoint(profile, device), recipe, plans, device):
        voice.send(plan)


def try_one(voice: StepChannel, profile: Profile, folder: Path, recipe: Recipe, plan: int) -> None:
    """Build it, and send how many of its products came out in FP8."""
    device = choose_device(profile)
    list(build_plans(folder, _checkpoint(profile, device), recipe, [plan], device))
    layers = Engine(plan_path(folder, plan), Shared(device)).layers()
    (folder / "layers.json").write_text(layers)
    voice.send(fp8_products(layers))


def validate(voice: StepChannel, profile: Profile, folder: Path, recipe: Recipe, plans: list[int]) -> None:
    """Sends None once it is set up, and then what is wrong with each plan, or None."""
    device = choose_device(profile)
    shared = Shared(device)
    question = Question.draw(_checkpoint(profile, device).stem_sizes, recipe.fit, device)
    inputs = question.inputs()
    voice.send(None)
    for plan in plans:
        try:
            engine = Engine(plan_path(folder, plan), shared)
        except UnavailableError as reason:
            voice.send(str(reason))
            continue
        answer = load_file(answer_path(folder, plan), str(device))
        error = question.error(engine(inputs, shared.scratch()), answer)
        voice.send(None if error <= answer["allowed"].item() else f"It is {error:.0%} off its known answer.")


def _checkpoint(profile: Profile, device: torch.device) -> Checkpoint:
    return open_profile_checkpoint(open_weights(profile, device), profile)
