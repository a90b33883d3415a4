"""Flags derived from the declarations of `Settings`, `Profile` and `ServerConfig`.

A flag wins over its variable, and that over the profile's file.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from app.server.config import ServerConfig
from warmtalk.config.options import Option, options_of
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings
from warmtalk.errors import InputError
from warmtalk.request.files import FILES, InputFile
from warmtalk.speech import Voice

_MODELS_PANEL = "Models (each also a WARMTALK_* variable)"
_METAVARS = {Path: "PATH", str: "TEXT", float: "X", int: "N", bool: ""}
_PROFILE_FILE = Option(
    name="profile", flag="--profile", annotation=Path, default=None, help="A YAML file with any of these, and more."
)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that warmtalk did not make, or that has been edited since.")
]


def with_profile(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `profile` parameter with the shared flags, and any `settings` parameter with its flags.

    A `serving` or `voice` parameter receives the `server:` or `speech:` section of the profile's file, and a `files`
    parameter the value of each input file's flag, by role.
    """
    own = inspect.signature(command, eval_str=True).parameters
    injected = own.keys() & {"profile", "serving", "voice", "settings", "files"}
    file_flags = [file for file in FILES.values() if file.flag and "files" in own]
    settings_flags = _with_flags(Settings) if "settings" in own else []
    cluster_flags = [options_of(ServerConfig)[name] for name in ("ray", "replicas") if "serving" in own]
    profile_flags = [_PROFILE_FILE, *_with_flags(Profile)]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        def take(flags: list[Option]) -> dict[str, Any]:
            return {each.name: value for each in flags if (value := arguments.pop(each.name)) not in (None, "")}

        overrides = take(profile_flags)
        profile, serving, voice = _configure(overrides.pop("profile", None), overrides)
        serving = replace(serving, **take(cluster_flags))
        if cluster_flags and serving.replicas and not serving.ray:
            raise InputError("replicas needs a Ray cluster to run on: name one with --ray.")
        settings = Settings.from_text(take(settings_flags))
        files = {file.role: arguments.pop(file.role) for file in file_flags}
        values = {"profile": profile, "serving": serving, "voice": voice, "settings": settings, "files": files}
        command(**{name: values[name] for name in injected}, **arguments)

    parameters = [
        *(each.replace(kind=each.KEYWORD_ONLY) for each in own.values() if each.name not in injected),
        *map(_file_parameter, file_flags),
        *(_parameter(each, each.group) for each in settings_flags),
        *(_parameter(each, None, f"WARMTALK_{each.name.upper()}") for each in cluster_flags),
        *(_parameter(each, _MODELS_PANEL, f"WARMTALK_{each.name.upper()}") for each in profile_flags),
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _with_flags(kind: type) -> list[Option]:
    return [each for each in options_of(kind).values() if each.has_flag]


def _file_parameter(file: InputFile) -> inspect.Parameter:
    flag = typer.Option(file.flag, help=file.help, metavar="FILE", show_default=False, rich_help_panel=file.group)
    annotation: Any = Annotated[Path | None, flag]
    return inspect.Parameter(file.role, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parameter(option: Option, panel: str | None, variable: str | None = None) -> inspect.Parameter:
    """The option as typer reads it. Its default is None, which stands for a flag that was not given."""
    sentences = [option.help]
    if option.choices:  # in the help and not the metavar, so that they can wrap
        sentences.append(f"One of {', '.join(option.choices)}.")
    if option.repeatable:
        sentences.append("May be repeated.")
    if option.default_text and option.value_type is not bool:
        sentences.append(f"Default: {option.default_text}.")
    flag = typer.Option(
        option.flag,
        help=" ".join(sentences),
        metavar=option.metavar or _METAVARS.get(option.value_type, "NAME"),
        envvar=variable,
        show_envvar=panel != _MODELS_PANEL,  # whose title names them all
        show_default=False,
        rich_help_panel=panel,
    )
    # `Settings` parses its own values, so that a bad one gets the same sentence here as in a form.
    as_text = variable is None and option.value_type is not bool
    kind: Any = list[str] if option.repeatable else str if as_text or option.words else option.value_type
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )


def _configure(file: Path | None, overrides: dict[str, Any]) -> tuple[Profile, ServerConfig, Voice]:
    if file is None:
        return Profile(**overrides), ServerConfig(), Voice()
    from app.cli.profile_file import read_profile

    return read_profile(file, overrides)
