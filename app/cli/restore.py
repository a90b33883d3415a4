"""`warmtalk restore` and `warmtalk doctor`."""

import json
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich import progress as rich
from rich.console import Console
from rich.text import Text

from app.cli.options import with_profile
from bootstrap.restore import runner
from bootstrap.restore.step import Event, Note, StepProgress, StepState
from warmtalk.config.profile import Profile
from warmtalk.system.machine import gigabytes

COLOURS = {"ok": "green", "done": "green", "skipped": "dim", "needed": "yellow", "failed": "red"}
LOG_EVERY = 15  # seconds between lines of progress, where there is no terminal to draw bars on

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
    as_json: AsJson = False,
) -> None:
    """Make this machine ready to generate. Safe to interrupt, and to run again."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout), show_restore(Console()) as show:
        states = runner.restore(profile, only=only, check=check, calibrate_with=calibrate_with, on_event=show)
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


@contextmanager
def show_restore(console: Console) -> Iterator[Callable[[Event], None]]:
    """An `on_event` that shows a restore: a line for each step that has ended, and bars for the one under way."""
    columns = (
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[amount]}"),
        rich.TimeRemainingColumn(),
    )
    live = console.is_interactive
    with rich.Progress(*columns, console=console, transient=True, disable=not live) as bars:
        tasks: dict[str, rich.TaskID] = {}
        lock = threading.Lock()
        started = logged = time.monotonic()

        def line(*parts: str | tuple[str, str]) -> None:
            console.print(Text.assemble(*parts), soft_wrap=True)

        def show(event: Event) -> None:
            nonlocal started, logged
            with lock:
                now = time.monotonic()
                match event:
                    case StepState(step, "running", "checking"):
                        started = logged = now
                        tasks[step] = bars.add_task(step, total=None, amount="")
                    case StepState(step, "running", why):
                        line(f"{step:<10}", ("running ", "cyan"), why)
                    case StepState(step, status, detail) if status != "waiting":
                        while tasks:
                            bars.remove_task(tasks.popitem()[1])
                        duration = f" ({now - started:.0f} s)" if status == "done" else ""
                        line(f"{step:<10}", (f"{status:<8}", COLOURS[status]), detail, (duration, "dim"))
                    case Note(_, text, warning):
                        line((textwrap.indent(f"Warning: {text}" if warning else text, "  "), "yellow" * warning))
                    case StepProgress(_, label, done, total, unit):
                        amount = f"{done} of {total} {unit}"
                        if unit == "bytes":
                            amount = f"{gigabytes(done)} of {gigabytes(total)}"
                        if label not in tasks:
                            tasks[label] = bars.add_task(f"  {label[-46:]}", completed=done, amount=amount)
                        bars.update(tasks[label], completed=done, total=total, amount=amount, visible=done < total)
                        if not live and now - logged > LOG_EVERY:
                            logged = now
                            for task in bars.tasks:
                                if task.visible and task.total:
                                    line(f"{task.description}: {task.fields['amount']}")

        yield show
