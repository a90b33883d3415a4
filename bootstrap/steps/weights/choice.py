"""Which of the files that have a part's tensors is to be read. Where that would be a guess, the user is asked."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from bootstrap.steps.weights.samples import Sample, is_same_model
from warmtalk.errors import WeightsError
from warmtalk.weights.parts import Part

# How a file compares with the published one: the same hash, the same sample, another sample, or none to compare.
Match = Literal["identical", "same values", "other values", "unknown"]


class Precision(NamedTuple):
    """That of a file's coarsest matrix. A greater one is more precise."""

    significant_bits: int
    is_scaled: bool
    name: str

    @property
    def is_eight_bit(self) -> bool:
        return self.significant_bits < 8  # bf16 has 8

    def __str__(self) -> str:
        return f"scaled {self.name}" if self.is_scaled else self.name


@dataclass(frozen=True, eq=False)
class Candidate:
    path: Path
    precision: Precision
    sample: Sample
    match: Match = "unknown"


def choose(part: Part, candidates: list[Candidate], sha256: Callable[..., list[str | None]]) -> Candidate | None:
    """None if the published file has to be fetched."""
    if identical := [each for each in candidates if each.match == "identical"]:
        return identical[0]
    matching = [each for each in candidates if each.match == "same values"]
    if part.needs_match and not matching:
        if unknown := [each for each in candidates if each.match == "unknown"]:
            raise _question(part, unknown, "Other models have the same tensors, and the hub gave no values to compare")
        return None
    if not (rivals := matching or candidates):
        return None

    best = max(rivals, key=lambda each: each.precision)
    if not all(is_same_model(best.sample, each.sample) for each in rivals if each is not best):
        raise _question(part, rivals, "They are different models, and none is known to be the published one")
    equals = [each for each in rivals if each.precision == best.precision]
    if len(equals) > 1 and len(set(sha256(*(each.path for each in equals)))) > 1:
        raise _question(part, equals, "They are equally precise")
    return best


def _question(part: Part, candidates: list[Candidate], why: str) -> WeightsError:
    files = " or ".join(f"{each.path} ({each.precision})" for each in candidates)
    return WeightsError(f"Is {part.label} {files}? {why}: name the right file in the profile, as files.{part.key}.")
