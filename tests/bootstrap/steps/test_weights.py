"""The `weights` step, with the real client against a loopback hub whose files are small."""

import hashlib
import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from safetensors.numpy import load, save

from bootstrap.install.pins import ROOT
from bootstrap.restore.runner import restore
from bootstrap.restore.step import StepProgress
from bootstrap.steps.weights import hub as client
from tests.support.hub import CUT, MIB, published_contents, publishing
from tests.support.restore import flip_a_byte, run_step, snapshot, wait_for
from warmtalk.config.models import FLASHTALK
from warmtalk.config.profile import Profile
from warmtalk.system import machine
from warmtalk.weights import layout, manifest

VAE, ADAPTER = "Wan2.1_VAE.pth", "infinitetalk.safetensors"
VAE_BYTES = 2 * CUT + MIB


@pytest.fixture(scope="module")
def published(tiny_folder):
    """What the hub has, by path in a weights folder. The VAE is large enough to be cut twice."""
    return published_contents(tiny_folder) | {layout.VAE: random.Random(0).randbytes(VAE_BYTES)}


@pytest.fixture
def hub(published, monkeypatch):
    with publishing(published, monkeypatch) as hub:
        yield hub


@pytest.fixture
def profile(tmp_path):
    return Profile(workspace=tmp_path / "workspace")


@pytest.fixture
def fill(hub, published):
    """`fill(profile, *absent)` lays out the files as `hf download` would have."""

    def fill(profile, *absent):
        for file in manifest.files_for(profile):
            if file.path not in absent:
                (profile.weights_folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                (profile.weights_folder / file.path).write_bytes(published[file.path])
        return profile.weights_folder

    return fill


@pytest.fixture
def take_the_hub_down(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")


def origin(path):
    return next(file.origin for file in manifest.FILES if file.path == path)


def test_it_fetches_each_file_once_in_three_requests_and_then_needs_no_hub(
    hub, profile, published, take_the_hub_down, monkeypatch
):
    hub.token, events, hashed, hash_file = "hf_test", [], [], hashlib.sha256
    monkeypatch.setattr(
        "warmtalk.system.digests.hashlib", SimpleNamespace(sha256=lambda: hashed.append(1) or hash_file())
    )
    assert restore(profile, only="weights", on_event=events.append)[0].status == "done"
    folder = profile.weights_folder
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/**/*") if path.is_file()}
    unread = (layout.MULTI_ADAPTER, layout.AUDIO_ENCODER, *FLASHTALK.checkpoint_files)
    assert found == {path: content for path, content in published.items() if path not in unread}
    assert StepProgress("weights", VAE, VAE_BYTES, VAE_BYTES, "bytes") in events
    assert hub.bytes_sent == sum(
        (Counter({Path(path).name: len(content)}) for path, content in found.items()), Counter()
    )
    assert not hashed, "a file was hashed a second time"
    files_named = Counter(Path(path).name for path in found)
    assert all(requests <= 3 * files_named[name] for name, requests in Counter(hub.requests).items())
    assert not hub.cdn_saw_token

    hub.downloads.clear()
    assert run_step("weights", replace(profile, two_speakers=True))[0].status == "done"
    assert {name for name, _ in hub.downloads} == {ADAPTER}

    take_the_hub_down()
    before = snapshot(profile.workspace)
    assert run_step("weights", profile)[0].status == "ok"
    assert snapshot(profile.workspace) == before


@pytest.mark.parametrize(
    ("faults", "starts", "warning"),
    [
        (["cut", "cut"], [0, CUT, 2 * CUT], "connection"),
        (["stall"], [0, CUT], "stalled"),
        (["wrong"], [0, 0], "wrong hash"),
        ([429], [0, 0], "answered 429"),
        ([403], [0, 0], "answered 403"),  # from the CDN
    ],
)
def test_it_recovers_from_a_fault(hub, profile, fill, published, monkeypatch, faults, starts, warning):
    monkeypatch.setattr(client, "MAX_FAILURES", 2)  # which two cuts do not reach, as each gains ground
    monkeypatch.setattr(client, "STALL_SECONDS", 8 if "stall" in faults else 60)
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = list(faults)
    state, warnings = run_step("weights", profile)
    assert state.status == "done", state.detail
    assert warning in warnings
    assert hub.downloads == [(VAE, start) for start in starts]
    assert (folder / layout.VAE).read_bytes() == published[layout.VAE]
    assert not list(folder.rglob("*.incoming"))


@pytest.mark.parametrize(
    ("faults", "cause"), [(["wrong"] * 2, "wrong hash"), ([404], "answered 404"), ([403] * 2, "Gave up after 2")]
)
def test_a_lasting_fault_is_named_and_leaves_no_bad_file(hub, profile, fill, monkeypatch, faults, cause):
    monkeypatch.setattr(client, "MAX_FAILURES", 2)
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = list(faults)
    state, _ = run_step("weights", profile)
    assert state.status == "failed"
    assert cause in state.detail and "HF_TOKEN" not in state.detail
    assert not (folder / layout.VAE).exists()


def test_several_files_come_at_once(hub, profile, fill):
    fill(profile, layout.VAE, layout.LORA)
    hub.barrier = threading.Barrier(2, timeout=60)  # neither is served until both have been asked for
    state, warnings = run_step("weights", profile)
    assert (state.status, warnings, len(hub.downloads)) == ("done", "", 2)


def test_a_file_starts_again_if_the_cdn_will_not_resume_it(hub, profile, fill):
    fill(profile, layout.VAE)
    hub.resumes, hub.faults[VAE] = False, ["cut"]
    assert (run_step("weights", profile)[0].status, hub.downloads) == ("done", [(VAE, 0), (VAE, 0)])


def test_where_xet_fails_plain_http_takes_over_with_a_warning(hub, profile, fill, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    fill(profile, layout.VAE)
    hub.offers_xet = True
    state, warnings = run_step("weights", profile)
    assert (state.status, "without Xet" in warnings, hub.requests.count("xet-token")) == ("done", True, 2)


@pytest.mark.parametrize(
    ("answered", "headers"), [(0, {"Retry-After": 240}), (1, {"RateLimit": '"resolvers";r=0;t=240'})]
)
def test_it_waits_as_long_as_a_429_asks(hub, tmp_path, answered, headers):
    """The first request for a file is our listing, and the second is the library's own."""
    hub.refusals, pauses = [None] * answered + [(429, headers)], []
    hub_client = client.HubClient(lambda _: None)
    hub_client._cancelled.wait = pauses.append
    file = next(file for file in manifest.FILES if file.path == layout.VAE)
    assert hub_client.download(file, hub_client.listing(file), tmp_path, lambda _: None, False) == file.sha256
    assert pauses == [240]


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
    (folder / layout.TOKENIZER).write_bytes((folder / layout.TOKENIZER).read_bytes().replace(b"woman", b"human"))
    assert run_step("weights", profile)[0].status == "failed"


def test_too_little_disk_is_found_before_the_download(hub, profile, fill):
    fill(profile, layout.VAE)
    hub.listed_sizes[VAE] = 10**16
    state, _ = run_step("weights", profile)
    assert (state.status, "of disk is needed" in state.detail, hub.downloads) == ("failed", True, [])


def test_a_disk_that_fills_up_is_named_and_the_next_restore_resumes(hub, profile, fill, tmp_path):
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = ["cut", 404]
    run_step("weights", profile)
    (partial,) = folder.rglob("*.incomplete")
    partial.rename(tmp_path / "partial")
    partial.symlink_to("/dev/full")
    state, _ = run_step("weights", profile)
    assert (state.status, "The disk or its quota is full" in state.detail) == ("failed", True), state.detail

    (tmp_path / "partial").replace(partial)
    assert run_step("weights", profile)[0].status == "done"
    assert hub.downloads[-1] == (VAE, CUT)


def test_check_calls_a_missing_file_missing(hub, profile, fill):
    folder = fill(profile)
    run_step("weights", profile)
    (folder / layout.VAE).unlink()
    assert run_step("weights", profile, check=True)[0].detail == f"{VAE} missing"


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
    assert (state.status, file.read_bytes()) == ("done", published[path])
    assert hub.bytes_sent == {file.name: len(published[path])}
    (kept,) = file.parent.glob("*.rejected-*")
    assert (kept.read_bytes(), kept.name in warnings) == (damaged, True)


def test_the_hubs_hash_wins_with_a_warning(hub, profile, fill):
    folder = fill(profile, layout.VAE)
    hub.contents[origin(layout.VAE)] = b"what was really published"
    state, warnings = run_step("weights", profile)
    assert (state.status, "using the hub's" in warnings) == ("done", True)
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


def test_a_mirror_that_serves_no_ranges_will_do(hub, profile, fill, published):
    folder = fill(profile, layout.SINGLE_ADAPTER, layout.VAE)
    hub.serves_ranges, hub.faults[VAE] = False, ["cut"]
    assert run_step("weights", profile)[0].status == "done"
    assert (folder / layout.VAE).read_bytes() == published[layout.VAE]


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
        "import pickle, signal, sys; from bootstrap.restore import runner; from warmtalk.weights import manifest;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # a shell's background jobs inherit it ignored
        "manifest.FILES, manifest.LAYOUT, profile = pickle.load(sys.stdin.buffer);"
        "print(runner.restore(profile, only='weights')[0].status)"
    )
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process.stdin:
        pickle.dump((manifest.FILES, manifest.LAYOUT, profile), process.stdin)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_stops_it_at_once_and_the_next_restore_resumes(hub, profile, fill, published, number):
    folder = fill(profile, layout.VAE)
    hub.faults[VAE] = ["stall"]
    with start_restore(profile) as process:
        wait_for(lambda: sum(map(machine.bytes_under, folder.rglob(".*.incoming"))) >= CUT)
        process.send_signal(number)
        process.wait(10)  # where the stall would last a minute
    assert run_step("weights", profile)[0].status == "done"
    assert hub.downloads == [(VAE, 0), (VAE, CUT)]
    assert (folder / layout.VAE).read_bytes() == published[layout.VAE]


def test_two_workspaces_at_once_fetch_into_a_shared_folder_once(hub, profile, fill, tmp_path):
    profile = replace(profile, weights=tmp_path / "shared")
    fill(profile, layout.VAE)
    with start_restore(profile) as one, start_restore(replace(profile, workspace=tmp_path / "other")) as other:
        assert {one.stdout.read(), other.stdout.read()} == {b"done\n"}
    assert hub.bytes_sent == {VAE: VAE_BYTES}


def test_stand_ins_never_pass_for_the_published_files(hub, profile):
    profile.weights_folder.mkdir(parents=True)
    (profile.weights_folder / "STAND-IN.json").write_text("{}")
    state, _ = run_step("weights", profile)
    assert (state.status, "stand-in" in state.detail, hub.requests) == ("failed", True, [])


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
