"""Looking through a folder of any models for files that may be parts of ours. Only headers are read, without torch."""

import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from warmtalk.config.models import LayoutName
from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.weights import layout, manifest
from warmtalk.weights.layout import Shapes
from warmtalk.weights.parts import SHARD_INDEX, Part
from warmtalk.weights.spellings import published_shapes, stored_names

_COMFYUI_FOLDERS = {"diffusion_models", "text_encoders", "clip_vision", "model_patches", "custom_nodes"}
_COMFYUI_PLACEHOLDER = re.compile(r"put_\w+_here")
_SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
_MODEL_SUFFIXES = (*_SAFETENSORS_SUFFIXES, ".pth", ".pt", ".ckpt", ".bin", ".gguf", ".onnx", ".engine")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.safetensors$")


@dataclass
class Scan:
    candidates: dict[str, list[Path]] = field(default_factory=dict)  # by part
    passed_over: dict[Path, str] = field(default_factory=dict)  # and why: the rest of a sentence about the file


def is_foreign(profile: Profile) -> bool:
    """Whether --weights names another program's folder, where nothing may be written."""
    folder = profile.weights
    if not folder or not folder.is_dir() or folder.resolve() == profile.paths.weights.resolve():
        return False
    names = {path.name for path in folder.iterdir()}
    if _COMFYUI_FOLDERS & {*names, folder.resolve().name} or any(map(_COMFYUI_PLACEHOLDER.fullmatch, names)):
        return True
    if names & {layout.WAN, layout.STAND_IN_MARKER}:
        return False
    folders = {folder / file.repository.folder for file in manifest.FILES} - {folder / manifest.LORAS.folder}
    published = {folder / file.path for file in manifest.FILES}
    # A copy of one of our repositories has further models in it. Kijai's has a folder with the same name as one.
    copies = {each for each in folders if any(path.is_relative_to(each) and path.exists() for path in published)}
    return any(
        _is_model(path)
        for path in _walk(folder, profile.workspace, {})
        if path not in published and copies.isdisjoint(path.parents)
    )


def scan_folder(profile: Profile, parts: list[Part]) -> Scan:
    scan = Scan()
    for path in _walk(profile.weights_folder, profile.workspace, scan.passed_over):
        try:
            for part in _parts_in(path, parts, layout_of(profile)):
                scan.candidates.setdefault(part.key, []).append(path)
        except WeightsError as reason:
            scan.passed_over[path] = str(reason)
    return scan


def layout_of(profile: Profile) -> LayoutName:
    return profile.layout_name if profile.uses_stand_ins else manifest.LAYOUT


def needed_shapes(part: Part, name: LayoutName) -> Shapes:
    shapes = layout.shapes(name, part.path)
    return {tensor: shape for tensor, shape in shapes.items() if not (part.unused and re.match(part.unused, tensor))}


def why_not(part: Part, found: Shapes, needed: Shapes) -> str | None:
    """Why a file with the tensors `found` cannot be this part. Further tensors are not looked for."""
    if misshapen := [name for name in needed if found.get(name, needed[name]) != needed[name]]:
        name = misshapen[0]
        return f"is not {part.label} of this model: {name} has the shape {found[name]}, not {needed[name]}"
    if missing := [name for name in needed if name not in found]:
        return f"is not {part.label} of this model: it lacks the tensor {abbreviate(missing, 2)}"
    return None


def file_format(path: Path) -> Literal["safetensors", "pickle", "shards"] | None:
    """None for a file that holds no model. Raises for one that cannot be read."""
    try:
        with path.open("rb") as file:
            start = file.read(10)
    except OSError as error:
        if path.suffix not in _MODEL_SUFFIXES:
            return None
        raise WeightsError(f"cannot be read ({error.strerror})") from error
    if start.startswith(b"GGUF"):
        raise WeightsError("is in GGUF, which is not supported")
    if start[8:] == b'{"' or path.suffix in _SAFETENSORS_SUFFIXES:
        return "safetensors"
    if start.startswith(b"PK\3\4"):
        return "pickle"
    if path.name.endswith(f".safetensors{SHARD_INDEX}"):
        return "shards"
    if path.suffix in _MODEL_SUFFIXES:
        raise WeightsError("is in a format that is not supported")
    return None


def has_published_shards(index: Path, part: Part) -> bool:
    """No other shards are read, since what a restore derives records the DiT's hashes under the published names."""
    return part.path.endswith(SHARD_INDEX) and all(index.with_name(Path(it).name).is_file() for it in part.other_paths)


def _parts_in(path: Path, parts: list[Part], name: LayoutName) -> list[Part]:
    match file_format(path):
        case "shards":
            return [part for part in parts if has_published_shards(path, part)]
        case "pickle":  # its shapes can be read only with torch
            listing = _pickle_listing(path)
            return [part for part in parts if any(name.encode() in listing for name in part.signatures)]
        case "safetensors":
            return _parts_in_safetensors(path, parts, name)
    return []


def _parts_in_safetensors(path: Path, parts: list[Part], name: LayoutName) -> list[Part]:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise WeightsError("is damaged, or was not downloaded whole") from error
    tensors = file.keys()
    listing = "\n".join(tensors) + "\n"
    similar = [part for part in parts if any(f"{ending}\n" in listing for ending in part.signatures)]
    if not similar or (_SHARD.search(path.name) and any(path.parent.glob(f"*{SHARD_INDEX}"))):
        return []
    stored = {tensor.removesuffix("._data"): tuple(file.get_slice(tensor).get_shape()) for tensor in tensors}
    reasons = {
        part: why_not(part, published_shapes(stored_names(part.path, stored), stored), needed_shapes(part, name))
        for part in similar
    }
    if all(reasons.values()) and similar[0].key != "lora":  # other LoRAs are nothing to remark on
        raise WeightsError(reasons[similar[0]])
    return [part for part in similar if not reasons[part]]


def _pickle_listing(path: Path) -> bytes:
    """The part of torch's archive that has the tensors' names. It is searched as bytes, and never unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except (zipfile.BadZipFile, OSError) as error:
        raise WeightsError("is damaged, or was not downloaded whole") from error


def _is_model(path: Path) -> bool:
    try:
        return path.suffix in _MODEL_SUFFIXES or file_format(path) == "safetensors"
    except WeightsError:
        return True


def _walk(folder: Path, workspace: Path, passed_over: dict[Path, str]) -> Iterator[Path]:
    """Each file once, through links too, and without hidden folders or the workspace."""
    seen = {os.path.realpath(workspace), os.path.realpath(folder)}

    def is_new(path: Path) -> bool:
        target = os.path.realpath(path)
        new = target not in seen
        seen.add(target)
        return new

    def on_error(error: OSError) -> None:
        passed_over[Path(error.filename)] = f"cannot be read ({error.strerror})"

    for parent, folders, files in os.walk(folder.absolute(), onerror=on_error, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and is_new(Path(parent, name))]
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith("._")):  # macOS's metadata
            is_special = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113  (they never raise)
            if not is_special and is_new(path):
                yield path
