"""`warmtalk generate`: its flags, and which of them go together."""

import copy
import inspect
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from app.cli.options import Overwrite, with_profile
from warmtalk.config.profile import Profile
from warmtalk.config.settings import Settings, take_paths
from warmtalk.errors import InputError
from warmtalk.request.files import FILES, given_files
from warmtalk.request.request import Request
from warmtalk.request.script import SCRIPT_HELP, text_to_speak
from warmtalk.speech import Voice


def _flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, rich_help_panel="Job")


def _argument(name: str, text: str) -> Any:
    return typer.Argument(metavar=name, help=text, show_default=False)


@with_profile
def generate(
    context: typer.Context,
    profile: Profile,
    voice: Voice,
    settings: Settings,
    files: dict[str, Path | None],
    output: Annotated[str | None, _flag("FILE", "The MP4, or a folder for a batch.", "--output", "-o")] = None,
    source: Annotated[Path | None, _argument("SOURCE", FILES["source"].help)] = None,
    audio: Annotated[str | None, _argument("AUDIO", FILES["audio"].help)] = None,
    prompt: Annotated[str | None, _argument("PROMPT", "What happens in the video. Optional.")] = None,
    text: Annotated[str | None, _flag("WORDS", "Speak these, in place of AUDIO.")] = None,
    script: Annotated[Path | None, _flag("FILE", SCRIPT_HELP)] = None,
    job: Annotated[Path | None, _flag("PATH", "A CSV of jobs, upstream's job JSON, or a folder of those.")] = None,
    server: Annotated[str | None, _flag("URL", "Run on a warm server, not in this process.")] = None,
    detach: Annotated[bool, _flag("", "With --server: queue the job, print its id and return.", "--detach")] = False,
    preview: Annotated[bool, _flag("", "For a dub: only draw the crop and the mask.", "--preview")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn a picture and a recording into a talking video.

    \b
    warmtalk generate face.png speech.wav "A woman is singing." -o talk.mp4
    warmtalk generate face.png --text "Good morning." -o talk.mp4
    warmtalk generate face.png speech.wav --continue-from talk.mp4 --at 12 --seed random -o retake.mp4
    warmtalk generate face.png --job lessons.csv -o lessons/ --server localhost:7860
    """
    settings = replace(settings, prompt=prompt or settings.prompt)
    has_words = text is not None or script is not None
    if server is not None:
        _refuse_model_flags(context, server, speaks=has_words or job is not None)
    elif detach:
        raise InputError("--detach needs a server to leave the job with: name one with --server.")
    is_table = job is not None and job.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
    is_batch = job is not None and (is_table or os.path.isdir(job))  # noqa: PTH112  (pathlib's raises on a long name)
    if preview and settings.region != "face" and not job:
        raise InputError("--preview shows where a face is dubbed: use `warmtalk dub`, or add --region face.")
    if preview and (extra := _first_given(context, "job", "server", "takes")):
        raise InputError(f"--preview draws one video on this machine, so it cannot go with {extra}.")
    if output is None and (is_batch or not detach):
        raise InputError(f"Give --output, or -o: the {'folder for the videos' if is_batch else 'MP4 to write'}.")
    if output is not None and detach and not is_batch:
        raise InputError("-o has no effect with --detach: fetch the video later with `warmtalk jobs get ID -o FILE`.")
    if overwrite and output is None:
        raise InputError("--overwrite has no effect without -o.")
    contents = {"text", "script", *FILES}
    in_job_file = contents - {"source"} if is_table else contents | {"speaking", "boxes"}
    if job and (extra := _first_given(context, *in_job_file)):
        raise InputError(f"{extra} cannot be given with --job, whose file sets that for each video.")
    if has_words and audio is not None and prompt is None and not _looks_like_a_file(audio):
        settings, audio = replace(settings, prompt=audio or settings.prompt), None  # the second argument is the prompt

    from app.cli.batch import folder_entries, run_batch, table_entries
    from app.cli.remote import Server
    from app.cli.running import run_preview, run_request
    from warmtalk.media.write.mp4 import check_video_output
    from warmtalk.request.job_file import read_job_file

    remote, path = Server(server, detach) if server else None, None if output is None else Path(output)
    if remote and _first_given(context, "profile") and [*voice.listed] != (theirs := [*remote.voice().listed]):
        raise InputError(f"The server speaks the text, and its voices are {', '.join(theirs)}: leave out --profile.")
    if job and path and is_batch:
        entries = table_entries(job, settings, source) if is_table else folder_entries(job, settings, profile)
        run_batch(entries, path, profile, voice, remote, overwrite)
        return
    if output and output.endswith("/"):
        raise InputError(f"{output} is a folder, not a file.")
    if job:
        request = read_job_file(job, settings, profile)
    elif source or text or script:
        paths = given_files({**files, "source": source, "audio": audio})
        request = Request(paths, text_to_speak(text, script), settings, script=script)
    else:
        raise InputError("Give SOURCE and AUDIO, or SOURCE and --text or --script, or --job.")
    outputs = take_paths(path, 1 if preview else request.settings.takes) if path else []
    inputs = [*request.input_paths, *filter(None, [job])]
    for each in outputs:
        check_video_output(each, inputs, overwrite=overwrite, subtitles=request.settings.subtitles)
    if preview and path:
        run_preview(request, path, profile, voice, overwrite)
    else:
        run_request(request, outputs, profile, voice, remote, overwrite)


def dub(**arguments: Any) -> None:
    """Give a video new speech. Only the face changes: this is `generate --region face`.

    \b
    warmtalk dub clip.mp4 spanish.wav -o check.mp4 --preview
    warmtalk dub clip.mp4 spanish.wav -o clip-es.mp4
    warmtalk dub clip.mp4 --script spanish.srt --music theme.mp3 --subtitles -o clip-es.mp4
    warmtalk dub slide.png --text "Good morning." -o talk.mp4
    """
    generate(**arguments, region="face")


def _for_dub(parameter: inspect.Parameter) -> inspect.Parameter:
    """A flag that a dub refuses is left out of the help. It is still parsed, so that the refusal says why."""
    if parameter.name not in ("second_audio", "speaking", "split_channels", "output_size", "color_reference"):
        return parameter
    kind, flag = get_args(parameter.annotation)
    flag = copy.copy(flag)
    flag.hidden = True
    return parameter.replace(annotation=Annotated[kind, flag])


_DUB_FLAGS = [_for_dub(each) for name, each in inspect.signature(generate).parameters.items() if name != "region"]
dub.__signature__ = inspect.Signature(_DUB_FLAGS)  # type: ignore[attr-defined]
dub.__annotations__ = {each.name: each.annotation for each in _DUB_FLAGS}


def _looks_like_a_file(argument: str) -> bool:
    return os.path.isfile(argument) or bool(re.fullmatch(r"\S+\.\w{3,4}", argument))  # noqa: PTH113


def _refuse_model_flags(context: typer.Context, server: str, speaks: bool) -> None:
    """Only flags count: a shell's WARMTALK_* variables may well be those that the server was started with."""
    if not server.strip():
        raise InputError("--server needs an address, such as http://localhost:7860.")
    if flag := _first_given(context, *Profile.__dataclass_fields__.keys() - Settings.__dataclass_fields__.keys()):
        raise InputError(f"{flag} cannot be given with --server: a server chooses its models when it starts.")
    if _first_given(context, "profile") and not speaks:
        raise InputError("--profile cannot be given with --server: a server reads its own when it starts.")


def _first_given(context: typer.Context, *names: str) -> str | None:
    """The first of these parameters that is on the command line, as the help spells it."""
    for parameter in context.command.params:
        origin = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and origin and origin.name == "COMMANDLINE":
            return parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.opts[0].upper()
    return None
