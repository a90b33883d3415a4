"""`warmtalk restore` and `warmtalk doctor`."""

import json
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from app.cli.backup import FromBackup, unpack_backup
from app.cli.options import with_profile
from app.cli.restore_progress import show_restore
from bootstrap.restore import runner
from bootstrap.restore.face_detector import fetch_face_detector
from bootstrap.restore.step import StepProgress
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and all else to stderr.")]
CalibrateWith = Annotated[
    tuple[Path, Path] | None,
    typer.Option(metavar="IMAGE AUDIO", help="Calibrate on this picture and recording, in place of the sample."),
]


@with_profile
def restore(
    profile: Profile,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit 1 if a step has to run.")] = False,
    only: Annotated[str | None, typer.Option(metavar="STEP", help=f"One of: {', '.join(runner.STEPS)}.")] = None,
    calibrate_with: CalibrateWith = None,
    backup: FromBackup = None,
    as_json: AsJson = False,
) -> None:
    """Make this machine ready to generate. Safe to interrupt, and to run again."""
    if check and backup is not None:
        raise InputError("--check changes nothing, so it cannot go with --from.")
    runner.check_arguments(only, calibrate_with)
    with redirect_stdout(sys.stderr if as_json else sys.stdout), show_restore(Console()) as show:
        states = [] if backup is None else [unpack_backup(profile, backup, show)]
        states += runner.restore(profile, only=only, check=check, calibrate_with=calibrate_with, on_event=show)
        if runner.succeeded(states) and not (check or only):
            fetch_face_detector(profile, show)
    if as_json:
        print(json.dumps({"steps": [state.as_json() for state in states]}, indent=2))
    if not runner.succeeded(states):
        raise typer.Exit(1)


@with_profile
def doctor(profile: Profile, as_json: AsJson = False) -> None:
    """Describe this machine on one screen, for a bug report."""
    from bootstrap.restore.doctor import examine

    with show_restore(Console(stderr=True)) as show:
        report = examine(profile, lambda event: show(event) if isinstance(event, StepProgress) else None)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    steps = {step["name"]: f"{step['status']}: {step['detail']}" for step in report.pop("steps")}
    for name, fact in (report | steps).items():
        lines = textwrap.wrap(fact, 100, break_on_hyphens=False, break_long_words=False)
        print(f"{name:<11}" + f"\n{'':<11}".join(lines))
