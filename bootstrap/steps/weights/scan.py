"""Looking through a folder of any models for files that may be parts of ours. Only headers are read, without torch."""

import os
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bootstrap.steps.weights.walk import PassedOver, extra_folders, walk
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
_UNFINISHED = "is damaged, or was not downloaded whole"
_GAP_BYTES = 2**20  # no trained model has so many zeros in a row
_GAP_PROBES = 256


@dataclass
class Scan:
    candidates: dict[str, list[Path]] = field(default_factory=dict)  # by part
    passed_over: PassedOver = field(default_factory=dict)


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
        for path in walk([folder], profile.workspace, {})
        if path not in published and copies.isdisjoint(path.parents)
    )


def scan_folder(profile: Profile, parts: list[Part]) -> Scan:
    scan, seen = Scan(), set()
    folders = [profile.weights_folder, *extra_folders(profile.weights_folder, scan.passed_over)]
    for path in walk(folders, profile.workspace, scan.passed_over):
        try:
            if not (found := _parts_in(path, parts, layout_of(profile))):
                continue
            if _has_gap(path):
                raise WeightsError(f"{_UNFINISHED}: part of it is still blank")
        except WeightsError as reason:
            scan.passed_over[path] = str(reason)
            continue
        if (inode := (path.stat().st_dev, path.stat().st_ino)) not in seen:  # links give one file several names
            seen.add(inode)
            for part in found:
                scan.candidates.setdefault(part.key, []).append(path)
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
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            start = file.read(10)
    except OSError as error:
        if suffix not in _MODEL_SUFFIXES:
            return None
        raise WeightsError(f"cannot be read ({error.strerror})") from error
    if os.path.exists(f"{path}.aria2"):  # noqa: PTH110  (pathlib's raises on a name that is too long)
        raise WeightsError("was not downloaded whole: aria2's control file is still beside it")
    if start.startswith(b"GGUF"):
        raise WeightsError("is in GGUF, which is not supported")
    if start.startswith(b"PK\3\4"):
        return "pickle"
    if start[8:] == b'{"' or suffix in _SAFETENSORS_SUFFIXES:
        return "safetensors"
    if path.name.endswith(f".safetensors{SHARD_INDEX}"):
        return "shards"
    if suffix in _MODEL_SUFFIXES:
        raise WeightsError("is in a format that is not supported")
    return None


def has_published_shards(index: Path, part: Part) -> bool:
    """No other shards are read, since what a restore derives records the DiT's hashes under the published names."""
    return part.path.endswith(SHARD_INDEX) and all(index.with_name(Path(it).name).is_file() for it in part.other_paths)


def _parts_in(path: Path, parts: list[Part], name: LayoutName) -> list[Part]:
    match file_format(path):
        case "shards":
            similar = _mentioned_in(path.read_bytes(), parts)
            complete = [part for part in similar if has_published_shards(path, part)]
            if similar and not complete:
                raise WeightsError("lists shards, and only the DiT's are read, if all have their published names")
            return complete
        case "pickle":  # its shapes can be read only with torch
            return _mentioned_in(_pickle_listing(path), parts)
        case "safetensors":
            return _parts_in_safetensors(path, parts, name)
    return []


def _mentioned_in(listing: bytes, parts: list[Part]) -> list[Part]:
    return [part for part in parts if any(name.encode() in listing for name in part.signatures)]


def _parts_in_safetensors(path: Path, parts: list[Part], name: LayoutName) -> list[Part]:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise WeightsError(_UNFINISHED) from error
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
    except Exception as error:  # zipfile has a different one for each kind of damage
        raise WeightsError(_UNFINISHED) from error


def _has_gap(path: Path) -> bool:
    """A downloader with several connections gives the file its full size first, so that its header proves nothing."""
    size = path.stat().st_size
    with path.open("rb") as file:
        return any(
            all(
                os.pread(file.fileno(), length, size * probe // _GAP_PROBES) == bytes(length)
                for length in (64, _GAP_BYTES)
            )
            for probe in range(_GAP_PROBES)
        )


def _is_model(path: Path) -> bool:
    try:
        return path.suffix.lower() in _MODEL_SUFFIXES or file_format(path) == "safetensors"
    except WeightsError:
        return True
