"""The profile's file: the one that we ship, the ways in which people save one, and the mistakes that they make."""

import pytest

from app.cli.profile_file import read_profile
from tests.support.server import ROOT
from warmtalk import InputError, Profile

TEXT = "# café\nmotion_frames: 5\nsizes:\n  - 48x32\nserver:\n  queue: 7\n"


def test_the_h100_profile_differs_from_the_defaults_only_by_its_memory_budget():
    profile = read_profile(ROOT / "profiles/h100.yaml", {}).profile
    assert profile == Profile(gpu_memory_gb=78, sizes=tuple(map(str, Profile().default_sizes)))


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(TEXT.replace(*change).encode() for change in [("\n", "\r\n"), ("  ", "\t"), ("_", "-"), (" ", "\xa0")]),
    ],
)
def test_every_way_of_saving_gives_the_same_profile(tmp_path, data):
    (file := tmp_path / "p.yaml").write_bytes(data)
    profile, serving, _ = read_profile(file, {})
    assert (profile, serving.queue) == (Profile(motion_frames=5, sizes=("48x32",)), 7)


@pytest.mark.parametrize(
    ("name", "encodings"),
    [
        *((name, "cp1252 utf-8 utf-8-sig") for name in ("é", "Åsa", "SãoÅsa", "€5", "cœur", "“größe”")),
        *((name, "utf-8 utf-16 utf-16-le utf-16-be") for name in ("naïveΩ", "主播テスト" * 9, "ไทย——😀")),
    ],
)
def test_a_file_of_one_line_is_decoded_correctly(tmp_path, name, encodings):
    for encoding in encodings.split():
        (file := tmp_path / "p.yaml").write_bytes(f"workspace: {name}".encode(encoding))
        assert read_profile(file, {}).profile.workspace == tmp_path / name, encoding


def test_paths_are_relative_to_the_file_and_flags_win(tmp_path):
    (file := tmp_path / "p.yaml").write_text("workspace: w\nloras: a.pt:0.5\nbackend: fp8\nspeech: {voice: v.onnx}")
    profile, _, voice = read_profile(file, {"backend": "reference"})
    assert (profile.workspace, profile.extra_loras) == (tmp_path / "w", [(tmp_path / "a.pt", 0.5)])
    assert (profile.backend, voice.voice) == ("reference", str(tmp_path / "v.onnx"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("windw: 81", "line 1 has the unknown key windw. Did you mean window"),
        ("queue: 3", "belongs under `server:`"),
        ("limits:\n  minutes: 3", "unknown key limits.minutes"),
        ("first-window: 33\nfirst_window: 17", "line 2 gives first_window a second time"),
        ("window: many", "window must be a whole number from 5 to 241, not 'many'"),
        ("server: {queue: 0}", "queue must be a whole number of at least 1"),
        ("sizes: [", "not valid YAML on line 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    (file := tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_profile(file, {})
