"""The `calibrate` step: run the 16-bit model on a sample, and decide which layers cannot go to 8 bits."""

import json
from contextlib import suppress
from typing import Any

from bootstrap.restore.derived import Derived
from bootstrap.restore.sources import model_sources, without_gpu
from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import from_worker
from bootstrap.steps.calibrate.sample import DRAWN, FETCHED, FILES, keep, kept, place_sample
from warmtalk.errors import WeightsError, abbreviate

FORMAT = 2
REPORT, PROBE, ANSWER = "calibration.json", "probe.safetensors", "answer.safetensors"
LARGEST_ERROR = 0.10


def derived(context: StepContext) -> Derived:
    profile = context.profile
    shape = {"the first size": str(profile.default_sizes[0]), "the window": profile.window}
    return Derived(context, profile.paths.calibration, FORMAT, model_sources(context) | shape)


def report(context: StepContext) -> dict[str, Any]:
    return json.loads((context.profile.paths.calibration / REPORT).read_bytes())


def plan(context: StepContext) -> tuple[list[str], list[int]]:
    """The linears, and the blocks' attentions, that stay in 16 bits."""
    found = report(context)
    linears, attentions = (
        [name for name, error in found[errors].items() if not error <= LARGEST_ERROR]
        for errors in ("linear_errors", "attention_errors")
    )
    return linears, list(map(int, attentions))


def check(context: StepContext) -> CheckResult:
    if skipped := without_gpu(context):
        return skipped
    made = derived(context)
    if why := made.why_stale():
        return CheckResult("needed", why)
    given = context.calibrate_with  # when none is given, whichever sample was used last time stands
    if given and context.sha256(*given) != context.sha256(*(made.folder / name for name in FILES)):
        return CheckResult("needed", "the sample changed")
    linears, attentions = plan(context)
    wide = linears + [f"block {index}'s attention" for index in attentions]
    outcome = f"{abbreviate(wide)} kept in 16 bits" if wide else f"every layer is within {LARGEST_ERROR:.0%} in 8 bits"
    return CheckResult("ok", f"on {report(context)['sample']}, {outcome}")


def run(context: StepContext) -> None:
    # A file that cannot be read must not cost the calibration that is there.
    for path, _ in context.profile.extra_loras:
        if not path.is_file():
            raise WeightsError(f"The LoRA {path} is not a file that exists.")
    if given := context.calibrate_with:
        from warmtalk.pipeline.inputs import read_inputs

        read_inputs(*given, profile=context.profile)
        keep(context, given, " and ".join(path.name for path in given))
    elif not kept(context).folder.exists():
        _rescue_sample(context)
    with derived(context).building() as folder:
        sample = place_sample(context, folder)
        (found,) = from_worker(context, "bootstrap.steps.calibrate.gpu:work", folder)
        (folder / REPORT).write_text(json.dumps({"sample": sample} | found, indent=1) + "\n")


def _rescue_sample(context: StepContext) -> None:
    """A user's sample may be left in the calibration alone, which is about to be replaced."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        if (name := report(context)["sample"]) not in (FETCHED, DRAWN):
            keep(context, (context.profile.paths.calibration / file for file in FILES), name)
