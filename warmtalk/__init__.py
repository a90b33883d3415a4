"""InfiniteTalk on one H100: a picture and a recording become a talking video.

    inputs = warmtalk.read_inputs("face.png", "speech.wav", warmtalk.Settings(prompt="A woman is singing."))
    pipeline = warmtalk.load(warmtalk.Profile(weights=Path("weights")))
    warmtalk.generate(pipeline, inputs, "talk.mp4")

The names here are the public API. Everything in the modules below may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warmtalk.errors import GenerationError, InputError, QueueFullError, UnavailableError, WarmtalkError, WeightsError

if TYPE_CHECKING:
    from warmtalk.config.limits import Limits as Limits
    from warmtalk.config.profile import Profile as Profile
    from warmtalk.config.settings import Settings as Settings
    from warmtalk.loading import load as load
    from warmtalk.media.utterances import Interrupted as Interrupted
    from warmtalk.media.utterances import SpeechEnded as SpeechEnded
    from warmtalk.media.utterances import SpeechStarted as SpeechStarted
    from warmtalk.pipeline.core import Pipeline as Pipeline
    from warmtalk.pipeline.generation import generate as generate
    from warmtalk.pipeline.live import LiveSession as LiveSession
    from warmtalk.pipeline.timeline import LiveFrame as LiveFrame
    from warmtalk.request.inputs import Inputs as Inputs
    from warmtalk.request.inputs import read_inputs as read_inputs
    from warmtalk.request.job_file import Job as Job
    from warmtalk.request.job_file import read_job as read_job

# Imported on first use: torch takes seconds, and the installer imports `warmtalk.system` before any package is there.
_MODULES = {
    "Limits": "config.limits",
    "Profile": "config.profile",
    "Settings": "config.settings",
    "generate": "pipeline.generation",
    "Inputs": "request.inputs",
    "read_inputs": "request.inputs",
    "load": "loading",
    "Pipeline": "pipeline.core",
    "LiveSession": "pipeline.live",
    "LiveFrame": "pipeline.timeline",
    "SpeechStarted": "media.utterances",
    "SpeechEnded": "media.utterances",
    "Interrupted": "media.utterances",
    "Job": "request.job_file",
    "read_job": "request.job_file",
}
__all__ = ["GenerationError", "InputError", "QueueFullError", "UnavailableError", "WarmtalkError", "WeightsError"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmtalk' has no attribute {name!r}")
    return getattr(import_module(f"warmtalk.{_MODULES[name]}"), name)
