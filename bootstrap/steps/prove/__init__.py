"""The `prove` step: which ways of running the DiT are right, and fast, with this GPU, weights and libraries."""

import hashlib
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import get_args

import warmtalk
from bootstrap import steps
from bootstrap.restore.derived import RECORD, Derived
from bootstrap.restore.sources import without_gpu
from bootstrap.restore.step import CheckResult, StepContext
from bootstrap.restore.worker import WorkerError, from_worker
from bootstrap.steps import calibrate, engines, prepare
from warmtalk.config.profile import AttentionName
from warmtalk.errors import UnavailableError, WarmtalkError, abbreviate
from warmtalk.system.machine import Gpu, find_gpu
from warmtalk.system.records import read_record
from warmtalk.weights.verdict import Trial, allowed_by, ranked, read_verdict, table, write_verdict

FORMAT = 1
VIDEO = "window.mp4"
# Apart from the record, so that the rest of a proof holds with or without engines.
ENGINES = Path("tensorrt/plans.sha256")
_LIBRARIES = ("torch", "triton", "transformers", "xformers", "flash-attn", "flash_attn", "cuda-bindings", "nvidia-")


def derived(context: StepContext) -> Derived:
    """Only once the steps before it hold."""
    made_from = {
        "the calibration": calibrate.derived(context).fingerprint(),
        "the prepared weights": prepare.derived(context).fingerprint(),
    }
    return Derived(context, context.profile.paths.proof, FORMAT, made_from | _machine())


def earlier_verdict(context: StepContext) -> list[Trial] | None:
    """The verdict that is stored, if it was reached on this machine, though perhaps on other weights."""
    folder = context.profile.paths.proof
    then = read_record(folder / RECORD, FORMAT).get("made_from", {})
    return None if Derived(context, folder, FORMAT, then | _machine()).why_stale() else read_verdict(folder)


def standing(context: StepContext) -> CheckResult:
    """Whether the proof is of this machine and these weights, whatever it found."""
    if skipped := without_gpu(context):
        return skipped
    if unmet := _unmet(context):
        return CheckResult("needed", f"it follows {unmet}, which does not hold")
    if why := derived(context).why_stale():
        return CheckResult("needed", why)
    if (built := engines.fingerprint(context)) and not has_tried(context, built):
        return CheckResult("needed", "the engines changed")
    return CheckResult("ok", "")


def check(context: StepContext) -> CheckResult:
    """Names what this profile will run on, and fails if that is nothing."""
    if (found := standing(context)).status != "ok":
        return found
    profile, folder, built = context.profile, context.profile.paths.proof, engines.fingerprint(context)
    trials = [trial for trial in read_verdict(folder) if built or trial.backend != "tensorrt"]
    if profile.backend == "tensorrt" and not built:  # the engines step has said why
        profile = replace(profile, backend="auto")
    if not (allowed := allowed_by(profile, trials)):
        raise UnavailableError(f"--backend {profile.backend} with --attention {profile.attention} cannot run here.")
    if (best := allowed[0]).outcome != "passed":
        raise UnavailableError(f"{best} is {best.outcome}, and the profile allows nothing that passed: {best.reason}")
    rejected = [str(trial) for trial in trials if trial.outcome == "rejected"]
    detail = f"{best}, {best.seconds:.2f} s a forward" + (f"; REJECTED: {abbreviate(rejected)}" if rejected else "")
    noise = ", which is coloured noise" if profile.tiny or profile.stand_in else ""
    video = folder / (ENGINES.with_name(VIDEO) if best.backend == "tensorrt" else VIDEO)
    return CheckResult("ok", f"{detail}; see {video}{noise}")


def has_tried(context: StepContext, built: str | None) -> bool:
    """Whether the proof is of the engines with this fingerprint."""
    stamp = context.profile.paths.proof / ENGINES
    return stamp.is_file() and stamp.read_text() == built


def run(context: StepContext) -> None:
    if unmet := _unmet(context):
        raise WarmtalkError(f"prove needs {unmet} to run first.")
    on_gpu, has_fp8 = isinstance(find_gpu(), Gpu), prepare.check(context).status == "ok"
    attentions = [name for name in get_args(AttentionName) if name == "sdpa" or (on_gpu and name != "auto")]
    fp8 = [Trial("fp8", name, compile=on_gpu) for name in attentions if has_fp8]
    trials = _try(context, fp8 + [Trial("reference", name, compile=False) for name in attentions])

    with derived(context).building() as folder:
        winner = _make_window(context, [t for t in trials if t.backend == "fp8" and on_gpu], trials, folder)
        if not winner and fp8 and on_gpu:  # the fault may lie in our kernels alone
            trials += _try(context, [replace(trial, compile=False) for trial in fp8 if trial.attention != "hopper"])
        winner = winner or _make_window(context, trials, trials, folder)
        if built := engines.fingerprint(context):
            trials += _try_engines(context, trials, folder / ENGINES, built)
        passed = ranked(trials, on_gpu)
        trials = passed + [trial for trial in trials if trial not in passed]
        context.say(table(trials))
        for trial in trials:
            if trial.outcome == "rejected":
                context.warn(f"{trial} is REJECTED, and will not be used: {trial.reason}")
        if not winner:
            raise WarmtalkError("No backend passed on this machine; `warmtalk doctor` describes it for a bug report.")
        write_verdict(folder, trials)


def _try(context: StepContext, untried: list[Trial]) -> list[Trial]:
    """One worker takes them in order. When it dies, the trial in hand is rejected, and another takes the rest."""
    tried: list[Trial] = []
    while len(tried) < len(untried):
        try:
            for trial in from_worker(context, "bootstrap.steps.prove.gpu:try_each", untried[len(tried) :], tried):
                tried.append(trial)
                context.progress("try backends", len(tried), len(untried), "trials")
        except WorkerError as error:
            if len(tried) < len(untried):
                tried.append(replace(untried[len(tried)], outcome="rejected", reason=str(error)))
    return tried


def _try_engines(context: StepContext, trials: list[Trial], stamp: Path, built: str) -> list[Trial]:
    """Each way that `fp8` passed, since it takes the requests that the engines do not fit; and to the same bound."""
    stamp.parent.mkdir()
    stamp.write_text(built)
    passed = [trial for trial in trials if (trial.backend, trial.outcome) == ("fp8", "passed")]
    tried = _try(context, [Trial("tensorrt", each.attention, each.compile, allowed=each.allowed) for each in passed])
    _make_window(context, tried, tried, stamp.parent)
    return tried


def _make_window(context: StepContext, among: list[Trial], trials: list[Trial], folder: Path) -> Trial | None:
    """The best of `among` that can also make a whole window. Those that cannot are marked so in `trials`."""
    for trial in ranked(among, isinstance(find_gpu(), Gpu)):
        try:
            list(from_worker(context, "bootstrap.steps.prove.window:work", trial, folder / VIDEO))
        except WorkerError as error:
            trials[trials.index(trial)] = replace(trial, outcome="rejected", reason=f"in a whole window: {error}")
        else:
            return trial
    return None


def _unmet(context: StepContext) -> str | None:
    steps = {"calibrate": calibrate, "prepare": prepare}
    return next((name for name, step in steps.items() if step.check(context).status == "needed"), None)


def _machine() -> dict[str, object]:
    gpu = find_gpu()
    return {
        "the GPU or its driver": [gpu.name, gpu.driver] if isinstance(gpu, Gpu) else None,
        "a library": sorted({f"{d.name} {d.version}" for d in metadata.distributions() if _is_library(d)}),
        "warmtalk's code": _code_digest(),
    }


def _is_library(distribution: metadata.Distribution) -> bool:
    return (distribution.name or "").lower().startswith(_LIBRARIES)


def _code_digest() -> str:
    """Of all that makes a window or judges one, so that an update is proved again."""
    digest = hashlib.sha256()
    for package in (warmtalk, steps):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
