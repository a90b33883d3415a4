"""A file or a folder takes its name only once it is whole."""

import os

import pytest

from warmtalk.system.atomic import AtomicFile, atomic_folder, write_atomically


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, unnamed_files):
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    write_atomically(target := tmp_path / "file", "old")
    with pytest.raises(KeyError), AtomicFile(target) as path:
        path.write_text("half")
        raise KeyError
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    (tmp_path / ".folder.partial-left-by-a-kill").mkdir()
    for name in ("first", "second"):
        with atomic_folder(target := tmp_path / "folder") as folder:
            (folder / name).touch()
    with pytest.raises(KeyError), atomic_folder(target) as folder:
        (folder / "third").touch()
        raise KeyError
    assert sorted(tmp_path.rglob("*")) == [target, target / "second"]
