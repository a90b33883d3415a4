"""Listing the files in a user's folder of models, and in the further folders that ComfyUI is configured to read."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

PassedOver = dict[Path, str]  # and why: the rest of a sentence about the path

_EXTRA_PATHS = "extra_model_paths.yaml"
_NOT_MODEL_FOLDERS = ("base_path", "is_default", "custom_nodes")  # among that file's keys


def walk(folders: Iterable[Path], workspace: Path, passed_over: PassedOver) -> Iterator[Path]:
    """Links are followed. Hidden folders, Python's packages and the workspace are left out."""
    seen = {os.path.realpath(workspace)}

    def is_new(folder: Path) -> bool:
        target = os.path.realpath(folder)
        new = target not in seen
        seen.add(target)
        return new

    def on_error(error: OSError) -> None:
        passed_over[Path(error.filename)] = f"cannot be read ({error.strerror})"

    for top in folders:
        seen.add(os.path.realpath(top))
        for parent, children, files in os.walk(top.absolute(), onerror=on_error, followlinks=True):
            visible = (name for name in sorted(children) if not name.startswith(".") and name != "site-packages")
            children[:] = [name for name in visible if is_new(Path(parent, name))]
            for path in (Path(parent, name) for name in sorted(files) if not name.startswith("._")):  # macOS's metadata
                if is_broken_link(path):
                    passed_over[path] = "is a link to nothing"
                elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113  (not a pipe or device)
                    yield path


def is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114  (these never raise)


def extra_folders(folder: Path, passed_over: PassedOver) -> list[Path]:
    """Those that ComfyUI's configuration lists, if `folder` is ComfyUI's own or its `models`."""
    folder = folder.absolute()
    file = (folder.parent if folder.name == "models" else folder) / _EXTRA_PATHS
    if not file.is_file():
        return []
    found = []
    try:
        for section in filter(None, (yaml.safe_load(file.read_bytes()) or {}).values()):
            base = file.parent / os.path.expandvars(os.path.expanduser(section.get("base_path", "")))  # noqa: PTH111
            lists = (paths for kind, paths in section.items() if kind not in _NOT_MODEL_FOLDERS)
            found += [Path(os.path.normpath(base / line)) for paths in lists for line in paths.splitlines() if line]
    except (OSError, yaml.YAMLError, AttributeError, TypeError):
        passed_over[file] = "cannot be read as ComfyUI's list of further folders"
    return [path for path in dict.fromkeys(found) if os.path.isdir(path)]  # noqa: PTH112
