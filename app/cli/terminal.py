"""What the command line shows. All of it goes to standard error, which leaves standard output to results."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from warmtalk.errors import GenerationError

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Announcer(logging.Handler):
    """Prints the library's warnings, each once, above any progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            console.print(message, style="yellow")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(fraction, label)`. A log file gets a line for each new label in place of a bar."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    left = TimeRemainingColumn(compact=True), TextColumn("left")
    with Progress(*columns, *left, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=1)

        def show(fraction: float, label: str) -> None:
            changed = label != bar.tasks[0].description
            bar.update(task, completed=fraction, description=label)
            if changed and not console.is_terminal:
                seconds = bar.tasks[0].time_remaining
                console.print(label + (f", {seconds:.0f} s left" if seconds else ""))

        yield show


@contextmanager
def memory_explained() -> Iterator[None]:
    """Make one sentence of a full GPU, which PyTorch, Triton and cuBLAS each report in their own way."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("out.of.memory|ALLOC_FAILED", str(error), re.IGNORECASE):
            raise
        raise GenerationError(
            "The GPU ran out of memory: stop what else is using it (if that is a warmtalk server, use --server), "
            "or choose a smaller --size or --window."
        ) from error


def written_files(video: Path, has_subtitles: bool) -> str:
    return f"{video} and {video.with_suffix('.srt').name}" if has_subtitles else str(video)
