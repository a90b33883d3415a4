"""The `weights` step, with the real client against a loopback hub whose files are small."""

import hashlib
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from safetensors.numpy import load, save
from safetensors.torch import save as save_torch

from bootstrap.install.pins import ROOT
from bootstrap.restore.runner import restore
from bootstrap.restore.step import StepProgress
from bootstrap.steps.weights import hub as client
from tests.support.hub import MIB, Hub
from tests.support.restore import flip_a_byte, run_step, serving, snapshot, wait_for
from warmtalk.config.profile import Profile
from warmtalk.system import machine
from warmtalk.weights import layout, manifest

VAE, ADAPTER = "Wan2.1_VAE.pth", "infinitetalk.safetensors"


@pytest.fixture(scope="module")
def published(tiny_folder):
    """What the hub holds, by path in a weights folder."""
    import torch

    contents = {file.path: path.read_bytes() for file in manifest.FILES if (path := tiny_folder / file.path).exists()}
    contents[layout.AUDIO_ENCODER_SAFETENSORS] = save_torch(torch.load(tiny_folder / layout.AUDIO_ENCODER))
    return contents | {layout.VAE: random.Random(0).randbytes(8 * MIB)}  # enough to be cut short several times


@pytest.fixture
def hub(published, monkeypatch):
    files = [
        replace(it, size=it.size and len(content), sha256=it.sha256 and hashlib.sha256(content).hexdigest())
        for it in manifest.FILES
        for content in [published[it.path]]
    ]
    monkeypatch.setattr(manifest, "FILES", files)
    monkeypatch.setattr(manifest, "LAYOUT", "tiny")
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None, time=time.time))
    hub = Hub({file.origin: published[file.path] for file in files})
    with serving(hub.handler) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield hub
        hub.closing.set()


@pytest.fixture
def profile(tmp_path):
    return Profile(workspace=tmp_path / "workspace")


@pytest.fixture
def fill(hub, published):
    """`fill(profile, *lacking)` lays out the files as `hf download` would have."""

    def fill(profile, *lacking):
        for file in manifest.files_for(profile):
            if file.path not in lacking:
                (profile.weights_folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                (profile.weights_folder / file.path).write_bytes(published[file.path])
        return profile.weights_folder

    return fill


@pytest.fixture
def take_the_hub_down(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")


def origin(path):
    return next(file.origin for file in manifest.FILES if file.path == path)


def test_it_fetches_just_what_is_read_and_then_needs_no_hub(hub, profile, published, take_the_hub_down):
    hub.token, events = "hf_test", []
    assert restore(profile, only="weights", on_event=events.append)[0].status == "done"
    folder = profile.weights_folder
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/**/*") if path.is_file()}
    unread = (layout.MULTI_ADAPTER, layout.AUDIO_ENCODER)
    assert found == {path: content for path, content in published.items() if path not in unread}
    assert StepProgress("weights", VAE, 8 * MIB, 8 * MIB, "bytes") in events

    hub.downloads.clear()
    assert run_step("weights", replace(profile, two_speakers=True))[0].status == "done"
    assert hub.downloads == [(ADAPTER, 0)]

    take_the_hub_down()
    before = snapshot(profile.workspace)
    assert run_step("weights", profile)[0].status == "ok"
    assert snapshot(profile.workspace) == before


@pytest.mark.parametrize(
    ("faults", "starts", "warning"),
    [
        (["cut"] * 3, [0, MIB, 2 * MIB, 3 * MIB], "connection"),
        (["stall"], [0, MIB], "stalled"),
        (["wrong"], [0, 0], "wrong hash"),
        ([429], [0, 0], "answered 429"),
    ],
)
def test_it_gets_past_a_fault(hub, profile, fill, published, monkeypatch, faults, starts, warning):
    monkeypatch.setattr(client, "ATTEMPTS", 2)  # fewer than the cuts: a try that gains ground is not counted
    if "stall" in faults:
        monkeypatch.setattr(client, "STALL", 4)
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = list(faults)
    state, warnings = run_step("weights", profile)
    assert state.status == "done"
    assert warning in warnings
    assert hub.downloads == [(VAE, start) for start in starts]
    assert (folder / layout.VAE).read_bytes() == published[layout.VAE]


@pytest.mark.parametrize(
    ("faults", "cause"), [(["wrong"] * 2, "wrong hash"), ([403], "answered 403"), ([429] * 2, "Gave up after 2")]
)
def test_a_lasting_fault_is_named_and_leaves_no_bad_file(hub, profile, fill, monkeypatch, faults, cause):
    monkeypatch.setattr(client, "ATTEMPTS", 2)
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = list(faults)
    state, _ = run_step("weights", profile)
    assert state.status == "failed"
    assert cause in state.detail
    assert not (folder / layout.VAE).exists()


def test_it_waits_as_long_as_a_429_asks(hub, profile, fill):
    fill(profile)
    hub.refusals = [429]
    started = time.monotonic()
    state, warnings = run_step("weights", profile)
    assert (state.status, "Trying again in 1 s" in warnings) == ("done", True)
    assert time.monotonic() - started >= 1


def test_a_403_points_at_the_token(hub, profile):
    hub.token = "hf_another"
    state, _ = run_step("weights", profile)
    assert (state.status, "403" in state.detail, "HF_TOKEN" in state.detail) == ("failed", True, True)
    assert hub.downloads == []


@pytest.mark.parametrize("path", [layout.VAE, layout.TOKENIZER, layout.AUDIO_ENCODER_SAFETENSORS])
@pytest.mark.parametrize("left", [None, 100])
def test_a_half_filled_folder_never_passes_with_the_hub_down(profile, fill, take_the_hub_down, path, left):
    file = fill(profile) / path
    os.truncate(file, left) if left else file.unlink()
    take_the_hub_down()
    state, _ = run_step("weights", profile)
    assert state.status == "failed"
    assert f"{path} is {'damaged' if left else 'missing'}" in state.detail


def test_a_whole_folder_is_adopted_with_the_hub_down_but_later_damage_is_not(profile, fill, take_the_hub_down):
    folder = fill(profile)
    take_the_hub_down()
    state, warnings = run_step("weights", profile)
    assert (state.status, "no hash to compare" in warnings) == ("done", True)
    flip_a_byte(folder / layout.AUDIO_ENCODER_SAFETENSORS)
    assert run_step("weights", profile)[0].status == "failed"


def test_too_little_disk_is_found_before_the_download(hub, profile, fill):
    fill(profile, layout.VAE)
    hub.listed_sizes[VAE] = 10**16
    state, _ = run_step("weights", profile)
    assert (state.status, "of disk is needed" in state.detail, hub.downloads) == ("failed", True, [])


def test_a_disk_that_fills_up_is_named_and_the_next_restore_resumes(hub, profile, fill, tmp_path):
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = ["cut", 403]
    run_step("weights", profile)
    (partial,) = folder.rglob("*.incomplete")
    partial.rename(tmp_path / "partial")
    partial.symlink_to("/dev/full")
    state, _ = run_step("weights", profile)
    assert (state.status, "The disk filled up" in state.detail) == ("failed", True)

    (tmp_path / "partial").replace(partial)
    assert run_step("weights", profile)[0].status == "done"
    assert hub.downloads[-1] == (VAE, MIB)


@pytest.mark.parametrize("path", [layout.VAE, layout.DIT_CONFIG])
def test_only_a_damaged_file_is_fetched_again_and_it_is_kept(hub, profile, fill, published, path):
    file = fill(profile) / path
    assert (run_step("weights", profile)[0].status, hub.downloads) == ("done", [])
    file.touch()
    assert run_step("weights", profile)[0].status == "ok"

    flip_a_byte(file)
    damaged = file.read_bytes()
    assert run_step("weights", profile, check=True)[0].status == "needed"
    state, warnings = run_step("weights", profile)
    assert (state.status, hub.downloads, file.read_bytes()) == ("done", [(file.name, 0)], published[path])
    (kept,) = file.parent.glob("*.rejected-*")
    assert (kept.read_bytes(), kept.name in warnings) == (damaged, True)


def test_the_hubs_hash_wins_with_a_warning(hub, profile, fill):
    folder = fill(profile, layout.VAE)
    hub.contents[origin(layout.VAE)] = b"what was really published"
    state, warnings = run_step("weights", profile)
    assert (state.status, "going by the hub's" in warnings) == ("done", True)
    assert (folder / layout.VAE).read_bytes() == b"what was really published"
    assert run_step("weights", profile)[0].status == "ok"


@pytest.mark.parametrize("path", [layout.SINGLE_ADAPTER, manifest.DIT_SHARDS[3]])
@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_a_header_that_does_not_fit_stops_the_download(hub, profile, fill, published, path, fault):
    fill(profile, path, layout.VAE)
    tensors = load(published[path])
    name, tensor = tensors.popitem()
    hub.contents[origin(path)] = save(tensors | ({name: tensor[None]} if fault == "shape" else {}))
    state, _ = run_step("weights", profile)
    assert (state.status, name in state.detail, hub.downloads) == ("failed", True, [])


def test_a_hub_that_offers_no_headers_still_serves(hub, profile, fill):
    fill(profile, layout.SINGLE_ADAPTER)
    hub.takes_ranges = False
    assert run_step("weights", profile)[0].status == "done"


@pytest.mark.parametrize("audio", [[layout.AUDIO_ENCODER], [layout.AUDIO_ENCODER, layout.AUDIO_ENCODER_SAFETENSORS]])
def test_a_read_only_folder_of_symlinks_is_adopted_untouched(hub, profile, published, tmp_path, monkeypatch, audio):
    folder = tmp_path / "mine"
    for k, path in enumerate({*published} - {layout.AUDIO_ENCODER_SAFETENSORS} | {*audio}):
        (tmp_path / f"blob{k}").write_bytes(published[path])
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(tmp_path / f"blob{k}")
    monkeypatch.setattr(machine, "is_writable", lambda path: path != folder)  # root ignores permission bits
    profile, before = replace(profile, weights=folder), snapshot(folder)
    assert (run_step("weights", profile)[0].status, hub.downloads) == ("done", [])

    flip_a_byte(folder / layout.VAE)
    state, _ = run_step("weights", profile)
    assert (state.status, layout.VAE in state.detail, "cannot be written" in state.detail) == ("failed", True, True)
    assert snapshot(folder) == before


def test_part_of_a_folder_may_be_a_link_to_another_disk(hub, profile, fill, published):
    folder = fill(profile, layout.LORA)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (folder / "loras").symlink_to(elsewhere)
        assert run_step("weights", profile)[0].status == "done"
        assert (folder / layout.LORA).read_bytes() == published[layout.LORA]


def start_restore(profile):
    """The step in a process of its own, with this test's manifest."""
    script = (
        "import pickle, sys; from bootstrap import manifest, runner;"
        "manifest.FILES, manifest.LAYOUT, profile = pickle.load(sys.stdin.buffer);"
        "print(runner.restore(profile, only='weights')[0].status)"
    )
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process.stdin:
        pickle.dump((manifest.FILES, manifest.LAYOUT, profile), process.stdin)
    return process


def test_after_sigkill_the_next_restore_resumes(hub, profile, fill, published):
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = ["stall"]
    with start_restore(profile) as process:
        wait_for(lambda: sum(map(machine.bytes_under, folder.rglob(".*.incoming"))) >= MIB)
        process.kill()
    assert run_step("weights", profile)[0].status == "done"  # a worker left alive would still hold the file's lock
    assert hub.downloads == [(VAE, 0), (VAE, MIB)]
    assert (folder / layout.VAE).read_bytes() == published[layout.VAE]


def test_two_workspaces_at_once_fetch_into_a_shared_folder_once(hub, profile, fill, tmp_path):
    profile = replace(profile, weights=tmp_path / "shared")
    fill(profile, layout.VAE)
    with start_restore(profile) as one, start_restore(replace(profile, workspace=tmp_path / "other")) as other:
        assert {one.stdout.read(), other.stdout.read()} == {b"done\n"}
    assert hub.downloads == [(VAE, 0)]


def test_stand_ins_never_pass_for_the_published_files(hub, profile):
    profile.weights_folder.mkdir(parents=True)
    (profile.weights_folder / "STAND-IN.json").write_text("{}")
    state, _ = run_step("weights", profile)
    assert (state.status, "stand-in" in state.detail, hub.requests) == ("failed", True, 0)


def test_it_fetches_a_real_repository(profile, monkeypatch):
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        httpx.head(hf_hub_url(name, "config.json"), timeout=30)
    except httpx.TransportError:
        pytest.skip("needs the Hugging Face hub")
    repository = manifest.Repository(name, get_hf_file_metadata(hf_hub_url(name, "config.json")).commit_hash, "small")
    files = [manifest.PublishedFile(repository, f"small/{path}") for path in ("config.json", "model.safetensors")]
    monkeypatch.setattr(manifest, "FILES", files)
    monkeypatch.setattr(layout, "shapes", lambda *_: {"embeddings.word_embeddings.weight": (30522, 384)})
    state, _ = run_step("weights", profile)
    assert state.status == "done", state.detail
    assert "pooler.dense.bias" in load((profile.weights_folder / files[1].path).read_bytes())
    shutil.rmtree(profile.workspace)
