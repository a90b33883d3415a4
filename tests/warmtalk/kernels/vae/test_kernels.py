"""The autoencoder's kernels, and the colour correction's, equal their plain functions."""

import pytest
import torch

from tests.support.reference import assert_within, relative_error, values
from tests.support.triton_aot import CAPABILITIES, compiled_for
from warmtalk.kernels.vae import hopper_convolution
from warmtalk.kernels.vae.color import correct_color
from warmtalk.kernels.vae.convolution import convolve, convolve_plain, pack
from warmtalk.kernels.vae.epilogue import Epilogue, apply_epilogue, apply_epilogue_plain
from warmtalk.model import color

# inputs, outputs, upsample
CONVOLUTIONS = [(96, 96, False), (16, 16, False), (96, 3, False), (192, 96, True), (384, 192, True), (160, 80, True)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(inputs, outputs, upsample, dtype):
    """Frames whose sides no tile divides, and a weight."""
    x = torch.randn(4, 19, 37, inputs, device="cuda").to(dtype)
    return x, torch.randn(outputs, inputs, 1 if upsample else 3, 3, 3, device="cuda") / inputs**0.5 / 4


def epilogues(y, dtype):
    """Two with the same inputs. Their outputs start as NaN, so that a pixel never written shows."""
    bias, gain = torch.randn(2, y.shape[-1], device=y.device)
    inputs = bias.clone(), torch.randn_like(y, dtype=dtype), gain * len(gain) ** 0.5
    return [Epilogue(*inputs, *(torch.full_like(y, torch.nan, dtype=dtype) for _ in range(2))) for _ in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
@pytest.mark.parametrize("channels", [16, 96, 384])
def test_the_epilogue_equals_its_plain_function(channels, dtype, tolerance):
    y = torch.randn(3, 7, 11, channels, dtype=dtype, device="cuda")
    actual, expected = epilogues(y, dtype)
    y[0, 0, 0] = actual.skip[0, 0, 0] = actual.bias[:] = 0  # A pixel of length zero must not divide by it.
    apply_epilogue(y, actual)
    apply_epilogue_plain(y, expected)
    assert relative_error(actual.total, expected.total) < tolerance
    assert relative_error(actual.activated, expected.activated) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs", "upsample"), CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_convolve_equals_its_plain_function(inputs, outputs, upsample, dtype):
    x, weight = operands(inputs, outputs, upsample, dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        y = convolve_plain(x.float(), weight, upsample)
    actual, expected = epilogues(y, x.dtype)
    convolve(x, pack(weight, upsample).to(dtype), actual)
    apply_epilogue_plain(y, expected)
    assert relative_error(actual.total, expected.total) < 5e-3
    assert relative_error(actual.activated, expected.activated) < 5e-3


def assert_hopper_convolution_is_right(convolve, dtype, outputs, inputs, frames, height, width, device):
    x = torch.randn(frames + 2, height, width, inputs, device=device).to(dtype)
    weight = (torch.randn(outputs, inputs, 3, 3, 3, device=device) / inputs**0.5 / 4).to(dtype)
    y = convolve_plain(x.float(), weight.float())  # TF32 holds both types exactly
    # As a residual block's first and second layers, before a layer with no norm, and as the decoder's last.
    for absent in [("skip", "total"), (), ("gain", "activated"), ("skip", "gain", "activated")][3 * (outputs == 3) :]:
        actual, expected = (each._replace(**dict.fromkeys(absent)) for each in epilogues(y, dtype))
        if not absent:
            actual = actual._replace(**dict.fromkeys(["skip", "total"], actual.skip.clone()))
        convolve(x, hopper_convolution.pack(weight), actual)
        apply_epilogue_plain(y, expected)
        for name in {"total", "activated"}.difference(absent):
            rounding = torch.finfo(dtype).eps
            torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=2e-3, rtol=2 * rounding)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", hopper_convolution.KERNELS, ids=hopper_convolution.KERNELS.get)
@pytest.mark.parametrize("shape", [(32, 1, 1, 1), (96, 2, 19, 37), (192, 3, 33, 15), (96, 5, 200, 250)], ids=str)
def test_the_hopper_convolution_equals_its_plain_function(hopper_gpu, kind, shape):
    assert_hopper_convolution_is_right(hopper_convolution.convolve, *kind, *shape, hopper_gpu)


def test_what_the_hopper_convolution_cannot_take_is_refused():
    x, y = torch.zeros(3, 4, 4, 32).bfloat16(), torch.zeros(1, 4, 4, 96).bfloat16()
    packed, (epilogue, _) = hopper_convolution.pack(torch.zeros(96, 32, 3, 3, 3)).bfloat16(), epilogues(y, y.dtype)
    for arguments, message in [
        ((x, packed, epilogue._replace(bias=None)), "needs a bias"),
        ((x, packed[1:], epilogue), "packed must be"),
        ((x[1:], packed, epilogue), "skip must be"),
        ((x, packed, epilogue._replace(total=y.transpose(1, 2))), "total must be contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            hopper_convolution.convolve(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_color_correction_equals_upstream(strength):
    given = values("color_correction")
    corrected = correct_color(given["frames"].cuda(), given["reference"].cuda(), strength)
    assert_within(corrected, given[f"strength_{strength}"], 2e-4)


@pytest.mark.gpu
def test_color_correction_of_ragged_flat_and_nan_frames():
    frames, picture = (torch.rand(3, 6, 37, 45, device="cuda") * 2 - 1).split(5, dim=1)
    frames[:, 1], frames[0, 2, 3, 4] = -0.3, torch.nan
    actual, expected = correct_color(frames, picture, 1), color.correct_color(frames, picture, 1)
    assert actual[:, 2].isnan().any()
    assert_within(actual[:, [0, 1, 3, 4]], expected[:, [0, 1, 3, 4]].cpu(), 2e-4)


@pytest.mark.gpu
def test_color_correction_to_each_frames_own_statistics():
    frames = torch.rand(3, 5, 37, 45, device="cuda") * 2 - 1
    statistics = 40 * torch.rand(2, 3, 9, 1, 1, device="cuda")
    statistics[:, :, 1] = 0  # black
    target = color.LabStatistics(*statistics[:, :, :5])
    assert_within(correct_color(frames, target, 1), color.correct_color(frames, target, 1).cpu(), 1e-3)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_color_correction_compiles_once_for_any_size_and_strength(capability):
    with compiled_for(capability) as kernels:
        correct_color(torch.zeros(3, 1, 16, 16), torch.zeros(3, 1, 16, 16), 1)
        correct_color(torch.zeros(3, 16, 32, 48), torch.zeros(3, 1, 32, 48), 0.5)
    assert sorted({kernel.hash: kernel.name for kernel in kernels}.values()) == ["_match_lab", "_to_lab"]
