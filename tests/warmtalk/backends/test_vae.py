"""The autoencoder's kernels equal their plain functions, and the fast encoder and decoder equal the plain ones."""

from copy import deepcopy

import pytest
import torch

from tests.support.triton_aot import compiled_for_hopper
from warmtalk.backends.vae import fast_decoder, fast_encoder
from warmtalk.kernels.vae.convolution import convolve, convolve_plain, pack
from warmtalk.kernels.vae.epilogue import Epilogue, finish, finish_plain
from warmtalk.model.vae import REACH, Vae

# inputs, outputs, upsample
CONVOLUTIONS = [(96, 96, False), (16, 16, False), (96, 3, False), (192, 96, True), (384, 192, True), (160, 80, True)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def in_fp32(function, *args):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return function(*args)


def operands(inputs, outputs, upsample, device):
    """A picture whose sides no tile divides, and a weight."""
    x = torch.randn(4, 19, 37, inputs, device=device).bfloat16()
    return x, torch.randn(outputs, inputs, 1 if upsample else 3, 3, 3, device=device) / inputs**0.5 / 4


def epilogues(y, dtype):
    """Two with the same inputs. Their outputs start as NaN, so that a pixel never written shows."""
    bias, gain = torch.randn(2, y.shape[-1], device=y.device)
    inputs = bias.clone(), torch.randn_like(y, dtype=dtype), gain * len(gain) ** 0.5
    return [Epilogue(*inputs, *(torch.full_like(y, torch.nan, dtype=dtype) for _ in range(2))) for _ in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
@pytest.mark.parametrize("channels", [16, 96, 384])
def test_finish_equals_its_plain_function(channels, dtype, tolerance):
    y = torch.randn(3, 7, 11, channels, dtype=dtype, device="cuda")
    actual, expected = epilogues(y, dtype)
    y[0, 0, 0] = actual.skip[0, 0, 0] = actual.bias[:] = 0  # A pixel of length zero must not divide by it.
    finish(y, actual)
    finish_plain(y, expected)
    assert error(actual.total, expected.total) < tolerance
    assert error(actual.activated, expected.activated) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs", "upsample"), CONVOLUTIONS)
def test_convolve_equals_its_plain_function(inputs, outputs, upsample):
    x, weight = operands(inputs, outputs, upsample, "cuda")
    y = in_fp32(convolve_plain, x.float(), weight, upsample)
    actual, expected = epilogues(y, x.dtype)
    convolve(x, pack(weight, upsample).bfloat16(), actual)
    finish_plain(y, expected)
    assert error(actual.total, expected.total) < 5e-3
    assert error(actual.activated, expected.activated) < 5e-3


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
    strip, expected = fast_decoder(vae)(latent, (slice(None), slice(0, 4 + REACH))), in_fp32(vae.decode, latent)
    assert error(strip[..., :32], expected[..., :32]) < error(deepcopy(vae).bfloat16().decode(latent), expected)


@pytest.mark.gpu
def test_the_fast_encoder_equals_the_plain_one(vae):
    encode, frames = fast_encoder(vae), torch.rand(3, 13, 48, 80, device="cuda") * 2 - 1
    latent, expected = encode(frames), in_fp32(vae.encode, frames)
    assert (latent.shape, latent.dtype) == (expected.shape, expected.dtype)
    assert error(latent, expected) < 1e-3
    assert torch.equal(encode(frames), latent)


@pytest.mark.gpu
def test_neither_waits_for_the_gpu(vae):
    encode, decode, frames = fast_encoder(vae), fast_decoder(vae), torch.rand(3, 13, 48, 80, device="cuda")
    expected = decode(encode(frames))
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = decode(encode(frames))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


def test_the_kernels_compile_for_hopper_and_serve_any_size():
    vae = Vae(96)
    encode, decode = fast_encoder(vae), fast_decoder(vae)
    with compiled_for_hopper() as kernels:
        encode(decode(torch.zeros(16, 1, 2, 2)))
        first = {kernel.hash: kernel for kernel in kernels}
        encode(decode(torch.zeros(16, 2, 2, 4)))

    assert {kernel.hash for kernel in kernels} == set(first)
    assert {kernel.name for kernel in first.values()} == {"_convolve", "_finish"}
    for kernel in first.values():
        assert kernel.metadata.shared <= 227 * 1024
        assert ("wgmma" in kernel.asm["ptx"]) == (kernel.name == "_convolve")
