"""The 8-bit GEMMs and their epilogues are as close to float64 as their output types allow, in each version."""

import threading

import pytest
import torch
import torch.nn.functional as F

from tests.support.reference import relative_error
from warmtalk import UnavailableError
from warmtalk.kernels.formats import FP8, INT8, Quantised, plain_quantise
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.kernels.gemm import hopper, plain, portable

gpu = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", [FP8, INT8], ids=["fp8", "int8"])
BF16_ERROR = 0.004  # two roundings, and the tensor cores' coarse sums
FP8_ERROR = 0.028  # one rounding of normal values costs 0.0265


def operands(m, n, k, device, format=FP8):
    """Every row and every output channel has a magnitude of its own, so a misplaced scale shows."""
    torch.manual_seed(m)
    x, weight = (torch.randn(rows, k, device=device) * (0.5 + torch.rand(rows, 1, device=device)) for rows in (m, n))
    return plain_quantise(x, format), plain_quantise(weight / k**0.5, format), torch.randn(n, device=device).bfloat16()


def dequantised(x):
    return x.values.double() * x.scale


def exact(x, weight, bias):
    return dequantised(x) @ dequantised(weight).T + bias


def output_scale(x, weight, bias):
    slope, offset = plain.output_scale_terms(weight, bias)
    return slope * row_norms(dequantised(x).float()) + offset


def assert_every_epilogue_is_right(gemm, m, n, k, device, format):
    args = operands(m, n, k, device, format)
    y, residual, gate = exact(*args), torch.randn(m, n, device=device).bfloat16(), torch.randn(n, device=device)
    measured, norms = gemm.linear_with_norms(*args)
    assert torch.equal(measured, gemm.linear(*args))
    assert relative_error(measured, y) <= BF16_ERROR
    assert relative_error(norms, y.norm(dim=1, keepdim=True)) <= BF16_ERROR
    assert relative_error(gemm.linear_residual(*args, residual, None), residual + y) <= BF16_ERROR
    assert relative_error(gemm.linear_residual(*args, residual, gate), residual + gate * y) <= BF16_ERROR
    hidden = dequantised(gemm.linear_gelu(*args, output_scale(*args)))
    assert relative_error(hidden, F.gelu(y, approximate="tanh")) <= (FP8_ERROR if m * n > 5000 else 2**-4)


@each_format
def test_the_plain_epilogues(format):
    assert_every_epilogue_is_right(plain, 100, 688, 256, "cpu", format)


def test_the_output_scale_holds_the_worst_input():
    _, weight, bias = operands(1, 64, 256, "cpu")
    x = Quantised(weight.values, 50 * weight.scale)  # each row is parallel to one of the weight's
    largest = (exact(x, weight, bias) / output_scale(x, weight, bias)).abs().max()
    assert 0.9 * FP8.largest < largest <= FP8.largest


def test_the_output_scale_costs_no_precision_beside_outlying_channels():
    """Large inputs that the weight ignores, and one large row of the weight, each loosen the bound."""
    x, weight, bias = operands(100, 256, 5120, "cpu")
    x, weight = dequantised(x).float(), dequantised(weight).float()
    x[:, :4], weight[:, :4] = 100 * x[:, :4], weight[:, :4] / 100
    weight[0] *= 10
    args = plain_quantise(x, FP8), plain_quantise(weight, FP8), bias
    hidden = dequantised(plain.linear_gelu(*args, output_scale(*args)))
    assert relative_error(hidden[:, 1:], F.gelu(exact(*args), approximate="tanh")[:, 1:]) <= FP8_ERROR


def test_what_the_kernel_cannot_take_is_refused():
    x, weight, bias = operands(4, 16, 32, "cpu")
    for arguments, message in [
        (operands(4, 12, 32, "cpu"), "outputs in 8s"),
        (operands(4, 16, 24, "cpu"), "inputs in 16s"),
        ((x, Quantised(weight.values[:, :16], weight.scale), bias), "weight must be"),
        ((Quantised(x.values, x.scale[:1]), weight, bias), "x.scale must be"),
        ((x, plain_quantise(torch.ones(16, 32), INT8), bias), "x must be.*int8"),
        ((x, weight, bias.float()), "bias must be.*float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            hopper.linear(*arguments)
    with pytest.raises(UnavailableError, match=r"H100.*cpu"):
        hopper.linear(x, weight, bias)


@gpu
@pytest.mark.parametrize(
    "shape",
    [(1, 8, 16), (127, 688, 256), (129, 256, 688), (257, 2824, 1040), (9001, 13824, 5120), (30577, 5120, 13824)],
    ids=str,
)
@each_format
def test_the_kernels(hopper_gpu, shape, format):
    assert_every_epilogue_is_right(hopper, *shape, hopper_gpu, format)


@gpu
@pytest.mark.parametrize("shape", [(1, 8, 16), (127, 688, 256), (257, 2824, 1040), (9001, 5120, 13824)], ids=str)
def test_the_portable_int8_kernel(shape):
    assert_every_epilogue_is_right(portable, *shape, "cuda", INT8)


@gpu
@pytest.mark.parametrize("gemm", [hopper, portable])
def test_the_largest_int8_sum_does_not_overflow(hopper_gpu, gemm):
    x = Quantised(torch.full((8, 13824), 127, dtype=torch.int8, device="cuda"), torch.ones(8, 1, device="cuda"))
    y = gemm.linear(x, x, torch.zeros(8, dtype=torch.bfloat16, device="cuda"))
    assert relative_error(y, torch.full_like(y, 127**2 * 13824, dtype=torch.float32)) <= BF16_ERROR


@gpu
@pytest.mark.parametrize(("gemm", "format"), [(hopper, FP8), (hopper, INT8), (portable, INT8)])
def test_every_element_is_right_and_repeatable(hopper_gpu, gemm, format):
    """A norm over the whole output would hide one wrong tile."""
    args = operands(10530, 5120, 5120, hopper_gpu, format)
    first = gemm.linear(*args)
    torch.testing.assert_close(first.double(), exact(*args), atol=0.05, rtol=0.02)
    assert all(torch.equal(first, gemm.linear(*args)) for _ in range(20))


@gpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(hopper_gpu, poison):
    x, weight, bias = operands(3, 256, 256, hopper_gpu)
    x.scale[1] = poison
    hidden = dequantised(hopper.linear_gelu(x, weight, bias, output_scale(x, weight, bias)))
    for y in hidden, hopper.linear(x, weight, bias):
        assert y.isfinite().all(dim=1).tolist() == [True, False, True]


@gpu
def test_views_and_a_fresh_thread_give_the_same_bits(hopper_gpu):
    (x, weight, bias), results = operands(200, 256, 256, hopper_gpu), []
    wanted = hopper.linear(x, weight, bias)
    views = Quantised(x.values.T.contiguous().T, x.scale), weight, F.pad(bias, (1, 0))[1:]
    thread = threading.Thread(target=lambda: results.append(hopper.linear(*views)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], wanted)
