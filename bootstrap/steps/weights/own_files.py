"""The user's own files in place of the published ones: named in the profile, or found in another program's folder.

What was chosen is recorded in the workspace, where `Profile.own_files` reads it. So loading searches for nothing, and
a model that is added to the folder later changes nothing.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from bootstrap.restore.step import StepContext
from bootstrap.steps.weights.choice import Candidate, Match, choose
from bootstrap.steps.weights.hub import HubClient
from bootstrap.steps.weights.samples import Sample, is_same_model, names_to_sample, published_sample
from bootstrap.steps.weights.scan import (
    Scan,
    file_format,
    has_published_shards,
    is_foreign,
    layout_of,
    needed_shapes,
    scan_folder,
)
from warmtalk.config.profile import Profile
from warmtalk.config.weight_files import FOUND_FORMAT
from warmtalk.errors import WeightsError, abbreviate
from warmtalk.runtime.required_files import required_files
from warmtalk.system.process import Child, ChildError
from warmtalk.system.records import write_record
from warmtalk.system.threads import thread_variables
from warmtalk.weights import manifest
from warmtalk.weights.origin import unpublished_files
from warmtalk.weights.parts import Part, WeightPaths, parts_of

_MATCHES: dict[Match, str] = {
    "identical": "It is the published file.",
    "same values": "A sample of its values matches the published file's.",
    "other values": "Its values are not the published ones: it is another model, such as Wan's 720P, or a merge.",
    "unknown": "It has the published tensors, and its values are not known to be the published ones.",
}
_MOST_NAMES = 20  # in one line about files that were passed over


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


def download_folder(context: StepContext) -> Path:
    """`Profile.download_folder`, as it will be once the search is recorded."""
    return context.profile.paths.weights if _is_searched(context) else context.profile.weights_folder


def describe(profile: Profile) -> str:
    """The end of the step's line."""
    entries, own, unpublished = profile.found_weights.get("parts", {}), profile.own_files, unpublished_files(profile)
    files = []
    for key, part in parts_of(profile.model_spec).items():
        if key in own:
            remark = ", not the published file" if key in unpublished else ""
            files.append(f"{part.label} is {own[key].name} ({entries[key]['precision']}{remark})")
        elif key in unpublished:
            files.append(f"{part.label} was prepared from a file that is not the published one")
    return f"; {', '.join(files)}" if files else ""


def search(context: StepContext) -> bool:
    """Choose a file for each part that lacks one, say so, and record it. False if there is nothing to search."""
    profile, is_searched = context.profile, _is_searched(context)
    if not (profile.files.named or is_searched):
        return False
    if is_searched and not profile.weights_folder.is_dir():
        raise WeightsError(f"There is no folder of weights at {profile.weights_folder}: check --weights.")
    wanted, entries = _wanted(profile), _unchanged(context)
    for part, chosen in _choose_files(context, [part for part in wanted if part.key not in entries]).items():
        entries[part.key] = {
            "path": str(chosen.path),
            "precision": str(chosen.precision),
            "match": chosen.match,
            "hashes": _hashes(context, part, chosen.path),
        }
    record = {"named": _named(profile), "sought": [part.key for part in wanted], "parts": entries}
    where = {"folder": str(profile.weights_folder.resolve()), "is_searched": is_searched}
    write_record(profile.paths.found_weights, FOUND_FORMAT, record | where)
    return True


def _choose_files(context: StepContext, parts: list[Part]) -> dict[Part, Candidate]:
    named, earlier = context.profile.files.named, context.profile.found_weights.get("parts", {})
    scan = _scan(context, parts)
    _report_passed_over(context, scan)
    files = scan.candidates | {part.key: [_check_named(part, named[part.key])] for part in parts if part.key in named}
    candidates = _examine(context, {part: files[part.key] for part in parts if part.key in files})

    chosen = {}
    for part, found in candidates.items():
        # Deleting the right DiT must not bring in the 720P model that lay beside it.
        had_matched = earlier.get(part.key, {}).get("match") in ("identical", "same values")
        sought = replace(part, needs_match=True) if had_matched else part
        if best := found[0] if part.key in named else choose(sought, found, context.sha256):
            chosen[part] = best
            _announce(context, part, best)
    _report_unused(context, candidates, {each.path for each in chosen.values()} | {*context.profile.own_files.values()})
    return chosen


def _unchanged(context: StepContext) -> dict[str, dict[str, Any]]:
    """The record's entries that still hold, by part."""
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


def _check_named(part: Part, path: Path) -> Path:
    try:
        if not path.is_file():
            raise WeightsError("is not a file that exists")
        if file_format(path) == "shards" and not has_published_shards(path, part):
            raise WeightsError("lacks the published shards beside it")
    except WeightsError as reason:
        raise WeightsError(f"files.{part.key} names {path}, which {reason}.") from None
    return path


def _examine(context: StepContext, files: dict[Part, list[Path]]) -> dict[Part, list[Candidate]]:
    """The files that the loader can read as their parts, each compared with the published one."""
    if not files:
        return {}
    profile, layout, hub = context.profile, layout_of(context.profile), HubClient(context.warn)
    identical = {part: [path for path in paths if _is_published(context, part, path)] for part, paths in files.items()}
    samples: dict[Part, Sample | None] = {}
    wanted = []
    for part, paths in files.items():
        needed, is_settled = needed_shapes(part, layout), identical[part] or part.key == "lora"
        samples[part] = None if profile.uses_stand_ins or is_settled else published_sample(hub, part, needed)
        wanted.append((part, identical[part] or paths, list(samples[part] or names_to_sample(needed))))

    def match(part: Part, candidate: Candidate, published: Sample | None) -> Match:
        if candidate.path in identical[part]:
            return "identical"
        if published:
            return "same values" if is_same_model(published, candidate.sample) else "other values"
        return "other values" if part.key == "lora" else "unknown"  # only the very file will do for the LoRA

    candidates = {}
    stand_ins_on = "cpu" if profile.tiny else "cuda" if profile.stand_in else None
    target, env = "bootstrap.steps.weights.reading:read_candidates", thread_variables(profile.tiny)
    try:
        with Child(target, wanted, layout, stand_ins_on, env=env, on_warning=context.warn) as child:
            for part, (results, stand_in) in zip(files, child.messages(), strict=True):
                for refusal in (each for each in results.values() if isinstance(each, str)):
                    if part.key in profile.files.named:
                        raise WeightsError(f"files.{part.key} cannot be used. {refusal}")
                    context.warn(f"{refusal} It is passed over.")
                candidates[part] = [
                    replace(each, match=match(part, each, samples[part] or stand_in))
                    for each in results.values()
                    if isinstance(each, Candidate)
                ]
    except ChildError as error:
        raise WeightsError(f"Your files of weights could not be read: {error}.") from error
    return candidates


def _is_published(context: StepContext, part: Part, path: Path) -> bool:
    """Only what has a published file's size is hashed."""
    if context.profile.uses_stand_ins:
        return False
    paths = WeightPaths.with_files(context.profile, {part.key: path})
    files = [file for file in manifest.FILES if file.path in part.paths and file.sha256]
    found = [
        file.size in (None, paths[file.path].stat().st_size) and context.sha256(paths[file.path]) == [file.sha256]
        for file in files
    ]
    return all(found) if part.key == "dit" else any(found)  # all of the shards, or one of the formats


def _hashes(context: StepContext, part: Part, path: Path) -> list[str | None]:
    """Of that file, and of any shards that it lists."""
    paths = WeightPaths.with_files(context.profile, {part.key: path})
    return context.sha256(*dict.fromkeys(paths[each] for each in part.paths))


def _announce(context: StepContext, part: Part, chosen: Candidate) -> None:
    tell = context.warn if chosen.match == "other values" else context.info
    tell(f"Using {chosen.path} as {part.label}, in {chosen.precision}. {_MATCHES[chosen.match]}")
    if part.key == "dit" and chosen.precision.is_eight_bit:
        context.warn(
            "This DiT is in 8 bits already. The calibration and the proof compare with it, so their errors come on top "
            "of its own."
        )


def _report_unused(context: StepContext, candidates: dict[Part, list[Candidate]], used: set[Path]) -> None:
    reasons: dict[Path, str] = {}
    for part, found in candidates.items():
        for each in found:
            if each.match == "other values":
                reasons.setdefault(each.path, f"it has the tensors of {part.label}, with other values")
            else:
                reasons[each.path] = f"another file has {part.label} at least as precisely"
    for path in sorted(reasons.keys() - used):
        context.info(f"{path} is not used: {reasons[path]}.")


def _report_passed_over(context: StepContext, scan: Scan) -> None:
    by_reason = defaultdict(list)
    for path, reason in scan.passed_over.items():
        by_reason[reason].append(str(path))
    for reason, paths in by_reason.items():
        context.warn(f"Passing over {abbreviate(paths, _MOST_NAMES)}: {'each' if paths[1:] else 'it'} {reason}.")
