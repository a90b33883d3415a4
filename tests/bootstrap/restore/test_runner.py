"""The runner and derived folders, on steps made for the purpose."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from bootstrap.restore import runner
from bootstrap.restore.step import StepCheck, StepState
from bootstrap.restore.worker import start_worker
from tests.support.restore import flip_a_byte, snapshot
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError, WeightsError
from warmtalk.system.process import Child
from warmtalk.weights.derived.folder import DerivedFolder


class DerivingStep:
    """A step that derives a folder from `inputs(context)`."""

    def __init__(self, name, inputs):
        self.name, self.inputs, self.version, self.midway = name, inputs, 1, lambda: None

    def derived(self, context):
        return DerivedFolder(
            context.workspace_state, context.profile.home / self.name, self.version, self.inputs(context)
        )

    def check(self, context):
        why = self.derived(context).why_stale()
        return StepCheck("needed", why) if why else StepCheck("ok", "made")

    def run(self, context):
        with self.derived(context).building() as folder:
            (folder / "first").write_text(repr(self.inputs(context)))
            self.midway()
            (folder / "second").write_text("the rest")


@pytest.fixture
def steps(monkeypatch):
    merge = DerivingStep(
        "merge", lambda context: context.fingerprints("dit") | {"lora_scale": context.profile.lora_scale}
    )
    judge = DerivingStep("judge", lambda it: it.fingerprints("vae") | {"merge": merge.derived(it).fingerprint()})
    monkeypatch.setattr(runner, "STEPS", ("merge", "judge"))
    for step in (merge, judge):
        monkeypatch.setitem(sys.modules, f"bootstrap.steps.{step.name}", step)
    return SimpleNamespace(merge=merge, judge=judge)


@pytest.fixture
def profile(tmp_path, steps):
    profile = Profile(workspace=tmp_path / "workspace")
    profile.weights_folder.mkdir(parents=True)
    for name in ("dit", "vae"):
        (profile.weights_folder / name).write_text(name)
    return profile


def statuses(profile, **options):
    return " ".join(state.status for state in runner.restore(profile, **options))


def in_another_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def test_a_second_restore_changes_nothing_and_reads_no_weights(profile, monkeypatch):
    events = []
    assert statuses(profile, on_event=events.append) == "done done"
    assert [event.status for event in events if event.step == "judge"] == ["waiting", "running", "running", "done"]

    before, opened, open_ = snapshot(profile.workspace), [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path.name) or open_(path, *a, **k))
    assert statuses(profile) == "ok ok"
    assert set(opened) <= {"restore.lock", "digests.json", "record.json", "calibration.json", "found-weights.json"}
    assert snapshot(profile.workspace) == before


@pytest.fixture
def overlapping(steps):
    """The first step lets the second run beside it."""
    check = steps.merge.check
    steps.merge.check = lambda context: replace(check(context), overlaps_next=True)
    steps.judge.inputs = lambda context: context.fingerprints("vae")
    return steps


def test_a_step_may_let_the_next_run_beside_it(profile, overlapping):
    overlapping.merge.midway = overlapping.judge.midway = threading.Barrier(2, timeout=30).wait
    states = runner.restore(profile)
    assert [(state.step, state.status) for state in states] == [("merge", "done"), ("judge", "done")]


def test_ctrl_c_also_stops_the_step_that_runs_beside(profile, overlapping):
    began, stopped = threading.Event(), threading.Event()

    def report_for_ever(context):
        began.set()
        try:
            while True:
                context.progress("a file", 1, 2)
        finally:
            stopped.set()

    def interrupt():
        began.wait(30)
        raise KeyboardInterrupt

    overlapping.merge.midway, overlapping.judge.run = interrupt, report_for_ever
    with pytest.raises(KeyboardInterrupt):
        runner.restore(profile)
    assert stopped.wait(30)


def test_check_changes_nothing(profile):
    before = snapshot(profile.workspace)
    assert (statuses(profile, check=True), snapshot(profile.workspace)) == ("needed needed", before)


def test_only_runs_one_step(profile):
    assert runner.restore(profile, only="judge") == [StepState("judge", "done", "made")]
    assert not (profile.home / "merge").exists()
    with pytest.raises(InputError, match="merge, judge, not 'jugde'"):
        runner.restore(profile, only="jugde")


@pytest.mark.parametrize(
    ("change", "path", "expected"),
    [
        (Path.touch, "weights/dit", "ok ok"),
        (Path.touch, "merge/first", "ok ok"),
        (flip_a_byte, "weights/dit", "done done"),
        (flip_a_byte, "weights/vae", "ok done"),
        (flip_a_byte, "merge/first", "done ok"),  # it comes out the same, so what was made from it is still valid
        (Path.unlink, "merge/second", "done ok"),
        (lambda path: path.write_text("{"), "merge/record.json", "done ok"),
        (Path.unlink, "digests.json", "ok ok"),
    ],
)
def test_a_change_redoes_just_what_depends_on_it(profile, change, path, expected):
    runner.restore(profile)
    change(profile.home / path)
    assert statuses(profile) == expected


def test_a_new_setting_or_format_is_a_change_and_a_new_mount_point_is_not(profile, steps, tmp_path):
    runner.restore(profile)
    profile = replace(profile, workspace=profile.workspace.rename(tmp_path / "elsewhere"))
    assert statuses(profile) == "ok ok"
    assert runner.restore(replace(profile, lora_scale=0.5), check=True)[0].detail == "lora_scale changed"
    steps.judge.version = 2
    assert statuses(profile) == "ok done"


@pytest.mark.parametrize("error", [WeightsError("bad file"), ZeroDivisionError("bad file")])
def test_a_failure_stops_the_steps_after_it_and_leaves_nothing(profile, steps, error):
    def fail():
        raise error

    steps.merge.midway = fail
    first, second = runner.restore(profile)
    assert (first.status, first.detail.endswith("bad file")) == ("failed", True)
    assert second == StepState("judge", "needed", "not tried, because merge failed")
    assert not list(profile.home.glob("*merge*"))


def test_a_step_is_done_only_if_its_check_agrees(profile, steps):
    steps.merge.run = lambda context: None
    assert statuses(profile) == "failed needed"
    steps.merge.check = lambda context: StepCheck("skipped", "no GPU")
    assert statuses(profile) == "skipped done"


def test_sigkill_leaves_no_half_made_folder_and_no_stale_lock(profile, steps):
    def die_midway():
        steps.merge.midway = lambda: os.kill(os.getpid(), signal.SIGKILL)
        runner.restore(profile)

    in_another_process(die_midway).join()
    assert (len(list(profile.home.glob(".merge.*"))), (profile.home / "merge").exists()) == (1, False)
    assert statuses(profile) == "done done"
    assert not list(profile.home.glob(".merge.*"))


def test_two_at_once_take_turns(profile, steps):
    inside = multiprocessing.get_context("fork").Event()
    steps.merge.midway = lambda: (inside.set(), time.sleep(0.5))
    other = in_another_process(lambda: runner.restore(profile))
    assert inside.wait(30)
    assert statuses(profile) == "ok ok"
    other.join()


def test_a_spare_worker_is_taken_once_replaced_if_it_died_and_ended_with_the_restore(profile, steps, monkeypatch):
    def run(context):
        context.spare.start()
        with start_worker(context, "unused:unused") as first, start_worker(context, "unused:unused") as second:
            assert first is spares[0] and second not in spares
        context.spare.start()
        spares[1].kill()
        with start_worker(context, "unused:unused") as third:
            assert third not in spares
        context.spare.start()
        derive(context)

    def spawn(*arguments, **options):
        spares.append(Child(*arguments, **options))
        return spares[-1]

    spares, derive = [], steps.merge.run
    monkeypatch.setattr("bootstrap.restore.spare.Child", spawn)
    monkeypatch.setattr(runner, "find_gpu", lambda: "there is none")
    monkeypatch.setattr(steps.merge, "run", run)
    assert statuses(profile) == "done done" and [spare.alive() for spare in spares] == [False] * 3
    assert statuses(profile) == "ok ok" and len(spares) == 3
