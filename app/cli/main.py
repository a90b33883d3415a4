"""The `warmtalk` command."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from app.cli.backup import backup
from app.cli.bench import bench
from app.cli.generate import dub, generate
from app.cli.jobs import jobs
from app.cli.restore import doctor, restore
from app.cli.serve import serve, up
from app.cli.terminal import Announcer, console, memory_explained
from warmtalk.errors import GenerationError, WarmtalkError

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (up, serve, generate, dub, restore, backup, doctor, bench):
    cli.command()(command)
cli.add_typer(jobs, name="jobs")


def _show_version(asked: bool) -> None:
    if asked:
        from bootstrap.restore.doctor import release

        print(f"warmtalk {release()}")
        raise typer.Exit


@cli.callback()
def _warmtalk(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """A picture and a recording become a talking video: InfiniteTalk on one H100."""


def main() -> None:
    """Exits with 2 when something was refused, and with 1 when a job failed after it had started."""
    for package in ("warmtalk", "bootstrap", "app"):
        logging.getLogger(package).addHandler(Announcer())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """The exit status of a command line. An error that the user can act on is printed as one sentence."""
    usage_error: Any = typer.BadParameter.__base__  # click's, or that of typer's own copy of click, which is private
    try:
        with memory_explained():
            words = _join_prompt_at(map(_escape_file_name, arguments)) or ["--help"]
            command = typer.main.get_command(cli)
            _hide_switch_types(command)
            return command(words, prog_name="warmtalk", standalone_mode=False) or 0
    except usage_error as error:
        sentence = " ".join(error.format_message().replace("Value error, ", "").split())
        console.print(sentence if sentence.endswith((".", "?")) else f"{sentence}.", style="red")
        return 2
    except WarmtalkError as error:
        console.print(str(error), style="red")
        return 1 if isinstance(error, GenerationError) else 2


def _hide_switch_types(command: Any) -> None:
    """Typer's help shows <bool> after a switch, its own --help included, as if the switch took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_switch_types(subcommand)


def _join_prompt_at(words: Iterable[str]) -> list[str]:
    """`--prompt-at SECONDS TEXT` as one value, because typer cannot repeat a flag that takes two."""
    joined: list[str] = []
    for word in words:
        lacks_text = joined[-2:-1] == ["--prompt-at"] and len(joined[-1].split()) == 1
        if lacks_text and not re.fullmatch(r"--?\w\S*", word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _escape_file_name(word: str) -> str:
    """A file called -y.png is meant as a file."""
    return f"./{word}" if re.fullmatch(r"-[^-].*\.\w+", word) and os.path.isfile(word) else word  # noqa: PTH113
