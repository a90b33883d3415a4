"""A step's heavy part runs in a child process: a crash there is survived, and its GPU memory is free afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bootstrap.restore.spare import worker_environment
from bootstrap.restore.step import StepContext, StepProgress
from warmtalk.system.process import Child, ChildError, Parent

TIMEOUT = 20 * 60  # seconds without a message, after which a worker is taken to hang


def start_worker(context: StepContext, target: str, *arguments: object) -> Child:
    """`target`, "module:function", is called with a `Parent`, the profile and `arguments`."""
    # Stand-ins too are read from their files.
    profile = replace(context.profile, weights=context.profile.weights_folder, cuda_graphs=False)
    if context.spare and (child := context.spare.take()):
        child.on_warning = context.warn
        child.send((target, profile, *arguments))
        return child
    return Child(target, profile, *arguments, env=worker_environment(profile), on_warning=context.warn)


def run_worker(context: StepContext, target: str, *arguments: object, timeout: float = TIMEOUT) -> Iterator[Any]:
    """Yields what the worker sends, and shows its progress."""
    try:
        with start_worker(context, target, *arguments) as child:
            for message in child.messages(timeout):
                if isinstance(message, StepProgress):
                    context.on_event(replace(message, step=context.step))
                else:
                    yield message
    except ChildError as error:
        raise ChildError(f"The worker stopped: {error}.") from error


def progress_sender(parent: Parent, label: str, unit: str) -> Callable[[int, int], None]:
    """For the worker. `run_worker` fills in the step's name."""
    return lambda done, total: parent.send(StepProgress("", label, done, total, unit))


@contextmanager
def stage(parent: Parent, label: str) -> Iterator[None]:
    """For the worker: progress for work that has no parts to count."""
    send = progress_sender(parent, label, "")
    send(0, 1)
    yield
    send(1, 1)
