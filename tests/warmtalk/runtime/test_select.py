"""What runs on a GPU, and what a restore tries there. The GPU is pretended, and its kernels are not called."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from warmtalk import InputError, Profile, UnavailableError
from warmtalk.config.precision import PrecisionPlan
from warmtalk.kernels.gemm import plain
from warmtalk.pipeline.runtime import Runtime
from warmtalk.runtime import select
from warmtalk.runtime.select import check_kernels, select_runtime
from warmtalk.weights.derived.artifacts import Artifacts
from warmtalk.weights.derived.results import Capabilities, CheckResult, next_candidate

CUDA, H100 = torch.device("cuda", 0), Capabilities(gpu=True, fp8=True, hopper=True, checkpoint=True, engines=False)
RTX_4090, A100 = H100._replace(hopper=False), H100._replace(hopper=False, fp8=False)
VAE, HOPPER, CUDNN = "the fast VAE, 81 frames of 640x640", "fp8 with hopper", "fp8 with cudnn"
ENGINES = "tensorrt with hopper"
PASSED, REJECTED = CheckResult("passed", seconds=1.5), CheckResult("rejected", "it is wrong.")
RESTORED = Artifacts(PrecisionPlan(frozenset({"blocks.3.ffn.2"}), frozenset({39})), Path("prepared"))
TIMINGS = {
    "cudnn attention alone": CheckResult("passed", seconds=5.0),
    "sage attention alone": CheckResult("passed", seconds=2.0),
    "xformers attention alone": CheckResult("unavailable", "It is not installed."),
    "flash-attn attention alone": CheckResult("passed", seconds=4.8),
    "sdpa attention alone": CheckResult("passed", seconds=5.2),
}
SAGE, FLASH = "fp8 with sage", "fp8 with flash-attn"


@pytest.fixture(autouse=True)
def _h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(select, "check_kernels", lambda *_: None)


def selected(results, artifacts=RESTORED, **profile):
    return select_runtime(Profile(**profile), CUDA, replace(artifacts, results=results))


@pytest.mark.parametrize(
    ("capabilities", "profile", "rejected", "expected"),
    [
        (H100, {}, [], [VAE, HOPPER]),
        (H100, {}, [VAE], [VAE, HOPPER]),
        (H100, {}, [HOPPER], [VAE, HOPPER, *TIMINGS, SAGE]),
        (H100, {"attention": "cudnn"}, [], [VAE, CUDNN]),
        (H100, {"compile": False}, [], [*TIMINGS, f"{FLASH}, no kernels"]),
        (H100._replace(engines=True), {}, [], [VAE, HOPPER, ENGINES]),
        (RTX_4090, {}, [], [VAE, *TIMINGS, SAGE]),
        (RTX_4090, {}, [SAGE, FLASH], [VAE, *TIMINGS, SAGE, FLASH, CUDNN]),
        (RTX_4090, {}, ["sage attention alone"], [VAE, *TIMINGS, FLASH]),
        (RTX_4090, {"cuda_graphs": True}, [], [VAE, *TIMINGS, FLASH]),
        (A100, {}, [], [*TIMINGS, "reference with sage"]),
        (A100, {"backend": "reference"}, [], [*TIMINGS, "reference with flash-attn"]),
        (A100, {"compile": False}, [], [*TIMINGS, "reference with flash-attn"]),
    ],
)
def test_a_restore_tries_the_expected_winner_first_and_stops_at_a_pass(capabilities, profile, rejected, expected):
    results = {}
    while candidate := next_candidate(Profile(**profile), capabilities, results):
        results[str(candidate)] = REJECTED if str(candidate) in rejected else TIMINGS.get(str(candidate), PASSED)
    assert list(results) == expected


def test_it_follows_the_calibrations_plan_in_silence(caplog):
    assert selected({HOPPER: PASSED}) == Runtime("fp8", "hopper", True, True, RESTORED.plan, RESTORED.prepared)
    assert not caplog.text


def test_what_the_restore_rejected_is_replaced_out_loud_or_refused(caplog):
    chosen = selected({HOPPER: REJECTED, VAE: REJECTED})
    assert (str(chosen.variant), chosen.fast_vae) == (CUDNN, False)
    assert f"rejected {HOPPER} on this machine: it is wrong." in caplog.text and "the plain VAE" in caplog.text
    with pytest.raises(UnavailableError, match="it is wrong"):
        selected({HOPPER: REJECTED, f"{HOPPER}, no kernels": REJECTED}, backend="fp8", attention="hopper")


@pytest.mark.parametrize(
    ("capability", "results", "expected", "sentence"),
    [
        ((8, 9), TIMINGS, SAGE, "Running the sage attention, because ours needs an H100 or H200."),
        ((12, 0), {}, CUDNN, "Running the cudnn attention, because ours needs an H100 or H200."),
        ((8, 9), {"cudnn attention alone": REJECTED}, "fp8 with sdpa", "Running the sdpa attention"),
        ((8, 0), TIMINGS, "reference with sage", "Running the reference backend on the GPU"),
        ((8, 6), {}, "reference with cudnn", "Running the reference backend on the GPU"),
    ],
)
def test_off_hopper_it_follows_the_timings_and_says_one_sentence(
    monkeypatch, caplog, capability, results, expected, sentence
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert str(selected(results).variant) == expected
    (message,) = caplog.messages
    assert message.startswith(sentence)


def test_sage_cannot_be_recorded_in_a_cuda_graph():
    with pytest.raises(InputError, match="cannot record the sage attention"):
        Profile(attention="sage", cuda_graphs=True)


@pytest.mark.parametrize(
    ("gemm", "reason"),
    [(None, "cannot run here"), (lambda x, weight, bias: plain.emulated_linear(x, weight, -bias), "off here")],
    ids=["absent", "wrong"],
)
def test_without_pytorchs_fp8_gemm_reference_runs_and_says_so(monkeypatch, caplog, gemm, reason):
    def check_on_cpu(variant, profile, _):
        check_kernels(variant._replace(attention="sdpa"), profile, torch.device("cpu"))

    monkeypatch.setattr(select, "check_kernels", check_on_cpu)
    monkeypatch.setattr(plain, "linear", gemm)
    assert selected({}).backend == "reference"
    (message,) = caplog.messages
    assert message.startswith("PyTorch's FP8 GEMM") and reason in message and "Falling back to reference" in message
    with pytest.raises(UnavailableError, match=reason):
        selected({}, backend="fp8", compile=False)


def test_kernels_that_do_not_compile_are_left_out(monkeypatch, caplog):
    def check(variant, *_):
        if variant.compile:
            raise UnavailableError("No compiler.")

    monkeypatch.setattr(select, "check_kernels", check)
    assert str(selected({}).variant) == f"{CUDNN}, no kernels" and caplog.text.count("No compiler.") == 1


@pytest.mark.parametrize(
    ("result", "backend"),
    [(CheckResult("passed", seconds=1.4), "tensorrt"), (CheckResult("passed", seconds=1.6), "fp8"), (REJECTED, "fp8")],
)
def test_auto_takes_engines_only_if_they_passed_and_won(result, backend):
    built = replace(RESTORED, engines=Path("engines"), engines_fingerprint="1")
    assert selected({HOPPER: PASSED, ENGINES: result}, built).backend == backend
