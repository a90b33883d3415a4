import os
import shutil
import time
from pathlib import Path

import warmtalk
from bootstrap.restore.runner import restore
from bootstrap.restore.step import Note, StepContext
from warmtalk import Profile
from warmtalk.system.digests import Digests
from warmtalk.weights.derived.proof import read_results
from warmtalk.weights.derived.workspace_state import WorkspaceState

H100 = "0, GPU-5a1c9d2e-77b0-4c1f-9e52-0d6f3b8a41c7, NVIDIA H100 80GB HBM3, 580.95.05, 81559, 0, 9.0"
RTX_4090 = "0, GPU-7c2e41a9-0d53-4b86-a1f7-93e5b6d02c48, NVIDIA GeForce RTX 4090, 580.95.05, 24564, 0, 8.9"


def run_step(name, profile, **options):
    """The state that one step ends in, and its warnings as one text."""
    events = []
    (state,) = restore(profile, only=name, on_event=events.append, **options)
    return state, "\n".join(event.text for event in events if isinstance(event, Note) and event.warning)


def snapshot(folder):
    """Differs if anything under `folder` was made, removed, written or touched."""
    return {path: (path.lstat().st_size, path.lstat().st_ctime_ns) for path in (folder, *folder.rglob("*"))}


def flip_a_byte(path):
    """Damage that keeps the size and the mtime."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fake_nvidia_smi(folder, monkeypatch, output=H100, code=0):
    folder.mkdir(exist_ok=True)
    (folder / "output").write_text(output + "\n")
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\ncat '{folder}/output'\nexit {code}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def small_profile(workspace, **others):
    return Profile(workspace=workspace, tiny=True, window=17, motion_frames=5, **others)


def restore_tiny(profile, *steps):
    for step in steps:
        state, _ = run_step(step, profile)
        assert state.status == "done", state.detail


def statuses(profile):
    """What `restore --check` reports of the steps that are derived from the weights."""
    return [run_step(step, profile, check=True)[0].status for step in ("calibrate", "prepare", "prove")]


def delete_checkpoint(profile):
    """The files that are merged into prepared/."""
    for path in profile.model_spec.checkpoint_files:
        (profile.weights_folder / path).unlink()


def context_of(profile):
    return StepContext("test", profile, Digests(profile.home, remember=False))


def workspace_state_of(profile, **options):
    return WorkspaceState(profile, Digests(profile.home, remember=False), **options)


def plant(tmp_path, monkeypatch, file, right, wrong):
    """The restore's child processes now run a copy of the library, with one line changed."""
    copy = shutil.copytree(Path(warmtalk.__file__).parent, tmp_path / "project/warmtalk")
    (copy.parent / "bootstrap").symlink_to(Path(warmtalk.__file__).parents[1] / "bootstrap")
    source = (copy / file).read_text()
    assert right in source
    (copy / file).write_text(source.replace(right, wrong))
    monkeypatch.syspath_prepend(copy.parent)


def outcomes(profile):
    return {name: result.outcome for name, result in read_results(profile.paths.proof).items()}
