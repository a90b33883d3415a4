"""What runs on a GPU, and what a restore tries there. The GPU is pretended, and its kernels are not called."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import warmtalk
from warmtalk import InputError, Profile, UnavailableError
from warmtalk.backends.attention import ATTENTIONS
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.precision import LINEARS, PrecisionPlan
from warmtalk.config.runtime import Runtime, Variant
from warmtalk.kernels.gemm import plain
from warmtalk.runtime import load, select
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.select import Capabilities, next_candidate, select_runtime
from warmtalk.system.machine import GB
from warmtalk.weights.derived.artifacts import Artifacts, find_artifacts
from warmtalk.weights.derived.engine_build import BUILD_CONFIG, EngineBuildConfig
from warmtalk.weights.derived.results import CheckResult
from warmtalk.weights.stand_in import StandIn

CPU = torch.device("cpu")
H100, RTX_4090, A100 = (Capabilities.of(each, Artifacts()) for each in ((9, 0), (8, 9), (8, 0)))
VAE, HOPPER, CUDNN = "the fast VAE, 81 frames of 640x640", "int8 with hopper", "int8 with cudnn"
ENGINES = "tensorrt with hopper"
PASSED, REJECTED = CheckResult("passed", seconds=1.5), CheckResult("rejected", "it is wrong.")
PLAN = PrecisionPlan(frozenset({"blocks.3.ffn.2"}), frozenset({39}), "int8")
RESTORED = Artifacts({"int8": PLAN, "fp8": PrecisionPlan()}, Path("prepared"), is_calibrated=True)
ONLY_FP8 = replace(RESTORED, plans={"fp8": PrecisionPlan()}, has_checkpoint=False)
FP8 = "fp8 with hopper"
TIMINGS = {
    "cudnn attention alone": CheckResult("passed", seconds=5.0),
    "sage attention alone": CheckResult("passed", seconds=2.0),
    "xformers attention alone": CheckResult("unavailable", "It is not installed."),
    "flash-attn attention alone": CheckResult("passed", seconds=4.8),
    "sdpa attention alone": CheckResult("passed", seconds=5.2),
}
SAGE, FLASH = "int8 with sage", "int8 with flash-attn"


def gpu(**changes):
    """The checks of an H100 on which every kernel works."""
    facts = {"compute_capability": (9, 0), "device_name": "H100", "free_bytes": 80 * GB}
    answers = {"check_fast_vae.return_value": True, "sixteen_bit_attention.return_value": "cudnn"}
    return Mock(DeviceChecks, **facts | answers | changes)


def selected(results, artifacts=RESTORED, checks=None, **profile):
    return select_runtime(Profile(**profile), checks or gpu(), replace(artifacts, results=results))


@pytest.mark.parametrize(
    ("capabilities", "profile", "rejected", "expected"),
    [
        (H100, {}, [], [VAE, HOPPER]),
        (H100, {}, [VAE], [VAE, HOPPER]),
        (H100, {}, [HOPPER], [VAE, HOPPER, *TIMINGS, SAGE]),
        (H100, {"attention": "cudnn"}, [], [VAE, CUDNN]),
        (H100, {"compile": False}, [], [*TIMINGS, "fp8 with flash-attn, no kernels"]),
        (H100, {"attention": "hopper"}, [HOPPER], [VAE, HOPPER, FP8]),
        (H100._replace(engines=True), {}, [], [VAE, HOPPER]),
        (H100._replace(engines=True, planned=("fp8",)), {}, [], [VAE, FP8, ENGINES]),
        (RTX_4090, {}, [], [VAE, *TIMINGS, SAGE]),
        (RTX_4090, {}, [SAGE, FLASH], [VAE, *TIMINGS, SAGE, FLASH, CUDNN]),
        (RTX_4090, {}, ["sage attention alone"], [VAE, *TIMINGS, FLASH]),
        (RTX_4090, {"cuda_graphs": True}, [], [VAE, *TIMINGS, FLASH]),
        (A100, {}, [], [VAE, *TIMINGS, SAGE]),
        (A100, {"attention": "cudnn"}, [CUDNN], [VAE, CUDNN, "reference with cudnn"]),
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
    chosen = selected({HOPPER: PASSED})
    assert chosen.budget.gpu == 80 * GB
    assert replace(chosen, budget=None) == Runtime(
        "int8",
        "hopper",
        "cudnn",
        "hopper",
        fast_vae=True,
        fp16_vae_encoder=True,
        plan=PLAN,
        prepared=RESTORED.prepared,
    )
    assert not caplog.text


def test_what_the_restore_rejected_is_replaced_out_loud_or_refused(caplog):
    chosen = selected({HOPPER: REJECTED, VAE: REJECTED})
    assert (str(chosen.variant), chosen.fast_vae) == (CUDNN, False)
    assert f"rejected {HOPPER} on this machine: it is wrong." in caplog.text and "the plain VAE" in caplog.text
    with pytest.raises(UnavailableError, match="it is wrong"):
        selected({HOPPER: REJECTED, f"{HOPPER}, no kernels": REJECTED}, backend="int8", attention="hopper")


@pytest.mark.parametrize(
    ("capability", "results", "expected", "sentence"),
    [
        ((8, 9), TIMINGS, SAGE, "Running the sage attention, because ours needs an H100 or H200."),
        ((12, 0), {}, CUDNN, "Running the cudnn attention, because ours needs an H100 or H200."),
        ((8, 9), {"cudnn attention alone": REJECTED}, "int8 with sdpa", "Running the sdpa attention"),
        ((8, 0), TIMINGS, SAGE, "Running the sage attention"),
        ((8, 6), {}, CUDNN, "Running the cudnn attention"),
    ],
)
def test_off_hopper_it_follows_the_timings_and_says_one_sentence(caplog, capability, results, expected, sentence):
    assert str(selected(results, checks=gpu(compute_capability=capability)).variant) == expected
    (message,) = caplog.messages
    assert message.startswith(sentence)


@pytest.mark.parametrize("plans", [ONLY_FP8.plans, {"int8": replace(PLAN, fp8_linears=frozenset({"blocks.0.ffn.0"}))}])
def test_pytorchs_fp8_product_is_not_recorded_where_it_can_hang(monkeypatch, plans):
    def hangs(capability, version):
        monkeypatch.setattr(DeviceChecks, "compute_capability", capability)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        return DeviceChecks(CPU, None).fp8_product_hangs_in_graphs

    assert hangs((8, 9), "2.8.0+cu128") and hangs((8, 9), "2.11.0")
    assert not hangs((8, 9), "2.12.0+cu130") and not hangs((9, 0), "2.8.0")
    ada = gpu(compute_capability=(8, 9), fp8_product_hangs_in_graphs=True)
    with pytest.raises(UnavailableError, match="turn cuda_graphs off"):
        selected({}, replace(RESTORED, plans=plans), ada, cuda_graphs=True)
    assert selected({}, checks=ada, cuda_graphs=True).backend == "int8"


def test_xformers_is_not_even_imported_from_capability_10_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (12, 0))
    monkeypatch.setitem(sys.modules, "xformers", None)
    with pytest.raises(UnavailableError, match="compute capability 10"):
        ATTENTIONS["xformers"](*torch.zeros(3, 1, 1, 128))


def test_weights_that_no_restore_has_calibrated_run_only_in_16_bits(tmp_path, caplog):
    unrestored = find_artifacts(Profile(workspace=tmp_path, weights=tmp_path))
    assert str(selected({}, unrestored).variant) == "reference with cudnn"
    assert "not calibrated or proved on these weights (no restore has run)" in caplog.text
    for named in {"backend": "int8"}, {"backend": "fp8"}, {"attention": "hopper"}:
        with pytest.raises(UnavailableError, match="`warmtalk restore` does both"):
            selected({}, unrestored, **named)
    assert selected({}, find_artifacts(Profile(workspace=tmp_path, stand_in=True))).backend == "int8"


def test_sage_cannot_be_recorded_in_a_cuda_graph():
    with pytest.raises(InputError, match="cannot record the sage attention"):
        Profile(attention="sage", cuda_graphs=True)


@pytest.mark.parametrize(
    ("gemm", "reason"),
    [(None, "cannot run here"), (lambda x, weight, bias: plain.emulated_linear(x, weight, -bias), "off here")],
    ids=["absent", "wrong"],
)
def test_without_pytorchs_fp8_gemm_reference_runs_and_says_so(monkeypatch, caplog, gemm, reason):
    def check_on_cpu(variant, formats):
        DeviceChecks(CPU, StandIn("tiny", CPU)).check_variant(variant._replace(attention="sdpa"), formats)

    checks = gpu(check_variant=check_on_cpu)
    monkeypatch.setattr(plain, "linear", gemm)
    assert selected({}, replace(ONLY_FP8, has_checkpoint=True), checks).backend == "reference"
    (message,) = caplog.messages
    assert message.startswith("PyTorch's FP8 GEMM") and reason in message and "Falling back to reference" in message
    with pytest.raises(UnavailableError, match=reason):
        selected({}, checks=checks, backend="fp8", compile=False)


def test_kernels_that_do_not_compile_are_left_out(caplog):
    def check(variant, formats):
        if variant.compile:
            raise UnavailableError("No compiler.")

    chosen = selected({}, checks=gpu(check_variant=check))
    assert str(chosen.variant) == "fp8 with cudnn, no kernels" and caplog.text.count("No compiler.") == 1
    assert chosen.prepared is None and "merged anew" in caplog.text
    only_int8 = replace(RESTORED, plans={"int8": PLAN}, has_checkpoint=False)
    assert str(selected({}, only_int8, gpu(check_variant=check)).variant) == f"{CUDNN}, no kernels"


@pytest.mark.parametrize(
    ("result", "backend"),
    [(CheckResult("passed", seconds=1.4), "tensorrt"), (CheckResult("passed", seconds=1.6), "fp8"), (REJECTED, "fp8")],
)
def test_auto_takes_engines_only_if_they_passed_and_won(result, backend):
    built = replace(ONLY_FP8, engines=Path("engines"), engines_fingerprint="1")
    assert selected({FP8: PASSED, ENGINES: result}, built).backend == backend


@pytest.mark.parametrize(
    ("fault", "expected", "sentence"),
    [
        (
            {"check_hopper_kernels.side_effect": UnavailableError("Wrong.")},
            ("portable", True, True),
            "the portable GEMM",
        ),
        ({"check_fast_vae.side_effect": UnavailableError("wrong")}, ("hopper", False, False), "the plain VAE"),
        ({"check_fast_vae.return_value": False}, ("hopper", True, False), "fp32"),
    ],
)
def test_a_part_that_misses_its_known_answer_is_replaced_out_loud(caplog, fault, expected, sentence):
    chosen = selected({}, checks=gpu(**fault))
    assert (chosen.kernels, chosen.fast_vae, chosen.fp16_vae_encoder) == expected
    (message,) = caplog.messages
    assert f"Falling back to {sentence}" in message


def test_auto_leaves_engines_that_do_not_fit_the_gpu(caplog):
    named, small = replace(ONLY_FP8, engines=Path("engines")), gpu(free_bytes=30 * GB)
    assert selected({}, named).engines == named.engines and not caplog.text
    chosen = selected({}, named, small)
    assert (chosen.backend, chosen.engines) == ("fp8", None) and "because the engines need" in caplog.text
    assert selected({}, named, small, backend="tensorrt").backend == "tensorrt"


def test_engines_are_as_large_as_their_own_linears_in_16_bits_make_them(tmp_path):
    scales = {f"blocks.{block}.{name}": 1.0 for block in range(40) for name in LINEARS}
    named, card = replace(ONLY_FP8, engines=tmp_path), gpu(free_bytes=44 * GB)
    for kept, backend in (scales, "tensorrt"), ({name: 1.0 for name in scales if "ffn" not in name}, "fp8"):
        (tmp_path / BUILD_CONFIG).write_text(EngineBuildConfig(EngineSpec.of(Profile()), 40, kept, []).to_json())
        assert selected({}, named, card).backend == backend


def test_engines_that_do_not_load_are_rejected_and_it_selects_again(tmp_path, monkeypatch, caplog):
    def on_cpu(variant, *rest):
        return runtime_for(Variant(variant.backend, "sdpa", False), *rest)

    runtime_for = select.runtime_for
    monkeypatch.setattr(select, "runtime_for", on_cpu)
    monkeypatch.setattr(load, "DeviceChecks", lambda *_: gpu())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    profile = Profile(tiny=True, workspace=tmp_path)
    pipeline = warmtalk.load(profile, engines=tmp_path)
    assert (pipeline.dit.backend, pipeline.runtime.backend, pipeline.runtime.engines) == ("fp8", "fp8", None)
    assert caplog.text.count("the engines did not load") == 1
    with pytest.raises(UnavailableError, match="has no engines of this release"):
        warmtalk.load(replace(profile, backend="tensorrt"), engines=tmp_path)
