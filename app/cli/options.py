"""The flags that every command shares. A flag wins over its variable, and that over the profile's file."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from app.server.config import ServerConfig
from warmtalk.config.profile import AttentionName, BackendName, Profile
from warmtalk.errors import WeightsError
from warmtalk.speech import Voice

_SHARED: dict[str, tuple[Any, str]] = {
    "profile": (Path, "A YAML file with any of these, and more."),
    "workspace": (Path, "Where weights, prepared files and jobs are kept. By default ./workspace."),
    "weights": (Path, "A folder of the published files, in place of the workspace's."),
    "backend": (BackendName, "How the DiT runs. By default the fastest that can."),
    "attention": (AttentionName, "Which self-attention runs. By default the fastest that can."),
    "gpus": (int, "Split each clip across 2, 4 or 8 of this machine's GPUs."),
    "lora_scale": (float, "The step-distillation LoRA's strength: 1 by default, and 0 leaves it out."),
    "loras": (list[str], "A further LoRA, as PATH or PATH:STRENGTH. May be repeated."),
    "two_speakers": (bool, "Restore the adapter for two speakers too."),
    "tiny": (bool, "Small stand-in weights that run on any CPU. The video is coloured noise."),
    "stand_in": (bool, "Full-size stand-in weights, made on the GPU. The video is coloured noise."),
}


def with_profile(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags in place of its `profile` parameter.

    A command that has a `serving` or a `voice` parameter gets the file's `server:` or `speech:` section there.
    """
    own = inspect.signature(command, eval_str=True).parameters
    filled = own.keys() & {"profile", "serving", "voice"}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: value for name in _SHARED if (value := arguments.pop(name)) is not None}
        configured = _configured(given.pop("profile", None), given)
        command(**{name: configured[name] for name in filled}, **arguments)

    parameters = [*(each for each in own.values() if each.name not in filled), *map(_parameter, _SHARED)]
    keyword_only = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    wrapper.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def check_weights_folder(profile: Profile) -> None:
    """Loading would find this out too, but only after torch's import. The usual cause is another working folder."""
    folder = profile.weights_folder.absolute()
    if os.path.isdir(folder):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return
    if profile.weights:
        raise WeightsError(f"There is no folder of weights at {folder}: check --weights.")
    if not (profile.tiny or profile.stand_in):  # stand-ins need no files
        raise WeightsError(
            f"There are no weights in {folder}: name a restored workspace with --workspace, "
            "or if you have none, make one with `warmtalk restore`."
        )


def _parameter(name: str) -> inspect.Parameter:
    kind, text = _SHARED[name]
    flag = "--lora" if name == "loras" else f"--{name.replace('_', '-')}"
    metavar = {Path: "PATH", list[str]: "PATH", float: "X", int: "N", bool: ""}.get(kind, "NAME")
    if get_origin(kind) is Literal:  # in the help, where they can wrap
        text += f" One of {', '.join(get_args(kind))}."
    panel, variable = "Models (each also a WARMTALK_* variable)", f"WARMTALK_{name.upper()}"
    option = typer.Option(flag, help=text, metavar=metavar, envvar=variable, show_envvar=False, rich_help_panel=panel)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _configured(file: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    if file is None:
        return {"profile": Profile(**flags), "serving": ServerConfig(), "voice": Voice()}
    from app.cli.profile_file import read_profile

    return read_profile(file, flags)._asdict()
