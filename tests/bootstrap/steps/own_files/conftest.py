"""A ComfyUI folder with every part, and a hub on loopback with the published files."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from bootstrap.steps import weights as step
from bootstrap.steps.weights import examine
from bootstrap.steps.weights.reading import read_candidates
from tests.support.hub import published_contents, publishing
from tests.support.repackaged import (
    comfyui_files,
    save,
    tiny,
)
from tests.support.restore import context_of
from warmtalk.config.profile import Profile
from warmtalk.weights import layout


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
