"""The lock, VERSIONS.txt and the manifest agree with what they were made from. `nox -s lock` mends the first two."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from bootstrap.install import lock, pins
from bootstrap.install.environment import SERVING
from bootstrap.install.pins import ROOT
from warmtalk.config.profile import Profile
from warmtalk.weights import manifest
from warmtalk.weights.layout import layout

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
GROUPS = {"base": PROJECT["project"]["dependencies"]} | PROJECT["project"]["optional-dependencies"]
LOCK = (ROOT / pins.LOCK).read_text()


def test_the_lock_keeps_the_constraints():
    text = (ROOT / pins.CONSTRAINTS).read_text()
    constraints = {pin.name: pin.version for pin in pins.parse(text)}
    assert len(constraints) == len(re.findall(r"^\w", text, re.MULTILINE)), "a hashed install takes only exact pins"
    locked = {pin.name: pin.version for pin in pins.parse(LOCK)}
    assert {name: locked.get(name) for name in constraints} == constraints | {"flash-attn": None}


@pytest.mark.parametrize(("group", "requirements"), (GROUPS | PROJECT["dependency-groups"]).items())
def test_the_lock_has_what_pyproject_asks_for(group, requirements):
    locked = {pin.name: pin.version for pin in pins.locked_pins(ROOT, "base", group)}
    for requirement in map(Requirement, requirements):
        assert locked[pins.canonical(requirement.name)] in requirement.specifier


def test_the_lock_has_a_hash_for_everything_and_names_no_index():
    assert all("--hash=sha256:" in pin.text for pin in pins.parse(LOCK))
    assert "://" not in LOCK


def test_serving_installs_a_voice_and_no_test_tools():
    names = {pin.name for pin in pins.locked_pins(ROOT, *SERVING)}
    assert names & {"piper-tts", "pytest", "nox", "ray", "diffusers"} == {"piper-tts"}


def test_versions_txt_is_current():
    assert (ROOT / lock.VERSIONS).read_text() == lock.versions_text()


def test_the_manifest_agrees_with_the_layout():
    entries = layout("published")
    for file in manifest.FILES:
        entry = entries.get(file.path, {})
        assert entry.get("repo", file.repository.name) == file.repository.name
        assert entry.get("path_in_repo", file.path_in_repository) == file.path_in_repository
        assert entry.get("published_sha256", file.sha256) == file.sha256
    assert sum(file.size or 0 for file in manifest.files_for(Profile())) == pytest.approx(93e9, rel=0.01)
