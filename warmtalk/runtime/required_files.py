"""Which published files a restore has to have: 17 GB beside valid prepared weights, and otherwise 93."""

from warmtalk.runtime.select import Capabilities, best_variant
from warmtalk.system.records import read_record
from warmtalk.weights import layout, manifest
from warmtalk.weights.derived import calibration, engines, prepared
from warmtalk.weights.derived.artifacts import valid_artifacts
from warmtalk.weights.derived.folder import RECORD
from warmtalk.weights.derived.workspace_state import WorkspaceState
from warmtalk.weights.manifest import PublishedFile
from warmtalk.weights.parts import WeightPaths


def required_files(workspace: WorkspaceState) -> list[PublishedFile]:
    """Those that serving, or a step that must run, will read; and the others that are there, to be verified.

    The answer can change once they have been fetched, since another encoder makes the calibration stale.
    """
    own = WeightPaths.of(workspace.profile).own
    files = [file for file in manifest.files_for(workspace.profile) if file.path not in own]
    missing = workspace.missing_checkpoint_files()
    if not missing or _needs_checkpoint(_AfterFetching(**vars(workspace))):
        return files
    return [file for file in files if file.path not in missing]


def will_calibrate(workspace: WorkspaceState) -> bool:
    """As far as that can be known before the weights are fetched."""
    has_one = (workspace.profile.paths.calibration / RECORD).exists()  # with none, nothing has to be hashed
    return not has_one or bool(calibration.why_stale(_AfterFetching(**vars(workspace))))


class _AfterFetching(WorkspaceState):
    """A damaged file counts as missing, since it is about to be replaced: it is no reason to fetch 75 GB."""

    def fingerprints(self, *names: str) -> dict[str, str | None]:
        expected = {file.path: file.sha256 for file in manifest.FILES}
        if self.profile.uses_stand_ins:
            expected = read_record(self.profile.download_folder / layout.STAND_IN_MARKER, 1).get("files", {})
        else:
            accepted = read_record(self.profile.paths.accepted_weights, 1).get("accepted", {})
            expected |= {file.path: accepted[file.origin] for file in manifest.FILES if file.origin in accepted}
        found, own = super().fingerprints(*names), WeightPaths.of(self.profile).own
        return {name: sha256 if name in own or sha256 == expected.get(name) else None for name, sha256 in found.items()}


def _needs_checkpoint(workspace: WorkspaceState) -> bool:
    profile = workspace.profile
    if calibration.why_stale(workspace) or prepared.why_stale(workspace):
        return True
    stored = prepared.read_plan(profile.paths.prepared)
    if profile.backend == "reference" or profile.named_format not in (None, stored.format):
        return True
    if workspace.cannot_run_model:  # a volume is being filled for another machine
        return False
    if profile.needs_engines and engines.can_be_built(workspace):
        store = engines.EngineStore(workspace)
        return not store.is_calibrated or store.needs_building()
    artifacts = valid_artifacts(workspace)
    results = {} if artifacts.why_proof_stale else artifacts.results
    variant = best_variant(profile, Capabilities.of(workspace.compute_capability, artifacts), results)
    return variant is not None and variant.backend == "reference"
