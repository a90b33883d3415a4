"""The `weights` step on a ComfyUI folder: what it takes, what it refuses, what it asks, and that it writes nothing."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import warmtalk
from app.cli.profile_file import read_profile
from bootstrap.restore.backup.pack import pack
from bootstrap.restore.backup.unpack import unpack
from bootstrap.restore.runner import restore, succeeded
from bootstrap.restore.step import Note
from bootstrap.steps import weights as step
from bootstrap.steps.weights import examine
from bootstrap.steps.weights.reading import read_candidates
from bootstrap.steps.weights.scan import is_foreign
from tests.support.hub import published_contents, publishing
from tests.support.reference import all_frames, assert_as_upstream, case_inputs
from tests.support.repackaged import (
    E4M3,
    E5M2,
    cast,
    comfyui_files,
    dequantised,
    description,
    save,
    scaled,
    tiny,
    transformers_umt5,
)
from tests.support.restore import context_of, restore_tiny, small_profile, snapshot, statuses, workspace_state_of
from warmtalk.config.profile import Profile
from warmtalk.config.weight_files import WeightFiles
from warmtalk.errors import InputError, WeightsError
from warmtalk.request.model_record import model_change_notes, model_record
from warmtalk.system.digests import sha256_of
from warmtalk.weights import layout, manifest
from warmtalk.weights.derived.folder import describe_changes

DIT, ADAPTER, MULTI = "vae/sdxl_vae.safetensors", "model_patches/multi.safetensors", "model_patches/single.safetensors"
UMT5, VAE, LORA = "loras/old/anime.safetensors", "diffusion_models/download (1)", "checkpoints/flux.safetensors"
CLIP, WAV2VEC2 = "text_encoders/t5xxl.sft", "clip_vision/clip_vision_h.safetensors"
SMALL_FILES = (layout.DIT_CONFIG, layout.TOKENIZER, layout.AUDIO_CONFIG)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for path, state in comfyui_files().items():
        save(state, folder / path)
    return folder


@pytest.fixture(scope="module")
def dit():
    return tiny(layout.DIT)


@pytest.fixture
def models(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "models")


@pytest.fixture(scope="module")
def published(tiny_folder):
    return published_contents(tiny_folder)


@pytest.fixture
def hub(published, monkeypatch):
    with publishing(published, monkeypatch) as hub:
        yield hub


@pytest.fixture
def profile(hub, models, tmp_path, published, monkeypatch):
    """For speed, the files are read in this process, and a download is a copy. The soak tests use neither shortcut."""

    @contextmanager
    def in_this_process(_, *arguments, **__):
        sent = []
        read_candidates(SimpleNamespace(send=sent.append), *arguments)
        yield SimpleNamespace(messages=lambda: sent)

    def copy(_, file, listing, folder, *__, **___):
        (path := folder / file.path_in_repository).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(published[file.path])
        return context_of(profile).sha256(path)[0]

    monkeypatch.setattr(examine, "Child", in_this_process)
    monkeypatch.setattr(step.HubClient, "download", copy)
    profile = Profile(workspace=tmp_path / "workspace", weights=models)
    return profile


def run(profile, only="weights", **options):
    """The step's last state, and all that it said."""
    events = []
    (state,) = restore(profile, only=only, on_event=events.append, **options)
    return state, "\n".join(event.text for event in events if isinstance(event, Note))


def chosen(profile):
    return {part: str(path.relative_to(profile.weights)) for part, path in profile.own_files.items()}


def fetched(profile):
    return {file.path for file in manifest.FILES if (profile.paths.weights / file.path).exists()} - {*SMALL_FILES}


def tuned(state):
    """Closer to `state` than its own rounding to FP8 is."""
    torch.manual_seed(0)
    return {name: value * (1 + 0.01 * torch.randn_like(value)) for name, value in state.items()}


def test_each_part_is_found_by_its_tensors_and_then_needs_no_hub(hub, profile, models):
    profile, before = replace(profile, two_speakers=True), snapshot(models)
    assert step.bytes_to_write(context_of(profile)).keys() == {profile.paths.weights}
    assert sum(step.bytes_to_write(context_of(profile)).values()) < 100_000
    assert "they have the DiT, the adapter" in run(profile, check=True)[0].detail

    state, said = run(profile)
    assert state.status == "done", state.detail
    parts = {"dit": DIT, "adapter": ADAPTER, "two_speaker_adapter": MULTI, "lora": LORA, "text_encoder": UMT5}
    assert chosen(profile) == parts | {"image_encoder": CLIP, "vae": VAE, "audio_encoder": WAV2VEC2}
    assert (fetched(profile), snapshot(models), profile.has_two_speakers) == (set(), before, True)
    assert f"Using {models / DIT} as the DiT, in fp32. A sample of its values matches" in said
    assert "Still to fetch" in said and "8 bits" not in said
    assert sum(hub.bytes_sent.values()) < 100_000

    record = model_record(profile)
    assert (record["weights"], record["own_files"]["dit"]) == ("custom", sha256_of(models / DIT))
    assert record["own_files"].keys() == {"dit", "text_encoder", "image_encoder", "vae", "audio_encoder"}
    assert "other files of weights" in model_change_notes(record, replace(profile, weights=None), "a.mp4")[0]
    hub.requests.clear()
    assert (run(profile)[0].status, hub.requests) == ("ok", [])


def test_what_is_missing_or_only_looks_right_is_fetched_into_the_workspace(profile, models):
    for path in (CLIP, ADAPTER):  # which leaves the two-speaker adapter
        (models / path).unlink()
    save(tuned(tiny(layout.AUDIO_ENCODER)), models / WAV2VEC2)
    save(tuned(tiny(layout.LORA)), models / LORA)
    before = snapshot(models)
    state, said = run(profile)
    assert (state.status, snapshot(models)) == ("done", before)
    expected = {layout.IMAGE_ENCODER, layout.SINGLE_ADAPTER, layout.AUDIO_ENCODER_SAFETENSORS, layout.LORA}
    assert fetched(profile) == expected
    assert all(f"{models / path} is not used" in said for path in (MULTI, WAV2VEC2, LORA))


@pytest.mark.soak
def test_the_published_model_beats_a_more_precise_lookalike_and_then_precision_decides(profile, models, dit):
    save(cast(tuned(dit), torch.float16), models / DIT)
    for name, state in {"e5m2": scaled(dit, E5M2), "plain": cast(dit, E4M3), "scaled": scaled(dit)}.items():
        save(state, models / name)
    shutil.copy(models / "scaled", models / "scaled copy")
    save(scaled(transformers_umt5(tiny(layout.TEXT_ENCODER))), models / "an umt5")
    state, said = run(profile)
    assert (chosen(profile)["dit"], chosen(profile)["text_encoder"]) == ("scaled", UMT5)
    assert "in 8 bits already" in said and "the DiT is scaled (scaled E4M3 FP8" in state.detail

    for name in ("e5m2", "plain", "scaled", "scaled copy"):
        (models / name).unlink()
    assert run(profile)[0].status == "done"
    assert "dit" not in chosen(profile) and layout.DIT in fetched(profile)


def test_a_lone_lookalike_dit_is_used_and_named(profile, models, dit):
    name = os.fsdecode("万相".encode("gbk"))  # as an archive from Windows leaves it
    save(scaled(tuned(dit)), models / DIT).rename(models / name)
    state, said = run(profile)
    assert (state.status, chosen(profile)["dit"], b"the DiT is ?" in state.detail.encode()) == ("done", name, True)
    assert "it is another model, such as Wan's 720P" in said


@pytest.mark.parametrize("case", ["equally precise", "different models"])
def test_two_equal_candidates_are_a_question_that_the_profile_answers(profile, models, case):
    vae = tiny(layout.VAE)
    rival = save(vae if case == "equally precise" else cast(tuned(vae), torch.bfloat16), models / "rival")
    state, _ = run(profile)
    assert state.status == "failed"
    assert all(words in state.detail for words in (case, str(rival), str(models / VAE), "files.vae"))
    assert not profile.paths.weights.exists()
    profile = replace(profile, files=WeightFiles(vae=rival))
    assert (run(profile)[0].status, chosen(profile)["vae"]) == ("done", "rival")


def test_with_nothing_to_compare_an_adapter_is_not_guessed(hub, profile, models):
    hub.serves_ranges = False
    (models / ADAPTER).unlink()
    state, _ = run(profile)
    assert (state.status, "files.adapter" in state.detail) == ("failed", True)


def test_other_models_and_formats_are_refused_by_name(profile, models, dit):
    rotated = {"blocks.0.ffn.0.comfy_quant": description(format="int8_tensorwise", convrot=True)}
    refusals = {
        "t2v": (
            dit | {"patch_embedding.weight": torch.zeros(256, 16, 1, 2, 2)},
            "patch_embedding.weight has the shape",
        ),
        "wan2.2": ({name: value for name, value in dit.items() if "img" not in name}, "lacks the tensor img_emb"),
        "vace": (dit | {"vace_blocks.0.after_proj.weight": torch.zeros(2, 2)}, "also has the tensor vace_blocks"),
        "rotated": (scaled(dit, spelling="weight_scale") | rotated, "convrot"),
    }
    reasons = {save(state, models / name): reason for name, (state, reason) in refusals.items()}
    (gguf := models / "q4.safetensors").write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    (cut := models / "cut.safetensors").write_bytes((models / DIT).read_bytes()[:-1])
    (gone := models / "gone.safetensors").symlink_to("nowhere")
    (models / "loop").symlink_to(models)
    os.mkfifo(models / "pipe.safetensors")
    state, said = run(profile)
    assert (state.status, chosen(profile)["dit"]) == ("done", DIT)
    for path, reason in (reasons | {gguf: "GGUF", cut: "damaged", gone: "a link to nothing"}).items():
        assert any(str(path) in line and reason in line for line in said.splitlines()), path

    for path, reason in {gguf: "GGUF", models / "vace": "vace_blocks", gone: "not a file"}.items():
        state, _ = run(replace(profile, files=WeightFiles(dit=path)))
        assert (state.status, "files.dit" in state.detail, reason in state.detail) == ("failed", True, True)


@pytest.mark.soak
def test_the_published_files_are_found_under_other_names_too(profile, models, tiny_folder):
    shutil.copytree(tiny_folder / layout.WAN, models / "diffusers/wan")
    (models / "diffusers/wan/Wan2.1_VAE.pth").rename(models / "decoder.ckpt")
    (models / WAV2VEC2).unlink()
    assert run(profile)[0].status == "done"
    assert (chosen(profile)["vae"], chosen(profile)["dit"].endswith("index.json")) == ("decoder.ckpt", True)
    assert (model_record(profile)["weights"], "own_files" in model_record(profile)) == ("published", False)


@pytest.mark.soak
def test_a_named_file_makes_stale_what_came_from_the_published_one(profile, models):
    plain = replace(profile, weights=None)
    assert run(plain)[0].status == "done"
    sources = workspace_state_of(plain).model_sources()
    for part, path in {"dit": DIT, "audio_encoder": WAV2VEC2}.items():
        named = replace(plain, files=WeightFiles(**{part: models / path}))
        assert describe_changes(sources, workspace_state_of(named).model_sources())
        assert run(named)[0].status == "done"
    assert (run(plain)[0].status, workspace_state_of(plain).model_sources()) == ("ok", sources)


def test_a_folder_whose_disk_is_not_mounted_is_not_filled(profile, models):
    assert run(profile)[0].status == "done"
    shutil.rmtree(models)
    assert (run(profile)[0].status, models.exists()) == ("failed", False)


def test_a_subfolder_whose_disk_is_not_mounted_is_not_replaced_by_a_download(profile, models, tmp_path):
    (models / "loras").symlink_to(disk := (models / "loras").rename(tmp_path / "disk"))
    assert run(profile)[0].status == "done"
    away = disk.rename(tmp_path / "away")
    state, _ = run(profile)
    assert (state.status, str(models / "loras") in state.detail, fetched(profile)) == ("failed", True, set())
    away.rename(disk)
    assert run(profile)[0].status == "ok"


def test_a_later_search_keeps_to_what_was_fetched_and_to_the_published_model(profile, models, dit):
    clip = (models / CLIP).rename(models.with_name("clip"))
    save(tuned(dit), models / "720p")
    assert run(profile)[0].status == "done"
    (models / DIT).unlink()
    assert run(profile)[0].status == "done"
    clip.rename(models / CLIP)
    next(profile.paths.weights.rglob("*-00003-*")).unlink()
    assert run(replace(profile, two_speakers=True))[0].status == "done"
    assert chosen(profile).keys() & {"dit", "image_encoder", "two_speaker_adapter"} == {"two_speaker_adapter"}


def test_a_file_that_was_replaced_is_not_loaded_until_a_restore_has_examined_it(profile, models):
    assert run(profile)[0].status == "done"
    shutil.copy(models / MULTI, models / ADAPTER)
    with pytest.raises(WeightsError, match=r"multi\.safetensors has changed since it was chosen"):
        warmtalk.load(profile)
    assert (run(profile)[0].status, fetched(profile)) == ("done", {layout.SINGLE_ADAPTER})


def test_a_disk_that_is_too_small_comes_with_what_the_folder_lacks_and_why(profile, models, monkeypatch):
    (models / DIT).write_bytes(b"GGUF" + bytes(100))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    state, said = run(replace(profile, tiny=True), "host")
    assert (state.status, "GGUF" in said, "no usable file for the DiT," in said) == ("failed", True, True)


def test_all_questions_are_asked_at_once(profile, models):
    save(tiny(layout.VAE), models / "another vae")
    save(tiny(layout.TEXT_ENCODER), models / "another umt5")
    assert all(words in run(profile)[0].detail for words in ("files.vae", "files.text_encoder", "--profile"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([], False),
        (["notes.txt", layout.LORA, layout.SINGLE_ADAPTER, "InfiniteTalk/quant_models/int8.safetensors"], False),
        ([layout.VAE, "style.safetensors"], False),
        ([layout.VAE, "diffusion_models/readme.txt"], True),
        (["put_vae_here"], True),
        ([layout.LORA, "InfiniteTalk/Single_fp16.safetensors"], True),
    ],
)
def test_only_a_folder_of_the_published_layout_is_ours_to_fill(tmp_path, files, expected):
    (folder := tmp_path / "folder").mkdir()
    for path in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    assert is_foreign(Profile(workspace=tmp_path / "workspace", weights=folder)) == expected


def test_the_profile_names_files_relative_to_itself(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("files:\n  dit: models/a.safetensors\n  adapter: b\n")
    assert read_profile(file, {}).profile.own_files == {
        "dit": tmp_path / "models/a.safetensors",
        "adapter": tmp_path / "b",
    }
    with pytest.raises(InputError, match="flashtalk takes none"):
        read_profile(file, {"model": "flashtalk"})


@pytest.mark.soak
def test_two_thousand_other_models_take_seconds(profile, models):
    names = [f"lora_unet_down_blocks_{block}_attentions_to_q.lora_up.weight" for block in range(1000)]
    other = save({name: torch.zeros(1) for name in names}, models / "loras/0.safetensors")
    for number in range(1, 2000):
        os.link(other, models / f"loras/{number}.safetensors")
    (damaged := models / "loras/damaged.safetensors").write_bytes(other.read_bytes()[:5000])
    start = time.process_time()
    state, said = run(profile)
    print(f"{(seconds := time.process_time() - start):.1f} s")
    assert (state.status, f"Passing over {damaged}: it is damaged" in said, seconds < 20) == ("done", True, True)


def frames_of(profile):
    pipeline = warmtalk.load(replace(profile, backend="reference"))
    return list(pipeline.windows(case_inputs("one_window")))


@pytest.mark.soak
def test_a_read_only_folder_gives_the_reference_frames_with_no_part_downloaded(hub, models, tmp_path):
    subprocess.run(["chmod", "-R", "a-w", models], check=True)
    profile, before = Profile(workspace=tmp_path / "workspace", weights=models), snapshot(models)
    assert run(profile)[0].status == "done"
    assert (fetched(profile), snapshot(models)) == (set(), before)
    assert_as_upstream(frames_of(profile), "one_window")


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["bf16", "plain", "scaled"])
def test_a_rounded_file_gives_the_frames_of_its_values_in_the_published_layout(profile, models, tiny_folder, kind):
    dtype = torch.bfloat16 if kind == "bf16" else E4M3
    store, values = (scaled, dequantised) if kind == "scaled" else [lambda state: cast(state, dtype)] * 2
    plain = shutil.copytree(tiny_folder, models.with_name("plain"))
    for path, place in {layout.DIT: DIT, layout.SINGLE_ADAPTER: ADAPTER, layout.TEXT_ENCODER: UMT5}.items():
        state = tiny(path)
        save(store(transformers_umt5(state) if place == UMT5 else state), models / place)
        state = cast(values(state), torch.float32)
        if place == UMT5:
            torch.save(state, plain / path)
        else:
            save(state, (plain / path).with_name("all.safetensors") if place == DIT else plain / path)
    (plain / layout.DIT).write_text('{"weight_map": {"all": "all.safetensors"}}')
    assert (run(profile)[0].status, fetched(profile)) == ("done", set())
    expected = frames_of(Profile(workspace=plain / "nowhere", weights=plain))
    assert np.array_equal(all_frames(frames_of(profile)), all_frames(expected))


@pytest.mark.soak
def test_a_scaled_dit_is_calibrated_proved_and_backed_up_and_still_named_once_it_is_gone(models, tmp_path, dit):
    save(scaled(dit), models / DIT)
    profile = small_profile(tmp_path / "first", weights=models)
    for name in ("weights", "calibrate", "prove"):
        assert succeeded(states := restore(profile, only=name)), states
    assert (statuses(profile), fetched(profile)) == (["ok"] * 3, set())
    check = "import sys; from app.cli.main import main; sys.modules['torch'] = None; main()"
    flags = ["--only", "weights", "--check", "--tiny", "--workspace", profile.workspace, "--weights", models]
    subprocess.run([sys.executable, "-c", check, "restore", *flags], check=True)

    with (tmp_path / "backup.tar").open("wb") as output:
        pack(profile, output)
    sha256 = sha256_of(models / DIT)
    (models / DIT).unlink()
    second = replace(profile, workspace=tmp_path / "second")
    with (tmp_path / "backup.tar").open("rb") as source:
        unpack(second, source, "backup.tar")
    state, _ = run(second)
    assert "the DiT was prepared from a file that is not the published one" in state.detail
    assert (statuses(second)[:2], fetched(second)) == (["ok"] * 2, set())
    assert model_record(second)["own_files"]["dit"] == sha256


@pytest.mark.soak
def test_prepared_weights_outlast_their_file_and_are_not_replaced_by_a_coarser_one(models, tmp_path, dit):
    save(scaled(dit), models / "fp8")
    profile = small_profile(tmp_path / "workspace", weights=models)
    restore_tiny(profile, "weights", "calibrate")
    (models / DIT).rename(models / "renamed")
    assert (run(profile)[0].status, chosen(profile)["dit"], statuses(profile)[:2]) == ("done", "renamed", ["ok"] * 2)

    (models / "renamed").unlink()
    assert f"{models / 'fp8'} is not used" in run(profile)[1]
    assert ("dit" in chosen(profile), statuses(profile)[:2]) == (False, ["ok"] * 2)

    save(cast(tiny(layout.VAE), torch.bfloat16), models / VAE)  # the calibration that follows needs a DiT
    assert (run(profile)[0].status, chosen(profile)["dit"], fetched(profile)) == ("done", "fp8", set())
