"""The user's own files in place of the published ones: named in the profile, or found in another program's folder.

What was chosen is recorded in the workspace, where `Profile.own_files` reads it. So loading searches for nothing, and
a model that is added to the folder later changes nothing.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bootstrap.restore.step import StepContext
from bootstrap.steps.weights.choice import Candidate, choose
from bootstrap.steps.weights.examine import check_named, examine
from bootstrap.steps.weights.report import announce, report_passed_over, report_unused
from bootstrap.steps.weights.scan import (
    Scan,
    is_foreign,
    scan_folder,
)
from bootstrap.steps.weights.walk import is_broken_link
from warmtalk.config.profile import Profile
from warmtalk.config.weight_files import FOUND_FORMAT
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.runtime.required_files import required_files
from warmtalk.system.records import write_record
from warmtalk.weights import manifest
from warmtalk.weights.parts import Part, WeightPaths, parts_of

Entries = dict[str, dict[str, Any]]  # the record's, by part


def why_stale(context: StepContext) -> str | None:
    """Why the files have to be chosen, or chosen again. None for the published layout."""
    profile, record = context.profile, context.profile.found_weights
    if not (profile.files.named or _is_searched(context)):
        return None
    if not record:
        found = [parts_of(profile.model_spec)[key].label for key in likely_parts(context)]
        return f"your files have not been examined yet; by their headers, they have {', '.join(found) or 'no part'}"
    if record["named"] != _named(profile):
        return "the profile's files changed"
    if new := [part.label for part in _wanted(profile) if part.key not in record["sought"]]:
        return f"{abbreviate(new)} not looked for yet"
    unchanged = _unchanged(context)
    changed = [Path(entry["path"]).name for key, entry in record["parts"].items() if key not in unchanged]
    return f"{abbreviate(changed)} changed, or gone" if changed else None


def likely_parts(context: StepContext) -> list[str]:
    """The keys of those that will not have to be fetched, as far as headers show before the first search."""
    profile = context.profile
    found = _scan(context, _wanted(profile)).candidates if not profile.found_weights else {}
    return [key for key in parts_of(profile.model_spec) if key in found or key in profile.files.named]


def explain_downloads(context: StepContext) -> None:
    """For a restore that stops before its first search, on a disk that is too small for what the folder lacks."""
    profile = context.profile
    if profile.found_weights or not _is_searched(context):
        return
    scan = _scan(context, wanted := _wanted(profile))
    report_passed_over(context, scan)
    if lacking := [part.label for part in wanted if part.key not in {*scan.candidates, *profile.files.named}]:
        context.info(f"{profile.weights_folder} has no usable file for {', '.join(lacking)}, which must be fetched.")


def download_folder(context: StepContext) -> Path:
    """`Profile.download_folder`, as it will be once the search is recorded."""
    return context.profile.paths.weights if _is_searched(context) else context.profile.weights_folder


def search(context: StepContext) -> bool:
    """Choose a file for each part that lacks one, say so, and record it. False if there is nothing to search."""
    profile, is_searched = context.profile, _is_searched(context)
    if not (profile.files.named or is_searched):
        return False
    if is_searched:
        _require_mounted(profile)
    earlier, wanted, kept = profile.found_weights, _wanted(profile), _unchanged(context)
    candidates = _find(context, [part for part in wanted if part.key not in kept and not _was_fetched(profile, part)])
    chosen = _choose(context, candidates)
    lost_before = earlier.get("unused", []) if earlier.get("named") == _named(profile) else []
    seen = {str(each.path) for found in candidates.values() for each in found}.union(lost_before)

    def record(parts: Iterable[Part]) -> None:
        entries = kept | {part.key: _entry(context, part, chosen[part]) for part in parts}
        matched = {key for key, entry in entries.items() if entry["match"] in ("identical", "same values")}
        fields = {
            "folder": str(profile.weights_folder.resolve()),
            "is_searched": is_searched,
            "named": _named(profile),
            "sought": [part.key for part in wanted],
            "parts": entries,
            "once_matched": sorted(matched.union(earlier.get("once_matched", ()))),
            "unused": sorted(seen - {entry["path"] for entry in entries.values()}),
        }
        write_record(profile.paths.found_weights, FOUND_FORMAT, fields)

    # A file that lost to a better one, since deleted, must not replace the weights that were prepared from that one.
    runners_up = [part for part, best in chosen.items() if str(best.path) in lost_before]
    record(part for part in chosen if part not in runners_up)
    if runners_up and _is_any_required(context, runners_up):
        record(chosen)
    for part, best in chosen.items():
        if part.key in profile.own_files:
            announce(context, part, best)
        else:
            context.info(f"{best.path} is not used: the prepared weights still serve, with {part.label} from before.")
    report_unused(context, candidates, {each.path for each in chosen.values()} | {*profile.own_files.values()})
    return True


def _require_mounted(profile: Profile) -> None:
    """Files on a disk that is away must not count as deleted, or the published ones would be fetched."""
    if not profile.weights_folder.is_dir():
        raise WeightsError(f"There is no folder of weights at {profile.weights_folder}: check --weights.")
    for path in profile.own_files.values():
        if link := next(filter(is_broken_link, path.parents), None):
            raise WeightsError(f"{link} held {path.name}, and is now a link to nothing: mount its disk, or remove it.")


def _was_fetched(profile: Profile, part: Part) -> bool:
    """Whether an earlier search found no file for it, and the published ones have arrived since."""
    record = profile.found_weights
    if part.key not in record.get("sought", ()) or part.key in record["parts"] or part.key in profile.files.named:
        return False
    files = [file for file in manifest.files_for(profile) if file.path in part.paths]
    return bool(files) and all((profile.download_folder / file.path).exists() for file in files)


def _is_any_required(context: StepContext, parts: list[Part]) -> bool:
    return any(file.path in part.paths for file in required_files(context.workspace_state) for part in parts)


def _find(context: StepContext, parts: list[Part]) -> dict[Part, list[Candidate]]:
    named, scan = context.profile.files.named, _scan(context, parts)
    report_passed_over(context, scan)
    files = scan.candidates | {part.key: [check_named(part, named[part.key])] for part in parts if part.key in named}
    return examine(context, {part: files[part.key] for part in parts if part.key in files})


def _choose(context: StepContext, candidates: dict[Part, list[Candidate]]) -> dict[Part, Candidate]:
    """Raises with all of the questions for the user, if there are any."""
    named, once_matched = context.profile.files.named, context.profile.found_weights.get("once_matched", ())
    chosen, questions = {}, []
    for part, found in candidates.items():
        # Deleting the right DiT must not bring in the 720P model that lay beside it.
        sought = replace(part, needs_match=True) if part.key in once_matched else part
        try:
            if best := found[0] if part.key in named else choose(sought, found, context.sha256):
                chosen[part] = best
        except WeightsError as question:
            questions.append(str(question))
    if questions:
        how = "A profile is a YAML file, such as `files: {vae: /models/my_vae.safetensors}`, given with --profile."
        raise WeightsError(" ".join([*questions, how]))
    return chosen


def _entry(context: StepContext, part: Part, chosen: Candidate) -> dict[str, Any]:
    hashes = _hashes(context, part, chosen.path)
    return {"path": str(chosen.path), "precision": str(chosen.precision), "match": chosen.match, "hashes": hashes}


def _unchanged(context: StepContext) -> Entries:
    """Those that still hold."""
    profile, record, named = context.profile, context.profile.found_weights, _named(context.profile)
    return {
        key: entry
        for key, entry in record.get("parts", {}).items()
        if record["named"].get(key) == named.get(key)
        and _hashes(context, parts_of(profile.model_spec)[key], Path(entry["path"])) == entry["hashes"]
    }


def _is_searched(context: StepContext) -> bool:
    """A folder that was searched once stays so, even if it is empty for a while, as when its disk is not mounted."""
    profile = context.profile
    if profile.found_weights.get("is_searched"):
        return True
    return is_foreign(profile) and not all(
        (profile.weights_folder / file.path).exists() for file in required_files(context.workspace_state)
    )


def _wanted(profile: Profile) -> list[Part]:
    """Those that this profile reads, and that an earlier one did."""
    paths = {file.path for file in manifest.files_for(profile)}
    keys = {*profile.files.named, *profile.found_weights.get("sought", ())}
    return [part for key, part in parts_of(profile.model_spec).items() if key in keys or paths.intersection(part.paths)]


def _named(profile: Profile) -> dict[str, str]:
    return {key: str(path) for key, path in profile.files.named.items()}


def _scan(context: StepContext, parts: list[Part]) -> Scan:
    unnamed = [part for part in parts if part.key not in context.profile.files.named]
    return scan_folder(context.profile, unnamed) if unnamed and _is_searched(context) else Scan()


def _hashes(context: StepContext, part: Part, path: Path) -> list[str | None]:
    """Of that file, and of any shards that it lists."""
    paths = WeightPaths.with_files(context.profile, {part.key: path})
    return context.sha256(*dict.fromkeys(paths[each] for each in part.paths))
