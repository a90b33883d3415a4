"""The fast encoder and decoder equal the plain ones."""

from copy import deepcopy

import pytest
import torch

from tests.support.triton_aot import CAPABILITIES, compiled_for
from warmtalk.backends import vae as backend
from warmtalk.backends.vae import encoder_in, fast_decoder, fast_encoder
from warmtalk.kernels.vae.convolution import convolve_plain
from warmtalk.kernels.vae.epilogue import apply_epilogue_plain
from warmtalk.model.vae import HALO, Vae


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def in_fp32(function, *args):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return function(*args)


@pytest.fixture(scope="module", params=[16, 96])
def vae(request):
    torch.manual_seed(0)
    with torch.device("cuda"):
        vae = Vae(request.param).requires_grad_(False)
    for name, parameter in vae.named_parameters():
        if name.endswith("gamma"):
            parameter.uniform_(0.5, 1.5)
    return vae


@pytest.mark.gpu
def test_the_fast_decoder_errs_less_than_the_plain_one_in_bf16(vae):
    decode, latent = fast_decoder(vae), torch.randn(16, 6, 6, 10, device="cuda")
    frames, expected = decode(latent), in_fp32(vae.decode, latent)
    assert (frames.shape, frames.dtype) == (expected.shape, expected.dtype)
    assert error(frames, expected) < error(deepcopy(vae).bfloat16().decode(latent), expected) < 0.1
    assert decode(latent[:, :1] * torch.nan).isnan().all()
    assert torch.equal(decode(latent), frames)


@pytest.mark.gpu
def test_the_fast_decoder_takes_a_region(vae):
    latent = torch.randn(16, 3, 4, 22, device="cuda")
    strip, expected = fast_decoder(vae)(latent, (slice(None), slice(0, 4 + HALO))), in_fp32(vae.decode, latent)
    assert error(strip[..., :32], expected[..., :32]) < error(deepcopy(vae).bfloat16().decode(latent), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("count", "length"), [(13, None), (2, 81)])
def test_the_fast_encoder_equals_the_plain_one(vae, dtype, count, length):
    encode, frames = encoder_in(vae, dtype), torch.rand(3, count, 48, 80, device="cuda") * 2 - 1
    latent, expected = encode(frames, length), in_fp32(vae.encode, frames, length)
    assert (latent.shape, latent.dtype) == (expected.shape, expected.dtype)
    assert error(latent, expected) < 1e-3
    assert torch.equal(encode(frames, length), latent)


@pytest.mark.gpu
def test_no_layer_waits_for_the_gpu(vae):
    encode, decode = encoder_in(vae, torch.float16), fast_decoder(vae)
    frames = torch.rand(3, 13, 48, 80, device="cuda")
    expected = decode(encode(frames))
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = decode(encode(frames))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


@pytest.fixture
def cpu_vae(monkeypatch):
    """A small VAE, with each kernel replaced by its plain function. That leaves the chunks and their caches to test."""
    monkeypatch.setattr(backend, "_choose_kernel", lambda weight, _, upsample: backend._cudnn_kernel(weight, upsample))
    monkeypatch.setattr(backend, "apply_epilogue", apply_epilogue_plain)
    vae = Vae(4).requires_grad_(False)
    for name, parameter in vae.named_parameters():
        if name.endswith("weight"):
            parameter *= 2  # or a frame's effect would fade below the tolerance within a few layers
    return vae


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7])
def test_decoding_in_chunks_equals_the_plain_decoder(cpu_vae, length):
    latent = torch.randn(16, length, 2, 3)
    assert error(fast_decoder(cpu_vae, torch.float32)(latent), cpu_vae.decode(latent)) < 1e-4


@pytest.mark.parametrize(("count", "length"), [(1, 1), (5, 5), (9, 9), (77, 77), (2, 5), (2, 33), (2, 81), (3, 161)])
def test_a_held_frame_is_encoded_as_if_it_were_repeated(cpu_vae, count, length):
    frames = torch.rand(3, count, 16, 24) * 2 - 1
    expected = cpu_vae.encode(frames[:, torch.arange(length).clamp_max(count - 1)])
    torch.testing.assert_close(encoder_in(cpu_vae, torch.float32)(frames, length), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("layer", ["conv1", "downsamples.2.resample.1", "downsamples.7.residual.6", "middle.1.proj"])
def test_an_overflow_falls_back_to_fp32_and_says_so(cpu_vae, caplog, layer):
    frames = torch.rand(3, 5, 16, 16)
    assert 0 < error(fast_encoder(cpu_vae)(frames), cpu_vae.encode(frames)) < 0.01
    assert fast_encoder(cpu_vae)(frames * torch.nan).isnan().all()
    assert not caplog.text
    cpu_vae.encoder.get_submodule(layer).bias[0] = 1e5
    assert error(fast_encoder(cpu_vae)(frames), cpu_vae.encode(frames)) < 1e-5
    assert "overflowed in fp16" in caplog.text


@pytest.mark.parametrize("gain", [1, 1.1, torch.nan])
def test_an_fp16_kernel_that_is_wrong_is_found_at_load(cpu_vae, monkeypatch, caplog, gain):
    def choose(weight, dtype, upsample):
        return backend._cudnn_kernel(weight * gain if dtype == torch.float16 else weight, upsample)

    monkeypatch.setattr(backend, "_choose_kernel", choose)
    monkeypatch.setattr(backend.fast_color, "correct_color", backend.correct_color)
    fp16_is_right = backend.check_known_answers(cpu_vae)
    encode, decode = backend.vae_functions(cpu_vae, True, fp16_is_right)
    frames, broken = torch.rand(3, 5, 16, 16), gain != 1
    assert decode != cpu_vae.decode and (error(encode(frames), cpu_vae.encode(frames)) < 1e-5) == broken
    assert fp16_is_right != broken and not caplog.text


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile_and_fit_and_serve_any_size(monkeypatch, capability):
    def shape_only(x, weight, upsample=False):  # a CPU would take a minute over these in 16 bits
        return x.new_zeros(convolve_plain(x.to("meta"), weight.to("meta"), upsample).shape)

    monkeypatch.setattr(backend, "convolve_plain", shape_only)
    vae = Vae(96)
    with compiled_for(capability) as kernels:
        encode, decode = encoder_in(vae, torch.float16), fast_decoder(vae)
        encode(decode(torch.zeros(16, 1, 2, 2)))
        first = {kernel.hash: kernel for kernel in kernels}
        encode(decode(torch.zeros(16, 2, 2, 4)))
        assert {kernel.hash for kernel in kernels} == set(first)
        encoder_in(vae, torch.float32)(torch.zeros(3, 1, 16, 16))  # as after an overflow

    has_tma = capability >= 90  # without it, cuDNN has all the convolutions
    assert {kernel.name for kernel in kernels} == {"_apply_epilogue", *["_convolve"] * has_tma}
    for kernel in first.values():
        assert ("cp.async.bulk.tensor" in kernel.asm["ptx"]) == (kernel.name == "_convolve")
        assert ("wgmma" in kernel.asm["ptx"]) == (kernel.name == "_convolve" and capability == 90)
