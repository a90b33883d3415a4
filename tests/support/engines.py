"""What the tests of the engines share. Nothing here needs a media library, which a bare GPU machine may lack."""

import json
from dataclasses import asdict, replace

import numpy as np
import torch
from safetensors import safe_open

from tests.support.reference import CASES, VALUES
from tests.support.restore import workspace_state_of
from warmtalk import Inputs, Settings
from warmtalk.backends.tensorrt import quantisation
from warmtalk.config.settings import SAMPLES_PER_FRAME, ResolvedSettings
from warmtalk.media.footage import Footage
from warmtalk.runtime import calibrate as calibration
from warmtalk.runtime.observer import Observer
from warmtalk.weights.derived.calibration import REPORT, new_folder

ONE_SPEAKER = [name for name, case in CASES.items() if case["adapter"] == "single"]


def stored_inputs(name):
    """`case_inputs(name)`, already read."""
    with safe_open(VALUES / "case_inputs.safetensors", "np") as file:
        about = json.loads(file.metadata()[name])
        arrays = {
            key.partition("/")[2]: file.get_tensor(key) for key in list(file.keys()) if key.startswith(f"{name}/")
        }
    settings = ResolvedSettings(**about["settings"])
    inputs = Inputs(settings, about["frames"], lambda frame: arrays[str(frame)], (arrays["voice"],))
    if about["still"]:
        return inputs
    # Only the windows' own pictures are stored. Upstream's rule measures no frame but the first.
    settings = replace(settings, color_reference="first-frame")
    footage = Footage(inputs.picture, lambda _: arrays["0"], inputs.frames, inputs.frames, settings)
    return replace(inputs, settings=settings, footage=footage.windows)


def random_inputs(profile, **settings):
    """One window, by default at the profile's first size."""
    resolved = Settings(**{"size": str(profile.default_sizes[0])} | settings).resolved(profile, None)
    (width, height), random = map(int, resolved.size.split("x")), np.random.default_rng(0)
    picture = random.integers(0, 256, (height, width, 3), dtype=np.uint8)
    speech = 0.1 * random.standard_normal(resolved.window * SAMPLES_PER_FRAME, dtype=np.float32)
    return Inputs(resolved, resolved.window, lambda _: picture, (speech,))


def measure(pipeline, profile):
    return asdict(calibration.calibrate(pipeline, random_inputs(profile), lambda done, total: None).measurements)


def write_calibration(profile, measured):
    """As much of the `calibrate` step's folder as the engines are built from."""
    with new_folder(workspace_state_of(profile)).building() as folder:
        (folder / REPORT).write_text(json.dumps(measured))


def scales_for(pipeline, inputs):
    """Static scales from this very job, whose timesteps need not be a preset's."""
    probe = calibration.first_window_probe(pipeline, inputs)
    with Observer(pipeline.dit, probe.text, probe.image) as observer:
        list(pipeline.windows(inputs))
    return observer.measurements([]).static_scales


def simulated(pipeline, build_config):
    """A `reference` pipeline, with the engines' rounding in plain PyTorch."""
    checkpoint, blocks = pipeline.checkpoint_for(1), []
    for index in range(build_config.blocks):
        scales = build_config.scales_of(index)
        state = quantisation.quantise_block(
            checkpoint.read_block(index, pipeline.device), scales, build_config.per_channel
        )
        blocks.append(quantisation.make_simulated_block(checkpoint.block_sizes, state, scales))
    return replace(pipeline, dit=replace(pipeline.dit, backend="simulated", blocks=blocks, dtype=torch.bfloat16))
