"""Runs the restore's steps in order: check, run if needed, check again."""

import importlib
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from bootstrap.restore.step import Event, Note, Step, StepContext, StepState
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, WarmtalkError
from warmtalk.system.digests import Digests
from warmtalk.system.records import locked

STEPS: tuple[str, ...] = (
    "host",
    "stack",
    "weights",
    "calibrate",
    "prepare",
    "engines",
    "prove",
)  # each is a module of bootstrap.steps


def restore(
    profile: Profile,
    *,
    only: str | None = None,
    check: bool = False,
    calibrate_with: tuple[Path, Path] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[StepState]:
    """Make every step hold, or with `check` only ask. Returns how each ended: a failure is a state, not an exception.

    `on_event` first hears that every step is waiting, and may then be called from any thread.
    """
    if only not in (None, *STEPS):
        raise InputError(f"only must be one of {', '.join(STEPS)}, not {only!r}.")
    for path in calibrate_with or ():
        if not path.is_file():
            raise InputError(f"calibrate_with names {path}, which is not a file.")
    names = (only,) if only else STEPS
    for name in names:
        on_event(StepState(name, "waiting"))

    states: list[StepState] = []
    with ExitStack() as held:
        refusal = None if check else _lock(held, profile.home, lambda text: on_event(Note(names[0], text)))
        digests = Digests(profile.home, remember=not check)
        for name in names:
            failed = next((state.step for state in states if state.status == "failed"), None)
            if failed and not check:
                state = StepState(name, "needed", f"not tried, because {failed} failed")
            elif refusal:
                state = StepState(name, "failed", refusal)
            else:
                state = _attempt(StepContext(name, profile, digests, calibrate_with, on_event), check)
            on_event(state)
            states.append(state)
    return states


def holds(states: list[StepState]) -> bool:
    return all(state.status in ("ok", "done", "skipped") for state in states)


def _lock(held: ExitStack, home: Path, say: Callable[[str], None]) -> str | None:
    """Wait for the workspace to be ours alone, or return why it cannot be."""
    try:
        held.enter_context(locked(home / "restore.lock", lambda: say(f"Waiting for another restore of {home}.")))
    except OSError as error:
        return f"The workspace {home} cannot be written ({error.strerror}): choose another with --workspace."
    return None


def _attempt(context: StepContext, check: bool) -> StepState:
    name = context.step
    step = cast(Step, importlib.import_module(f"bootstrap.steps.{name}"))
    context.on_event(StepState(name, "running", "checking"))
    try:
        finding = step.check(context)
        if check or finding.status != "needed":
            return StepState(name, finding.status, finding.detail)
        context.on_event(StepState(name, "running", finding.detail))
        step.run(context)
        finding = step.check(context)
    except (WarmtalkError, OSError) as error:
        return StepState(name, "failed", str(error))
    except Exception as error:  # our bug, or a library's: the page and --json must still hear how the step ended
        context.warn(traceback.format_exc().rstrip())
        return StepState(name, "failed", f"{type(error).__name__}: {error}")
    if finding.status == "needed":
        return StepState(name, "failed", f"It ran, and still does not hold: {finding.detail}")
    return StepState(name, "done" if finding.status == "ok" else "skipped", finding.detail)
