"""Each part of the model gives what upstream InfiniteTalk's gave."""

import pytest
import torch

from tests.support.reference import CPU, TEXTS, assert_within, values
from warmtalk.backends.probe import Probe
from warmtalk.config.schedule import noise_levels
from warmtalk.config.settings import Settings, Size
from warmtalk.model import audio, speakers
from warmtalk.model.block import BlockContext
from warmtalk.model.color import correct_color
from warmtalk.model.layers import attend, layer_norm
from warmtalk.model.stem import grid_rope
from warmtalk.pipeline.sampler import guidance_branches


@pytest.fixture(scope="module")
def pipeline(tiny_pipeline):
    return tiny_pipeline(lora_scale=1.0)


def recorded_probe():
    recorded = values("dit")
    text, image = values("text_encoder")["prompt.output"], values("image_encoder")["output"]
    speech = values("audio_encoder")["output"]
    return Probe(recorded["latent"], recorded["condition"], recorded["timestep"], text, image, speech)


@pytest.mark.parametrize("name", TEXTS)
def test_text_encoder(pipeline, name):
    expected = values("text_encoder")
    assert pipeline.encoders.text.ids(TEXTS[name]) == expected[f"{name}.ids"].tolist()
    assert_within(pipeline.encoders.text(TEXTS[name]), expected[f"{name}.output"], 1e-4)


def test_a_long_prompt_is_cut_and_says_so(pipeline, caplog):
    ids = pipeline.encoders.text.ids("a " * 511)
    assert len(ids) == 512 and not caplog.text
    assert pipeline.encoders.text.ids("a " * 600) == ids
    assert "cut at the 512" in caplog.text


@pytest.mark.parametrize("tokens", [1, 63, 64, 448, 511, 512])
def test_a_few_padding_keys_stand_for_all(pipeline, tokens):
    torch.manual_seed(0)
    stem, block = pipeline.dit.stem, pipeline.dit.blocks[0]
    encoded, q = torch.randn(tokens, 128), torch.randn(10, 2, 128)
    padded = torch.cat([encoded, torch.zeros(512 - tokens, 128)])
    few, every = (block.text_kv(*stem.embed_text(rows)) for rows in (encoded, padded))
    assert len(few.k) <= tokens + 64 and len(every.k) == 512
    assert_within(attend(q, *few), attend(q, every.k, every.v), 1e-4)


def test_image_encoder(pipeline):
    expected = values("image_encoder")
    picture = (expected["cropped"].permute(2, 0, 1) / 255 - 0.5) * 2
    assert_within(pipeline.encoders.image(picture), expected["output"], 1e-4)


@pytest.mark.parametrize("samples", [audio.CHUNK_SAMPLES, 4000, 333])
def test_audio_encoder_in_chunks_of_any_length(pipeline, monkeypatch, samples):
    monkeypatch.setattr(audio, "CHUNK_SAMPLES", samples)
    expected = values("audio_encoder")
    assert_within(pipeline.encoders.audio(expected["normalized"]), expected["output"], 1e-4)


def test_attention_in_chunks_gives_the_bits_of_the_whole_layer(pipeline):
    layer, chunks = pipeline.encoders.audio.model.encoder.layers[0], []
    x = torch.randn(1, 3 * audio.CPU_QUERIES + 77, layer.attention.embed_dim)
    assert torch.equal(audio._self_attention(layer, x, lambda: chunks.append(1)), layer.attention(x)[0])
    assert len(chunks) == 3


def test_audio_projection(pipeline):
    speech, expected, project = (
        values("audio_encoder")["output"],
        values("audio_projection"),
        pipeline.dit.stem.embed_audio,
    )
    assert_within(project(speech, 0, 5), expected["start_0"], 1e-4)
    assert_within(project(speech, 24, 5), expected["start_24"], 1e-4)
    assert_within(project(torch.zeros_like(speech[:1]), 0, 2), expected["silent"], 1e-4)


def test_short_speech_is_mirrored_again_and_again(pipeline):
    speech, project = values("audio_encoder")["output"][:5], pipeline.dit.stem.embed_audio
    assert_within(project(speech, 0, 21), project(torch.cat([speech, speech.flip(0)] * 9), 0, 21), 1e-6)


@pytest.mark.parametrize(("lora_scale", "output"), [(1.0, "output"), (0.0, "output_without_lora")])
def test_dit(tiny_pipeline, lora_scale, output):
    velocity, _ = recorded_probe().run(tiny_pipeline(lora_scale=lora_scale).dit)
    assert_within(velocity, values("dit")[output], 5e-4)


def test_block_and_its_steps(pipeline):
    given, block = values("dit_block"), pipeline.dit.blocks[1]
    x, rope = given["input"], grid_rope((16, 3, 8, 12), CPU)
    text = torch.cat([given["text_context"], given["text_context"][-1:].expand(512 - len(given["text_context"]), -1)])
    context = BlockContext(
        block.text_kv(text, torch.zeros(512)),
        block.image_kv(given["image_context"]),
        block.audio_kv(given["audio_tokens"][None]),
    )
    assert_within(block(x, given["modulation"], rope, context, attend), given["output"], 5e-4)

    mod = block.modulate(given["modulation"])
    assert_within(
        block.self_attn.o(attend(*block.pre_attention(x, mod, rope)).flatten(1)), given["self_attention"], 5e-4
    )
    x = x + mod.attn_gate * given["self_attention"]
    cross = block.cross_attention(layer_norm(x, block.norm3.weight, block.norm3.bias), context.text, context.image)
    assert_within(cross, given["cross_attention"], 5e-4)
    from_audio = block.audio_attention(
        layer_norm(x + cross, block.norm_x.weight, block.norm_x.bias), context.audio, None
    )
    assert_within(from_audio, given["audio_attention"], 5e-4)


def test_dit_with_two_speakers(pipeline, monkeypatch):
    expected, probe, dit = values("dit_two_speakers"), recorded_probe(), pipeline.dit
    affinities, affinity = [], speakers.affinity
    monkeypatch.setattr(speakers, "affinity", lambda *given: affinities.append(affinity(*given)) or affinities[-1])
    pipeline.use_adapter(2)
    tokens = torch.stack([dit.stem.embed_audio(probe.speech, 0, 3), dit.stem.embed_audio(probe.speech, 20, 3)])
    keys = zip(dit.blocks, dit.text_kv(probe.text), dit.image_kv(probe.image), strict=True)
    masks = expected["token_masks"].flatten(1)
    contexts = [BlockContext(text, image, block.audio_kv(tokens), masks) for block, text, image in keys]
    time, rope = dit.stem.embed_time(probe.timestep.item()), grid_rope(probe.latent.shape, CPU)
    velocity = dit.velocity(probe.latent, probe.condition, time, rope, contexts)
    pipeline.use_adapter(1)
    assert_within(velocity, expected["output"], 5e-4)
    assert_within(affinities[1], expected["block1_affinity"], 5e-4)


@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_color_correction(strength):
    given = values("color_correction")
    assert_within(correct_color(given["frames"], given["reference"], strength), given[f"strength_{strength}"], 2e-4)


def test_a_flat_frame_takes_the_pictures_colour():
    picture = torch.tensor([0.6, -0.2, 0.1]).view(3, 1, 1, 1).expand(3, 1, 16, 16)
    assert_within(correct_color(torch.full((3, 1, 16, 16), -0.3), picture, 1.0), picture, 2e-4)


@pytest.mark.parametrize("name", [name for name in values("sampler") if name.startswith("steps")])
def test_upstream_schedule(name):
    _, steps, _, shift = name.split("_")
    assert_within(1000 * torch.tensor(noise_levels("upstream", int(steps), int(shift))), values("sampler")[name], 1e-3)


def test_noise_of_a_seed():
    generator = torch.Generator().manual_seed(42)
    drawn = torch.stack([torch.randn(16, 21, 4, 6, generator=generator).flatten()[:16] for _ in range(2)])
    assert_within(drawn, values("sampler")["noise_seed_42_first_16"], 1e-5)


@pytest.mark.parametrize(
    ("preset", "timesteps", "forwards"),
    [
        ("fast", [1000, 833.333], 2),
        ("draft", values("sampler")["steps_4_shift_7"][:3].tolist(), 3),
        ("standard", [1000, 937.5, 833.333, 625], 4),
        ("expressive", [1000, 937.5, 833.333, 625], 8),
    ],
)
def test_presets(pipeline, preset, timesteps, forwards):
    settings = Settings(preset=preset).resolved(pipeline.profile, Size(1, 1))
    levels = noise_levels(settings.schedule, settings.steps, settings.shift)
    assert [1000 * level for level in levels] == pytest.approx([*timesteps, 0], abs=1e-3)
    assert settings.steps * len(guidance_branches(settings)) == forwards
