"""What can be known of the `tensorrt` backend with no GPU: its rounding, what it refuses, and that `fp8` needs none."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import warmtalk
from tests.support.engines import measure, random_inputs, scales_for, simulated
from tests.support.reference import CPU, PORTRAIT, SPEECH, relative_error
from warmtalk import InputError, Profile, Settings, UnavailableError
from warmtalk.backends import quantised
from warmtalk.backends.tensorrt import quantisation, timing
from warmtalk.backends.tensorrt.answers import KnownInput
from warmtalk.backends.tensorrt.building import fp8_output_width, is_all_fp8
from warmtalk.backends.tensorrt.network import QuantisedBlock
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.settings import PRESETS, Size
from warmtalk.model.block import BlockSizes
from warmtalk.weights.derived.engine_build import EngineBuildConfig

ENGINES = Profile(backend="tensorrt")


def test_a_static_scale_has_headroom_and_then_saturates():
    scale = quantisation.input_scale("blocks.0.ffn.0", torch.tensor(10.0))
    rounded = quantisation.quantise_input(torch.tensor([[10.0, -19.0, 1e6, -1e6]]), scale)
    torch.testing.assert_close(
        rounded.values.float() * rounded.scale, torch.tensor([[10.0, -19.0, 20.0, -20.0]]), rtol=2**-4, atol=0
    )
    assert torch.tensor(scale).bfloat16().item() == scale


def test_static_scales_lose_little_more_than_scales_by_token(tiny_pipeline):
    plain = tiny_pipeline()
    inputs = replace(random_inputs(plain.profile, size="96x64", window=17, steps=1), frames=1)  # decodes one frame
    build_config = EngineBuildConfig(EngineSpec.of(ENGINES), 3, scales_for(plain, inputs), [])
    rounded = simulated(plain, build_config), simulated(plain, replace(build_config, per_channel=False))
    exact, by_token, *fixed = (
        next(pipeline.windows(inputs)).latent for pipeline in (plain, tiny_pipeline(backend="fp8"), *rounded)
    )
    for latent in fixed:
        assert 0.5 < relative_error(latent, exact) / relative_error(by_token, exact) < 1.3


def test_one_huge_token_makes_a_layer_too_sensitive_for_a_static_scale_alone(tiny_pipeline):
    def spike(_, arguments):
        return torch.cat([arguments[0][:1], arguments[0][1:2] * 1e6, arguments[0][2:]])

    def unspike(_, arguments, output):
        return torch.cat([output[:1], output[1:2] / 1e6, output[2:]])

    pipeline, layers = tiny_pipeline(), ["blocks.1.ffn.0", "blocks.1.ffn.2"]
    block = pipeline.dit.blocks[1]
    with block.ffn.register_forward_pre_hook(spike), block.ffn.register_forward_hook(unspike):
        found = measure(pipeline, Profile(tiny=True, window=49))  # so many tokens that the errors are of the others
    assert [name for name, error in found["static_errors"].items() if error > 0.1] == layers
    assert max(found["linear_errors"][layer]["fp8"] for layer in layers) < 0.1
    assert found["per_matrix_errors"].keys() == found["static_errors"].keys()
    assert found["per_matrix_errors"] != found["static_errors"]
    assert found["timesteps"] == EngineSpec.of(ENGINES).timesteps


def test_a_known_answer_tells_one_block_from_another_and_sees_every_token(tiny_pipeline):
    checkpoint, scales = tiny_pipeline().checkpoint_for(1), dict.fromkeys(quantised.LINEARS, 2**-5)
    known = KnownInput.draw(checkpoint.stem_sizes, EngineSpec("64x48", 17, []), CPU)
    blocks = [
        QuantisedBlock(quantisation.quantise_block(checkpoint.read_block(i, CPU), scales, True), scales) for i in (0, 1)
    ]
    right, other = (known.answer(checkpoint.block_sizes, block, None) for block in blocks)
    y, allowed = right["y"][known.index], right["allowed"]
    assert known.error({"y": y}, right) == 0
    assert known.error({"y": other["y"][known.index]}, right) > allowed
    assert known.error({"y": known.expanded()["x"]}, right) > allowed
    y[-1, -1] = torch.nan
    assert not known.error({"y": y}, right) <= allowed


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("size", ["832x448", "448x832"])
def test_every_preset_fits_either_way_up(preset, size):
    settings = Settings(preset=preset, size=size, text_guidance=3).resolved(ENGINES, Size(1, 1))
    assert EngineSpec.of(ENGINES).why_unsupported(settings, 1) is None


@pytest.mark.parametrize(
    ("settings", "second", "said"),
    [
        (Settings(size="640x640"), None, r"`sizes: \[640x640\]`.*`warmtalk restore --backend tensorrt --profile"),
        (Settings(window=49), None, "`window: 49`.*`warmtalk restore --backend tensorrt --profile"),
        (Settings(first_window=33), None, "no shorter first window: use --backend auto"),
        (Settings(steps=6), None, "961.5 is not one of them: use --backend auto"),
        (Settings(), SPEECH, "one speaker: use --backend auto"),
    ],
)
def test_a_request_that_does_not_fit_is_refused_before_any_model_is_loaded(settings, second, said):
    with pytest.raises(InputError, match=said):
        warmtalk.read_inputs(PORTRAIT, SPEECH, settings, ENGINES, second_audio=second)


def test_a_square_picture_gets_a_size_that_the_engines_take():
    assert ENGINES.size_for(Size(500, 510)) == Size(448, 832)
    assert replace(ENGINES, backend="auto").size_for(Size(500, 510)) == Size(640, 640)


def test_with_no_gpu_the_backend_is_refused(tiny_pipeline):
    with pytest.raises(UnavailableError, match="tensorrt backend cannot run, because there is no CUDA GPU"):
        tiny_pipeline(backend="tensorrt")


def test_a_plan_counts_as_fp8_only_if_all_its_large_products_are():
    scales = {f"blocks.{block}.{name}": 1.0 for block in (0, 1) for name in quantised.LINEARS}
    build_config, sizes = EngineBuildConfig(EngineSpec.of(ENGINES), 2, scales, []), BlockSizes(5120, 13824, 768)
    tokens = build_config.spec.tokens

    def layer(datatype, *shape, kind="gemm", tactic=""):
        inputs, outputs = [{"Format/Datatype": datatype}], [{"Dimensions": shape}]
        return {"Name": "", "LayerType": kind, "Inputs": inputs, "Outputs": outputs, "TacticName": tactic}

    def judge(*layers):
        return is_all_fp8(json.dumps({"Layers": layers}), tokens, fp8_output_width(build_config, 0, sizes))

    keys, audio = [layer("FP8", 512, 5120)] * 4, layer("BFloat16", 21, 1456, 5120)
    widening, fused_qkv = layer("FP8", tokens, 13824, kind="kgen"), layer("FP8", 3, tokens, 5120)
    all_but_one = [*keys, audio, widening, fused_qkv, *[layer("FP8", tokens, 5120)] * 4]
    assert judge(*all_but_one, layer("BFloat16", tokens, 13824)) is False
    assert judge(*all_but_one, layer("FP8", tokens, 13824)) is True
    assert judge(*all_but_one, layer("", tokens, 13824, kind="fusion", tactic="sm90_xmma_gemm_e4m3bf16")) is True
    assert judge("names only") is judge(widening) is None


def test_an_engine_is_timed_beside_the_same_block_on_fp8(tiny_pipeline, monkeypatch):
    class SlowEngine:
        resources = SimpleNamespace(scratch=lambda: torch.empty(1))

        def __call__(self, inputs, scratch):
            clock[0] += 0.05
            return dict.fromkeys("qkv", inputs["x"])

    pipeline, clock = tiny_pipeline(backend="fp8"), [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(timing, "REPEATS", 2)
    inputs = KnownInput.draw(pipeline.checkpoint_for(1).stem_sizes, EngineSpec("32x32", 5, []), CPU).expanded()
    block = pipeline.dit.blocks[0]
    with block.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + 0.04)):
        times = timing.time_block(SlowEngine(), block, pipeline.dit.attentions[0], inputs)
    assert times == pytest.approx((0.05, 0.04)) and not times.engine_wins


def test_a_check_imports_no_torch_and_only_an_engine_imports_tensorrt():
    code = (
        "import sys, bootstrap.steps.engines, bootstrap.steps.prove, bootstrap.steps.calibrate;"
        "import warmtalk.runtime.required_files; print('torch' in sys.modules);"
        "import bootstrap.steps.engines.gpu;"
        "print(any(name.startswith('tensorrt') for name in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
