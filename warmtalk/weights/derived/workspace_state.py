"""The files and the GPU that a profile finds on this machine: what the derived folders are checked against."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.system.digests import Digests
from warmtalk.system.machine import Gpu, find_gpu
from warmtalk.weights import layout, manifest
from warmtalk.weights.parts import WeightPaths, parts_of


def own_marker(part: str) -> str:
    """The key by which a record shows that this part came from a file of the user's own."""
    return f"files.{part}"


@dataclass(frozen=True)
class WorkspaceState:
    profile: Profile
    digests: Digests
    on_hash: Callable[[Path, int, int], None] = lambda path, done, total: None
    sample: tuple[Path, Path] | None = None  # the picture and the recording to calibrate on, if the user names them
    gpu: Gpu | str = field(default_factory=find_gpu)  # or why there is none

    @property
    def lacks_fp8(self) -> str | None:
        """Why the GPU cannot run FP8. With no GPU this is None, since a CPU emulates it."""
        gpu = self.gpu
        return f"the {gpu.name} has no FP8" if isinstance(gpu, Gpu) and gpu.lacks_fp8 else None

    @property
    def compute_capability(self) -> tuple[int, ...] | None:
        return self.gpu.capability if isinstance(self.gpu, Gpu) else None

    @property
    def cannot_run_model(self) -> str | None:
        return None if self.profile.tiny or isinstance(self.gpu, Gpu) else f"it needs a GPU, but {self.gpu}"

    def sha256(self, *paths: Path) -> list[str | None]:
        """Each file's hash, or None if it is missing. Only a file that changed since it was last hashed is read."""
        return self.digests.of(paths, self.on_hash)

    def damaged(self, folder: Path, recorded: dict[str, str]) -> list[str]:
        """The files of `folder` that are missing, or lack their `recorded` hashes."""
        found = self.sha256(*(folder / name for name in recorded))
        return [name for name, sha256 in zip(recorded, found, strict=True) if sha256 != recorded[name]]

    def fingerprints(self, *names: str) -> dict[str, str | None]:
        """The hashes of weights files, by their paths in the weights folder."""
        paths = WeightPaths.of(self.profile)
        files = list(dict.fromkeys(paths[name] for name in names))  # one file may stand for all of the shards
        hashes = dict(zip(files, self.sha256(*files), strict=True))
        return {name: hashes[paths[name]] for name in names}

    def dit_sources(self) -> dict[str, Any]:
        """All that the DiT's merged weights are made from."""
        profile, extra_loras = self.profile, []
        for path, strength in profile.extra_loras:
            if not path.is_file():
                raise WeightsError(f"The LoRA {path} is not a file: it is missing, or a folder.")
            extra_loras.append([*self.sha256(path), strength])
        files = self.fingerprints(layout.DIT_CONFIG, *self._checkpoint_files())
        # So that a video can still say that these were the user's own, once they are gone.
        own = {own_marker(key): True for key in profile.own_files if parts_of(profile.model_spec)[key].path in files}
        return files | own | {"the LoRA's strength": profile.distillation_strength, "the extra LoRAs": extra_loras}

    def model_sources(self) -> dict[str, Any]:
        """Those of the DiT, the encoders and the VAE."""
        second_adapter = self.profile.model_spec.two_speaker_adapter
        paths = [file.path for file in manifest.files_for(self.profile) if file.path != second_adapter]
        if "audio_encoder" in self.profile.own_files:  # under both names, since a record may have either
            paths += [layout.AUDIO_ENCODER, layout.AUDIO_ENCODER_SAFETENSORS]
        return self.fingerprints(*paths) | self.dit_sources()

    def missing_checkpoint_files(self) -> list[str]:
        paths = WeightPaths.of(self.profile)
        return [path for path in self._checkpoint_files() if not paths[path].is_file()]

    def require_checkpoint(self) -> None:
        """Call this before discarding anything that only the 16-bit model can make again."""
        if missing := self.missing_checkpoint_files():
            names = abbreviate([Path(path).name for path in missing])
            raise WeightsError(f"The 16-bit model is needed, with {names} missing; `warmtalk restore` fetches them.")

    def require_found_files_unchanged(self) -> None:
        """A restore chose each by its content. Another file under the same name may be any model with those shapes."""
        entries, named = self.profile.found_weights.get("parts", {}), self.profile.files.named
        for key, path in self.profile.own_files.items():
            if key not in named and self.sha256(path)[0] not in (None, entries[key]["hashes"][0]):
                raise WeightsError(f"{path} has changed since it was chosen: run `warmtalk restore` to examine it.")

    def _checkpoint_files(self) -> list[str]:
        merged = self.profile.model_spec.checkpoint_files
        return [file.path for file in manifest.files_for(self.profile) if file.path in merged]
