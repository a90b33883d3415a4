"""Reading the published files as they are, one tensor at a time."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn

from warmtalk.errors import WeightsError
from warmtalk.weights import layout
from warmtalk.weights.layout import Shapes
from warmtalk.weights.parts import SHARD_INDEX, WeightPaths
from warmtalk.weights.scales import apply_scales
from warmtalk.weights.spellings import published_shapes, respell, stored_names
from warmtalk.weights.tensor_file import Tensors
from warmtalk.weights.transfer import read_bytes

READERS = 8
LARGE_BYTES = 2**22

# A tensor of any other type is left to safetensors' own reader, which holds the GIL throughout.
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Module = TypeVar("Module", bound=nn.Module)


class Weights(Protocol):
    """Where the model's files come from. Paths are those of `layout`."""

    def tensors(self, path: str) -> Tensors: ...
    def config(self, path: str) -> dict[str, Any]: ...
    def tokenizer(self) -> Tokenizer: ...


class WeightsFolder(WeightPaths):
    """A folder of published files, and any of the user's own in their place."""

    def tensors(self, path: str) -> Tensors:
        is_safe = path == layout.AUDIO_ENCODER and self[layout.AUDIO_ENCODER_SAFETENSORS].exists()
        file = self[layout.AUDIO_ENCODER_SAFETENSORS if is_safe else path]
        return as_published(apply_scales(open_tensors(file)), path)

    def config(self, path: str) -> dict[str, Any]:
        with _reading(self[path]) as file:
            return json.loads(file.read_bytes())

    def tokenizer(self) -> Tokenizer:
        with _reading(self[layout.TOKENIZER]) as file:
            return Tokenizer.from_file(str(file))


def as_published(stored: Tensors, path: str) -> Tensors:
    """Under the names and shapes of the published file `path`."""
    sources = stored_names(path, stored.shapes)
    shapes = published_shapes(sources, stored.shapes)
    if shapes == stored.shapes:
        return stored

    def load(name: str, device: torch.device) -> Tensor:
        parts = [stored.load(source, device) for source in sources[name]]
        value = parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts])
        return value if value.shape == shapes[name] else value.reshape(shapes[name])

    return replace(stored, shapes=shapes, read=partial(load, device=torch.device("cpu")), read_onto=load)


def open_tensors(path: Path) -> Tensors:
    """As they are stored. A file that warmtalk did not write goes through `apply_scales` next."""
    with _reading(path):
        if path.name.endswith(SHARD_INDEX):
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return overlay(str(path), *(open_tensors(path.parent / shard) for shard in shards))
        if is_safetensors(path):
            return _open_safetensors(path)
        # The format from before torch 1.6 is no zip file, and cannot be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        state = state.get("state_dict", state)  # where a trainer's checkpoint has them
        dtypes = {name: _DTYPE_NAMES.get(value.dtype, str(value.dtype)) for name, value in state.items()}
        return Tensors(str(path), shapes_of(state), state.__getitem__, dtypes=dtypes)


def is_safetensors(path: Path) -> bool:
    """By its content, since people rename files freely; and by its name where that is damaged."""
    with path.open("rb") as file:
        start = file.read(10)
    return start[8:] == b'{"' or (path.suffix.lower() == ".safetensors" and not start.startswith(b"PK\3\4"))


def _open_safetensors(path: Path) -> Tensors:
    """Nothing is mapped: on a network volume, page faults are many times slower than large reads."""
    file = safe_open(path, "pt", backend="pread")  # which validates the header
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    with path.open("rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        data_start = raw.tell()

    def load(name: str, device: torch.device) -> Tensor:
        dtype, (start, end) = _DTYPES.get(header[name]["dtype"]), header[name]["data_offsets"]
        with _reading(path, only=(OSError, SafetensorError)):
            if dtype is None or end - start < LARGE_BYTES or device.type == "meta":
                return file.get_tensor(name).to(device)
            return read_bytes(path, data_start + start, end - start, device).view(dtype).view(shapes[name])

    dtypes = {name: header[name]["dtype"] for name in shapes}
    return Tensors(str(path), shapes, partial(load, device=torch.device("cpu")), load, file.metadata() or {}, dtypes)


@contextmanager
def _reading(path: Path, only: tuple[type[Exception], ...] = (Exception,)) -> Iterator[Path]:
    if not path.is_file():
        advice = "check --weights and --workspace, or run `warmtalk restore`, which finds or fetches it"
        raise WeightsError(f"{path.absolute()} is missing: {advice}.")
    try:
        yield path
    except WeightsError:
        raise
    except pickle.UnpicklingError as error:
        raise WeightsError(f"{path} is damaged or contains more than tensors, and is not safe to load.") from error
    except only as error:  # each reader has exceptions of its own, and the tokenizer's is a bare one
        raise WeightsError(f"{path} cannot be read, and may be damaged ({str(error).partition('.')[0]}).") from error


def overlay(file: str, *parts: Tensors) -> Tensors:
    """Several files as one. Where two have the same name, the later wins."""
    owner = {name: part for part in parts for name in part.shapes}
    return Tensors(
        file,
        {name: part.shapes[name] for name, part in owner.items()},
        lambda name: owner[name].read(name),
        lambda name, device: owner[name].load(name, device),
        {key: value for part in parts for key, value in part.metadata.items()},
        {name: dtype for part in parts for name, dtype in part.dtypes.items()},
    )


def read_all(names: Iterable[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Several at a time: one thread alone is far slower than a disk, or than the link to the GPU."""
    unique = list(dict.fromkeys(names))
    with ThreadPoolExecutor(READERS) as pool:
        return dict(zip(unique, pool.map(read, unique), strict=True))


def shapes_of(state: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def assign(module: Module, state: Mapping[str, Tensor]) -> Module:
    """Give a module that was built on the meta device its tensors, without copying them."""
    # A view would keep its base, and so its GPU memory, after it had been offloaded.
    state = {name: value.detach() if value._is_view() else value for name, value in state.items()}
    module.requires_grad_(False).eval().load_state_dict(state, assign=True)
    return module


def fill(
    module: Module,
    tensors: Tensors,
    device: torch.device,
    dtype: torch.dtype,
    spelling: Mapping[str, str] | None = None,
    unused: str | None = None,
) -> Module:
    """Load a module from a file. `spelling` turns the module's names into the file's."""
    wanted = shapes_of(module.state_dict())
    source = {name: respell(name, spelling or {}) for name in wanted}
    tensors.require({source[name]: shape for name, shape in wanted.items()}, unused)
    values = read_all(source.values(), lambda name: tensors.load(name, device).to(dtype))
    return assign(module, {name: values[source[name]] for name in wanted})
