"""A video holds none of its user's words, a retake still finds the prompts, and files are known by their content."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import warmtalk
from tests.support.server import PICTURE, speech
from tests.support.service import api_client, open_service
from warmtalk import InputError, Profile, Settings
from warmtalk.request.model_record import is_same_model, model_record
from warmtalk.request.provenance import input_hashes
from warmtalk.request.request import Request
from warmtalk.speech import Voice
from warmtalk.system.digests import sampled_hash
from warmtalk.weights import layout

PROMPTS = {"prompt": "A secret plan.", "prompt_at": ("0.6 A secret wink.",)}
QUICK = Settings(size="32x32", steps=1, window=17, motion_frames=5)


@pytest.fixture(scope="module")
def made(tiny_pipeline, tmp_path_factory):
    folder, pipeline = tmp_path_factory.mktemp("made"), tiny_pipeline()
    (audio := folder / "secret.wav").write_bytes(speech(2))
    settings = replace(QUICK, **PROMPTS, negative_prompt="A secret fear.", text_guidance=2)
    warmtalk.generate(pipeline, warmtalk.read_inputs(PICTURE, audio, settings, pipeline.profile), folder / "secret.mp4")
    return folder / "secret.mp4", audio, pipeline.profile


def test_a_retake_inherits_the_prompts_in_its_workspace_and_asks_for_them_elsewhere(made, tmp_path):
    video, audio, profile = made

    def retake(profile, **given):
        return warmtalk.read_inputs(PICTURE, audio, replace(QUICK, at=0.4, **given), profile, continue_from=video)

    assert b"secret" not in video.read_bytes()
    assert vars(retake(profile).settings).items() >= PROMPTS.items()
    assert not any(path.stat().st_mode & 0o077 for path in (profile.paths.prompts, *profile.paths.prompts.iterdir()))

    elsewhere = replace(profile, workspace=tmp_path)
    with pytest.raises(InputError, match="give the prompt") as refusal:
        retake(elsewhere)
    assert refusal.value.field == "prompt" and retake(elsewhere, prompt="New.").settings.prompt == "New."
    assert any("had timed prompts too" in note for note in retake(elsewhere, prompt=PROMPTS["prompt"]).notes)


def test_a_server_has_the_prompts_for_as_long_as_a_job_has(made, tmp_path):
    video, audio, _ = made
    files = {"input_reference": ("a.png", PICTURE.read_bytes()), "audio": ("a.wav", audio.read_bytes())}
    retake = {"files": files | {"continue_from": ("a.mp4", video.read_bytes())}, "data": {"at": "0.4"}}
    with closing(open_service(tmp_path)) as service:
        http = api_client(service)
        first = http.post("/v1/videos", files=files, data=PROMPTS).json()
        second = http.post("/v1/videos", **retake).json()
        assert (second["prompt"], second["settings"]["prompt_at"]) == (PROMPTS["prompt"], [*PROMPTS["prompt_at"]])
        for job in (first, first, second, second):  # cancelled, and then deleted
            http.delete(f"/v1/videos/{job['id']}")
        assert http.post("/v1/videos", **retake).json()["error"]["param"] == "prompt"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


@pytest.mark.parametrize("name", ["secret.safetensors", f"weights/{layout.VAE}"])
def test_a_model_file_that_is_replaced_under_its_name_is_another_model(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    profile = Profile(workspace=tmp_path, loras=(str(tmp_path / "secret.safetensors"),))
    file.write_text("first")
    recorded = model_record(profile)
    shutil.copy(file, tmp_path / "copy")
    file.write_text("second")
    assert not is_same_model(recorded, model_record(profile)) and "secret" not in str(recorded)
    (tmp_path / "copy").replace(file)
    assert is_same_model(recorded, model_record(profile))


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_large_weights_that_differ_in_one_small_tensor_are_told_apart(tmp_path, save):
    def saved(bias):
        save({"a": torch.zeros(2_000_000), "b": torch.full([8], bias), "c": torch.zeros(2_500_000)}, tmp_path / "w.bin")
        return sampled_hash(tmp_path / "w.bin")

    assert saved(1.0) == saved(1.0) != saved(2.0)


def test_a_voice_that_is_replaced_under_its_name_is_another_voice(tmp_path):
    (file := tmp_path / "mine.onnx").write_text("first")
    before = input_hashes(Request({}, "Hello."), Voice(voice=str(file)))
    file.write_text("second")
    assert input_hashes(Request({}, "Hello."), Voice(voice=str(file))) != before
