"""A restore's progress, on a terminal or in a log."""

import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as rich
from rich.console import Console
from rich.text import Text

from bootstrap.restore.step import Event, Note, StepProgress, StepState
from warmtalk.system.machine import gigabytes

COLOURS = {"ok": "green", "done": "green", "skipped": "dim", "needed": "yellow", "failed": "red"}
LOG_EVERY = 15  # seconds between lines of progress, where there is no terminal to draw bars on


@contextmanager
def show_restore(console: Console) -> Iterator[Callable[[Event], None]]:
    """An `on_event` that shows a restore: a line for each step that has ended, and bars for those under way."""
    columns = (
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[amount]}"),
        rich.TimeRemainingColumn(),
    )
    live = console.is_interactive
    with rich.Progress(*columns, console=console, transient=True, disable=not live) as bars:
        tasks: dict[tuple[str, str], rich.TaskID] = {}  # by step and label: two steps may run at once
        lock = threading.Lock()
        started: dict[str, float] = {}
        under_way: dict[tuple[str, str], float] = {}  # since when
        began = logged = time.monotonic()

        def line(*parts: str | tuple[str, str]) -> None:
            console.print(Text.assemble(*parts), soft_wrap=True)

        def show(event: Event) -> None:
            nonlocal logged
            with lock:
                now = time.monotonic()
                match event:
                    case StepState(step, "running", "checking"):
                        started[step] = logged = now
                        tasks[step, ""] = bars.add_task(step, total=None, amount="")
                    case StepState(step, "running", why):
                        line(f"{step:<10}", ("running ", "cyan"), why)
                    case StepState(step, status, detail) if status != "waiting":
                        for key in [key for key in tasks if key[0] == step]:
                            bars.remove_task(tasks.pop(key))
                        duration = f" ({now - started.get(step, now):.0f} s)" if status == "done" else ""
                        line(f"{step:<10}", (f"{status:<8}", COLOURS[status]), detail, (duration, "dim"))
                    case Note(_, text, warning=True):
                        line((textwrap.indent(f"Warning: {text}", "  "), "yellow"))
                    case Note(_, text):
                        line(textwrap.indent(text, "  "))
                    case StepProgress(step, label, done, total, unit, at):
                        amount = f"{done} of {total} {unit}".rstrip()
                        if unit == "bytes":
                            amount = f"{gigabytes(done)} of {gigabytes(total)}"
                        if (key := (step, label)) not in tasks:
                            tasks[key] = bars.add_task(f"  {label[-46:]}", completed=done, amount=amount)
                        bars.update(tasks[key], completed=done, total=total, amount=amount, visible=done < total)
                        if not live and unit != "bytes":  # those are by file, and too many
                            if done < total:
                                under_way.setdefault(key, at)
                            elif since := under_way.pop(key, None):
                                line(f"  {label}: from {since - began:.1f} s to {at - began:.1f} s")
                        if not live and now - logged > LOG_EVERY:
                            logged = now
                            for task in bars.tasks:
                                if task.visible and task.total:
                                    line(f"{task.description}: {task.fields['amount']}")

        yield show
