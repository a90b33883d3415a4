"""What each file that was found or named really holds, and how it compares with the published one."""

from dataclasses import replace
from pathlib import Path

from bootstrap.restore.step import StepContext
from bootstrap.steps.weights.choice import Candidate, Match
from bootstrap.steps.weights.hub import HubClient
from bootstrap.steps.weights.samples import Sample, is_same_model, names_to_sample, published_sample
from bootstrap.steps.weights.scan import (
    file_format,
    has_published_shards,
    layout_of,
    needed_shapes,
)
from warmtalk.errors import WeightsError
from warmtalk.system.process import Child, ChildError
from warmtalk.system.threads import thread_variables
from warmtalk.weights import manifest
from warmtalk.weights.parts import Part, WeightPaths


def check_named(part: Part, path: Path) -> Path:
    try:
        if not path.is_file():
            raise WeightsError("is not a file that exists")
        if file_format(path) == "shards" and not has_published_shards(path, part):
            raise WeightsError("lacks the published shards beside it")
    except WeightsError as reason:
        raise WeightsError(f"files.{part.key} names {path}, which {reason}.") from None
    return path


def examine(context: StepContext, files: dict[Part, list[Path]]) -> dict[Part, list[Candidate]]:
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
