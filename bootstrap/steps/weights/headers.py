"""Checking the tensors' names and shapes against what the model needs, before an hour goes into their values."""

import json
import re

from bootstrap.restore.step import StepContext
from bootstrap.steps.weights.hub import HubClient
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.weights import layout, manifest
from warmtalk.weights.layout import Shapes
from warmtalk.weights.manifest import PublishedFile
from warmtalk.weights.parts import UNUSED_BY_WAV2VEC2

HEADER_BYTES = 2**20  # read from the start of each file: room for some 8,000 tensors
UNUSED = re.compile(UNUSED_BY_WAV2VEC2)


def check_headers(context: StepContext, hub: HubClient, to_fetch: list[PublishedFile]) -> None:
    def header(file: PublishedFile) -> Shapes | None:
        path = context.profile.download_folder / file.path
        if file in to_fetch or not path.exists():  # beside valid prepared weights, other shards may be absent
            return _parse_header(hub.read_range(file, 0, HEADER_BYTES))
        with path.open("rb") as content:
            return _parse_header(content.read(HEADER_BYTES))

    models = {manifest.tensors_of(file) for file in to_fetch if file.path.endswith(".safetensors")}
    parts = [file for file in manifest.files_for(context.profile) if manifest.tensors_of(file) in models]
    headers = hub.map(header, [file for file in parts if file.path.endswith(".safetensors")])
    for model in sorted(models):
        own = [shapes for file, shapes in headers.items() if manifest.tensors_of(file) == model]
        if None in own:
            context.info(f"The hub gave no header for {model}, so its tensors are checked when it is loaded.")
            continue
        found = {name: shape for shapes in own for name, shape in (shapes or {}).items() if not UNUSED.match(name)}
        needed = {
            name: shape for name, shape in layout.shapes(manifest.LAYOUT, model).items() if not UNUSED.match(name)
        }
        if wrong := [name for name in needed if found.get(name) != needed[name]]:
            differences = [f"{name} is {found.get(name, 'missing')}, not {needed[name]}" for name in wrong]
            raise WeightsError(
                f"The hub's {model} does not fit the model, so it was not downloaded: {abbreviate(differences, 2)}."
            )
        if extra := sorted(found.keys() - needed.keys()):
            context.warn(f"The hub's {model} has tensors that we do not know: {abbreviate(extra)}.")


def _parse_header(start: bytes) -> Shapes | None:
    """A safetensors file begins with the length of a JSON header, in eight bytes."""
    try:
        header = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
        return {name: tuple(it["shape"]) for name, it in header.items() if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
