"""The `weights` step under --tiny and --stand-in: random weights are written, and nothing is downloaded.

A marker in the folder shows that it is ours. No folder without one is written to, and none with one passes for the
published weights.
"""

import json
from pathlib import Path

from bootstrap.restore.step import StepCheck, StepContext
from warmtalk.config.models import LayoutName
from warmtalk.config.profile import Profile
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.system.machine import gigabytes
from warmtalk.system.process import Child, ChildError, Parent
from warmtalk.system.records import locked, read_record, write_record
from warmtalk.system.threads import thread_variables
from warmtalk.weights import layout, manifest
from warmtalk.weights.manifest import PublishedFile

MARKER = layout.STAND_IN_MARKER
FORMAT = 1


def check(context: StepContext, files: list[PublishedFile]) -> StepCheck:
    profile, folder = context.profile, context.profile.download_folder
    paths = [file.path for file in files]
    kind = "tiny" if profile.tiny else "full-size"
    if _is_foreign(profile):
        if not all((folder / path).is_file() for path in paths) or not _looks_like_stand_ins(profile):
            raise WeightsError(f"{folder} has files other than {kind} stand-ins: name an empty folder, or none.")
    elif unwritten := _unwritten(context, files):
        missing = [path for path in unwritten if not (folder / path).exists()]
        if missing == paths:
            return StepCheck("needed", f"no {kind} stand-ins yet")
        names = abbreviate([Path(path).name for path in missing or unwritten])
        return StepCheck("needed", f"{names} {'missing' if missing else 'damaged'}")
    size = gigabytes(sum((folder / path).stat().st_size for path in paths))
    return StepCheck("ok", f"{kind} stand-ins, which make coloured noise: {len(paths)} files, {size}, in {folder}")


def run(context: StepContext, files: list[PublishedFile]) -> None:
    profile, folder = context.profile, context.profile.download_folder
    name = profile.layout_name
    with locked(folder / f".{MARKER}.lock", lambda: context.info(f"Waiting for another restore of {folder}.")):
        hashes = read_record(folder / MARKER, FORMAT).get("files", {})
        write_record(folder / MARKER, FORMAT, {"layout": name, "files": hashes})
        if not (unwritten := _unwritten(context, files)):
            return
        # In a child, so that this process takes no GPU memory from the steps that follow.
        device, env = "cpu" if profile.tiny else "cuda", thread_variables(profile.tiny)
        try:
            with Child(f"{__name__}:_write", folder, name, device, unwritten, env=env) as child:
                for done, _ in enumerate(child.messages()):
                    context.progress("write stand-ins", done, len(unwritten), "files")
        except ChildError as error:
            raise WeightsError(f"The stand-ins could not be written: {error}.") from error
        context.progress("write stand-ins", len(unwritten), len(unwritten), "files")
        write_record(folder / MARKER, FORMAT, {"layout": name, "files": hashes | context.fingerprints(*unwritten)})


def _unwritten(context: StepContext, files: list[PublishedFile]) -> list[str]:
    written = read_record(context.profile.download_folder / MARKER, FORMAT).get("files", {})
    paths = [file.path for file in files]
    found = context.fingerprints(*(path for path in paths if path in written))
    return [path for path in paths if path not in written or found[path] != written[path]]


def _is_foreign(profile: Profile) -> bool:
    """Whether the folder contains files that this step did not write for this size."""
    folder = profile.download_folder
    if folder != profile.weights and not folder.is_symlink():
        return False
    if (folder / MARKER).exists():
        return read_record(folder / MARKER, FORMAT).get("layout") != profile.layout_name
    return any(MARKER not in path.name and path.name != "lost+found" for path in folder.glob("*"))


def _looks_like_stand_ins(profile: Profile) -> bool:
    """Stand-ins that were written by other means are used as they are. The published weights are not stand-ins."""
    folder, vae = profile.download_folder, next(file for file in manifest.FILES if file.path == layout.VAE)
    try:
        config = json.loads((folder / layout.DIT_CONFIG).read_bytes())
    except ValueError:
        return False
    expected = layout.layout(profile.layout_name)[layout.DIT_CONFIG]["content"]
    is_published = (folder / vae.path).stat().st_size == vae.size
    return config == expected and not is_published


def _write(parent: Parent, folder: Path, name: LayoutName, device: str, paths: list[str]) -> None:
    """The child. It sends each path as it starts on it."""
    from warmtalk.weights.stand_in import write_stand_in

    def wanted(path: str) -> bool:
        if path in paths:
            parent.send(path)
        return path in paths

    write_stand_in(folder, name, device, wanted)
