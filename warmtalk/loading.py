"""`warmtalk.load`: a pipeline on this process's device, or split across several GPUs."""

from pathlib import Path

from warmtalk.backends.build import OnBlock
from warmtalk.config.profile import Profile
from warmtalk.pipeline.core import Pipeline
from warmtalk.pipeline.loading import load_on_device


def load(
    profile: Profile, *, prepared: Path | None = None, engines: Path | None = None, on_block: OnBlock | None = None
) -> Pipeline:
    """Load every model, and keep it on the device.

    `prepared` is a restore's folder of that name, which the `fp8` backend then maps in place of merging the weights.
    `engines` is another, which `tensorrt` needs. Given one, `auto` loads `fp8` only for a request that does not fit it.
    `on_block(done, total)` follows the DiT, which takes most of the time.
    """
    if profile.gpus > 1:
        from warmtalk.parallel.pipeline import ParallelPipeline

        return ParallelPipeline(profile, prepared, on_block)
    return load_on_device(profile, prepared, engines, on_block)
