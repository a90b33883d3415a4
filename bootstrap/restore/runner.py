"""Runs the restore's steps in order: check, run if needed, check again."""

import importlib
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import cast

from bootstrap.restore import STEPS
from bootstrap.restore.disk import explain_full_disk
from bootstrap.restore.privacy import protect_workspace
from bootstrap.restore.spare import SpareWorker
from bootstrap.restore.step import Event, Note, Step, StepContext, StepState
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.system.digests import Digests
from warmtalk.system.machine import Gpu, find_gpu, is_disk_full
from warmtalk.system.records import locked


def restore(
    profile: Profile,
    *,
    only: str | None = None,
    check: bool = False,
    calibrate_with: tuple[Path, Path] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[StepState]:
    """Run each step that is missing or out of date, or with `check` only report. A failure is returned, not raised.

    `on_event` first gets a waiting state for every step, and may then be called from any thread.
    """
    check_arguments(only, calibrate_with)
    names = (only,) if only else STEPS
    for name in names:
        on_event(StepState(name, "waiting"))

    states: list[StepState] = []
    started_early: dict[str, AsyncResult[StepState]] = {}
    ended = threading.Event()

    def report(event: Event) -> None:
        if ended.is_set():  # by Ctrl-C, which reaches only the main thread
            raise InterruptedError
        on_event(event)

    with ExitStack() as stack:
        lock_error = None if check else _lock(stack, profile, lambda text: on_event(Note(names[0], text)))
        stack.callback(ended.set)
        if not (check or lock_error):
            for warning in protect_workspace(profile.home):
                on_event(Note(names[0], warning, warning=True))
        digests, gpu = Digests(profile.home, remember=not check), find_gpu()  # once: nvidia-smi can take a second
        spare = None if check or only or lock_error else stack.enter_context(closing(SpareWorker(profile)))
        if spare and (profile.tiny or isinstance(gpu, Gpu)) and not profile.paths.calibration.exists():
            spare.start()  # for `calibrate`

        def run(name: str) -> StepState:
            context = StepContext(name, profile, digests, calibrate_with, report, gpu, spare)
            failed = next((state.step for state in states if state.status == "failed"), None)
            if failed and not check:
                state = StepState(name, "needed", f"not tried, because {failed} failed")
            elif lock_error:
                state = StepState(name, "failed", lock_error)
            else:
                state = _run_step(context, check, start_next_step)
            if state.status == "failed" and is_disk_full(state.detail):
                state = replace(state, detail=f"{state.detail.rstrip('.')}. {explain_full_disk(context)}")
            report(state)
            return state

        def start_next_step(name: str) -> None:
            if following := dict(pairwise(names)).get(name):
                pool = stack.enter_context(ThreadPool(1))  # a daemon thread, which Ctrl-C does not wait for
                started_early[following] = pool.apply_async(run, [following])

        for name in names:
            states.append(started_early[name].get() if name in started_early else run(name))
    return states


def check_arguments(only: str | None, calibrate_with: tuple[Path, Path] | None) -> None:
    if only not in (None, *STEPS):
        raise InputError(f"only must be one of {', '.join(STEPS)}, not {only!r}.")
    for path in calibrate_with or ():
        if not path.is_file():
            raise InputError(f"calibrate_with names {path}, which is not a file.")


def succeeded(states: list[StepState]) -> bool:
    return all(state.status in ("ok", "done", "skipped") for state in states)


def _lock(stack: ExitStack, profile: Profile, on_wait: Callable[[str], None]) -> str | None:
    """Wait for the workspace's lock, or return why it cannot be taken."""
    home = profile.home
    try:
        stack.enter_context(
            locked(profile.paths.restore_lock, lambda: on_wait(f"Waiting for another restore of {home}."))
        )
    except OSError as error:
        return f"The workspace {home} cannot be written ({error.strerror}): choose another with --workspace."
    return None


def _run_step(context: StepContext, check: bool, start_next_step: Callable[[str], None]) -> StepState:
    name = context.step
    step = cast(Step, importlib.import_module(f"bootstrap.steps.{name}"))
    context.on_event(StepState(name, "running", "checking"))
    try:
        result = step.check(context)
        if check or result.status != "needed":
            return StepState(name, result.status, result.detail)
        context.on_event(StepState(name, "running", result.detail))
        if result.overlaps_next:
            start_next_step(name)
        outcome = step.run(context)  # which may excuse the step, but never vouch for it
        protect_workspace(context.profile.home)
        result = outcome if outcome and outcome.status == "skipped" else step.check(context)
    except (WarmtalkError, OSError) as error:
        return StepState(name, "failed", str(error))
    except Exception as error:  # our bug, or a library's: the page and --json must still report how the step ended
        context.warn(traceback.format_exc().rstrip())
        return StepState(name, "failed", f"{type(error).__name__}: {error}")
    if result.status == "needed":
        return StepState(name, "failed", f"It ran, but its check still fails: {result.detail}")
    return StepState(name, "done" if result.status == "ok" else "skipped", result.detail)
