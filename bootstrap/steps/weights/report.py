"""What the search says of the user's files."""

from collections import defaultdict
from pathlib import Path

from bootstrap.restore.step import StepContext
from bootstrap.steps.weights.choice import Candidate, Match
from bootstrap.steps.weights.scan import (
    Scan,
)
from warmtalk.config.profile import Profile
from warmtalk.errors import abbreviate
from warmtalk.weights.origin import unpublished_files
from warmtalk.weights.parts import Part, parts_of

_MATCHES: dict[Match, str] = {
    "identical": "It is the published file.",
    "same values": "A sample of its values matches the published file's.",
    "other values": "Its values are not the published ones: it is another model, such as Wan's 720P, or a merge.",
    "unknown": "It has the published tensors, and its values are not known to be the published ones.",
}
_MOST_NAMES = 20  # in one line about files that were passed over


def describe(profile: Profile) -> str:
    """The end of the step's line."""
    entries, own, unpublished = profile.found_weights.get("parts", {}), profile.own_files, unpublished_files(profile)
    files = []
    for key, part in parts_of(profile.model_spec).items():
        if key in own:
            remark = ", not the published file" if key in unpublished else ""
            name = own[key].name.encode(errors="replace").decode()  # the server's status must be valid UTF-8
            files.append(f"{part.label} is {name} ({entries[key]['precision']}{remark})")
        elif key in unpublished:
            files.append(f"{part.label} was prepared from a file that is not the published one")
    return f"; {', '.join(files)}" if files else ""


def announce(context: StepContext, part: Part, chosen: Candidate) -> None:
    tell = context.warn if chosen.match == "other values" else context.info
    tell(f"Using {chosen.path} as {part.label}, in {chosen.precision}. {_MATCHES[chosen.match]}")
    if part.key == "dit" and chosen.match == "other values" and part.key not in context.profile.files.named:
        context.info("Once you have the right file, name it in the profile as files.dit, or remove this one.")
    if part.key == "dit" and chosen.precision.is_eight_bit:
        context.warn(
            "This DiT is in 8 bits already. The calibration and the proof compare with it, so their errors come on top "
            "of its own."
        )


def report_unused(context: StepContext, candidates: dict[Part, list[Candidate]], used: set[Path]) -> None:
    reasons: dict[Path, str] = {}
    for part, found in candidates.items():
        for each in found:
            if each.match == "other values":
                reasons.setdefault(each.path, f"it has the tensors of {part.label}, with other values")
            else:
                reasons[each.path] = f"another file has {part.label} at least as precisely"
    for path in sorted(reasons.keys() - used):
        context.info(f"{path} is not used: {reasons[path]}.")


def report_passed_over(context: StepContext, scan: Scan) -> None:
    by_reason = defaultdict(list)
    for path, reason in scan.passed_over.items():
        by_reason[reason].append(str(path))
    for reason, paths in by_reason.items():
        context.warn(f"Passing over {abbreviate(paths, _MOST_NAMES)}: {'each' if paths[1:] else 'it'} {reason}.")
