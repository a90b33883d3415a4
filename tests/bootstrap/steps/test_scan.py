"""Looking through a folder as people really have it."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from bootstrap.steps.weights.scan import is_foreign, scan_folder
from tests.support.repackaged import save, tiny
from warmtalk.config.profile import Profile
from warmtalk.weights import layout
from warmtalk.weights.parts import parts_of
from warmtalk.weights.tensors import WeightsFolder


@pytest.fixture(scope="module")
def vae():
    return tiny(layout.VAE)


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "Comfy UI/models/diffusion_models").mkdir(parents=True)
    return folder.parent


def profile_of(models):
    return Profile(workspace=models.parent / "workspace", weights=models, tiny=True)


def scan(models):
    profile = profile_of(models)
    return scan_folder(profile, list(parts_of(profile.model_spec).values()))


@pytest.mark.parametrize("name", ["万相 VAE (1).SAFETENSORS", "Vae.CKPT"])
@pytest.mark.parametrize("kind", ["safetensors", "torch", "a trainer's checkpoint"])
def test_a_file_is_read_by_its_content_under_any_name(models, vae, name, kind):
    if kind == "safetensors":
        save(vae, models / "file")
    else:
        torch.save(vae if kind == "torch" else {"state_dict": vae, "global_step": 7}, models / "file")
    path = (models / "file").rename(models / name)
    assert (scan(models).candidates, scan(models).passed_over) == ({"vae": [path]}, {})
    tensors = WeightsFolder(models, {layout.VAE: path}).tensors(layout.VAE)
    assert torch.equal(tensors.read("conv1.weight"), vae["conv1.weight"])


def test_a_name_in_another_encoding_is_found(models, vae):
    path = save(vae, models / "file").rename(models / os.fsdecode("万相.safetensors".encode("gbk")))
    assert scan(models).candidates == {"vae": [path]}


def test_links_to_one_file_are_one_candidate_and_a_broken_link_is_named(models, vae, tmp_path):
    file = save(vae, tmp_path / "disk/vae.safetensors")
    os.link(file, models / "a")
    links = {"b": file, "vae": file.parent, "up": "..", "loop": "loop", "text_encoders": tmp_path / "unmounted"}
    for name, target in links.items():
        (models / name).symlink_to(target)
    found = scan(models)
    assert found.candidates == {"vae": [models / "a"]}
    assert found.passed_over == dict.fromkeys([models / "loop", models / "text_encoders"], "is a link to nothing")


def test_the_hubs_cache_is_read_through_its_links(models, tiny_folder):
    for folder in ("blobs", "snapshots"):
        (models / folder).mkdir()
    for number, file in enumerate((tiny_folder / layout.WAN).glob("diffusion_pytorch_model*")):
        (models / "snapshots" / file.name).symlink_to(shutil.copy(file, models / f"blobs/{number}"))
    index = models / "snapshots" / Path(layout.DIT).name
    assert scan(models).candidates == {"dit": [index]}

    next(index.parent.glob("*-00003-*")).unlink()
    assert (scan(models).candidates, "shards" in scan(models).passed_over[index]) == ({}, True)


def test_a_download_that_has_its_full_size_and_not_yet_its_content_is_passed_over(models):
    """A downloader with several connections sizes the file first."""
    state = tiny(layout.DIT)
    paused, abandoned = save(state, models / "paused.safetensors"), save(state, models / "abandoned.safetensors")
    (models / "paused.safetensors.aria2").write_bytes(b"\0\1")
    with abandoned.open("r+b") as file:
        file.seek(abandoned.stat().st_size // 3)
        file.write(bytes(2**21))
    found = scan(models)
    assert (found.candidates, found.passed_over.keys()) == ({}, {paused, abandoned})
    assert all("downloaded" in reason for reason in found.passed_over.values())


@pytest.mark.parametrize("named", ["models", "."])
def test_comfyuis_further_folders_are_searched_too(models, vae, tmp_path, named):
    file, clip = save(vae, tmp_path / "disk/VAE/a"), save(tiny(layout.IMAGE_ENCODER), tmp_path / "elsewhere/b")
    (config := models.parent / "extra_model_paths.yaml").write_text(
        f"a111:\n  base_path: {tmp_path}/disk\n  is_default: true\n  vae: |\n    nowhere\n    VAE\n"
        "empty:\nother:\n  clip_vision: ../elsewhere\n"
    )
    found = scan(models.parent / named)
    assert (found.candidates, found.passed_over) == ({"vae": [file], "image_encoder": [clip]}, {})

    config.write_text("a111: [")
    assert scan(models.parent / named).passed_over.keys() == {config}


def test_comfyuis_own_python_is_not_searched(models):
    (packages := models.parent / "venv/lib/python3.12/site-packages").mkdir(parents=True)
    (packages / "distutils-precedence.pth").write_text("import os\n")
    assert scan(models.parent).passed_over == {}


def test_a_folder_with_a_model_in_upper_case_is_not_ours_to_fill(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    torch.save({"weight": torch.zeros(1)}, folder / "MODEL.CKPT")
    assert is_foreign(profile_of(folder))
