"""The `weights` step on a ComfyUI folder: what it takes, what it refuses, what it asks, and that it writes nothing."""

import os
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from app.cli.profile_file import read_profile
from bootstrap.steps import weights as step
from bootstrap.steps.weights.scan import is_foreign
from tests.support.own_files import ADAPTER, CLIP, DIT, LORA, MULTI, UMT5, VAE, WAV2VEC2, chosen, fetched, run, tuned
from tests.support.repackaged import (
    E4M3,
    E5M2,
    cast,
    description,
    save,
    scaled,
    tiny,
    transformers_umt5,
)
from tests.support.restore import context_of, snapshot
from warmtalk.config.profile import Profile
from warmtalk.config.weight_files import WeightFiles
from warmtalk.errors import InputError
from warmtalk.request.model_record import model_change_notes, model_record
from warmtalk.system.digests import sha256_of
from warmtalk.weights import layout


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
