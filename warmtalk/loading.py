"""`warmtalk.load`: a pipeline on this process's device, or split across several GPUs."""

import os
from pathlib import Path

from warmtalk.backends.build import OnBlock
from warmtalk.config.profile import Profile
from warmtalk.pipeline.core import Pipeline
from warmtalk.request.model_record import model_record
from warmtalk.runtime.load import load_on_device
from warmtalk.system.threads import limit_threads
from warmtalk.weights.derived.artifacts import find_artifacts, is_restored, kernel_cache_variables, named_engines


def load(profile: Profile, *, engines: Path | None = None, on_block: OnBlock | None = None) -> Pipeline:
    """Load every model, and keep it on the device.

    It follows the restore in the profile's workspace, as far as that is still valid: the prepared weights, the promoted
    layers, the engines, and the proof of each kernel. For stand-ins, `engines` names such a folder outright, and the
    workspace is then not consulted. `on_block(done, total)` follows the DiT, which takes most of the time.
    """
    if is_restored(profile) and os.access(profile.home, os.W_OK):
        os.environ.update(kernel_cache_variables(profile) | dict(os.environ))
    artifacts = named_engines(profile, engines) if engines else find_artifacts(profile)
    record = model_record(profile)  # now, since a file may be replaced while the pipeline lives
    pipeline: Pipeline
    if profile.gpus > 1:
        from warmtalk.parallel.pipeline import ParallelPipeline

        pipeline = ParallelPipeline(profile, artifacts, on_block)
    else:
        with limit_threads(profile.tiny):
            pipeline = load_on_device(profile, artifacts, on_block)
    pipeline.model_record = record
    return pipeline
