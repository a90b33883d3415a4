"""Rotated INT8 leaves a product unchanged but for rounding, and rounds it less than FP8 does."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.reference import relative_error
from warmtalk.kernels.formats import FP8, INT8, hadamard_rotate, plain_quantise
from warmtalk.kernels.gemm.plain import emulated_linear


@pytest.mark.parametrize("width", [128, 688, 5120])
def test_the_rotation_keeps_products_and_undoes_itself(width):
    x, weight = torch.randn(2, 9, width, generator=torch.Generator().manual_seed(0))
    assert relative_error(hadamard_rotate(x) @ hadamard_rotate(weight).T, x @ weight.T) < 1e-5
    assert relative_error(hadamard_rotate(hadamard_rotate(x))[:, :width], x) < 1e-5


def test_the_rotation_spreads_one_channel_evenly_and_gathers_no_mean():
    torch.testing.assert_close(hadamard_rotate(torch.eye(128)).abs(), torch.full((128, 128), 128**-0.5))
    assert hadamard_rotate(torch.ones(128)).abs().max() < 1.5


@pytest.mark.parametrize("kind", ["normal", "gelu", "outliers"])
def test_int8_has_less_than_half_of_fp8s_error(kind):
    x, weight = torch.randn(2, 64, 1024, generator=torch.Generator().manual_seed(0))
    if kind == "gelu":
        x = F.gelu(x)
    if kind == "outliers":
        x[:, 7::256] *= 100
    int8, fp8 = (
        relative_error(
            emulated_linear(plain_quantise(x, it), plain_quantise(weight, it), torch.zeros(64)), x @ weight.T
        )
        for it in (INT8, FP8)
    )
    assert int8 < 0.014 and int8 < fp8 / 2


def test_a_row_of_zeros_stays_zero():
    values, scale = plain_quantise(torch.zeros(1, 128), INT8)
    assert not (values * scale).any()
