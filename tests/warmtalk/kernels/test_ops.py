"""Each fused op equals its plain function, and compiles for each GPU from the A100 on."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch

from tests.support.reference import CPU, relative_error
from tests.support.triton_aot import SHARED_BYTES, compiled_for
from warmtalk import UnavailableError
from warmtalk.config.runtime import Variant
from warmtalk.kernels import ops
from warmtalk.kernels.formats import FP8, INT8
from warmtalk.kernels.fused import int8_rows
from warmtalk.kernels.ops import COMPILED, HOPPER, PLAIN, as_tensors, check, sample_calls
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.select import select_kernels
from warmtalk.system.machine import FIRST_WITH_FP8

BOTH = (FP8, INT8)


def test_the_sample_calls_cover_every_op():
    assert {name for name, _ in sample_calls(256, 688, 2, CPU, BOTH)} == set(COMPILED._fields)


@cache
def full_width_calls(formats):
    return sample_calls(5120, 13824, 2, CPU, formats)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_triton_op_compiles_and_fits(capability, monkeypatch):
    """test_cuda_sources.py compiles the passes to INT8, and PyTorch has the FP8 product."""
    monkeypatch.setattr(int8_rows, "_launch", lambda *_: None)
    formats = BOTH if divmod(capability, 10) >= FIRST_WITH_FP8 else (INT8,)
    with compiled_for(capability) as kernels:
        for name, arguments in full_width_calls(formats):
            getattr(COMPILED, name)(*arguments)
    triton_kernels = {"_int8_gemm", "_add", "_layer_norm", "_apply_rope", "_cross_attention", "_fold", "_audio_softmax"}
    assert {kernel.name for kernel in kernels} >= triton_kernels
    assert all(".s8.s8" in each.asm["ptx"] or "kind::i8" in each.asm["ptx"] for each in kernels if "gemm" in each.name)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "ffn_width", "tokens"), [(5120, 13824, 333), (256, 688, 72), (384, 1168, 3)])
def test_every_op_equals_its_plain_function(width, ffn_width, tokens):
    ops.check_gemm(torch.device("cuda"))
    for name, arguments in sample_calls(width, ffn_width, tokens, torch.device("cuda"), BOTH):
        fused, plain = (getattr(fused_ops, name)(*arguments) for fused_ops in (COMPILED, PLAIN))
        # A rounding or two of bf16. These two plain functions round to bf16 at another point than the kernels do,
        # which tips some roundings to FP8.
        tips = name in ("cross_attention", "linear_gelu") and isinstance(fused, tuple)
        for actual, expected in zip(as_tensors(fused), as_tensors(plain), strict=True):
            assert actual.shape == expected.shape and actual.dtype == expected.dtype, name
            assert relative_error(actual, expected) < (ops.MAX_ERROR if tips else 6e-3), name


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "ffn_width"), [(5120, 13824), (256, 688)])
def test_a_hopper_gpu_gets_its_own_kernels(hopper_gpu, width, ffn_width):
    checks = DeviceChecks(torch.device(hopper_gpu), Mock(config=lambda _: {"dim": width, "ffn_dim": ffn_width}))
    assert select_kernels(Variant("int8", "hopper", True), ["int8", "fp8"], checks) == "hopper"


@pytest.mark.gpu
def test_a_wrong_hopper_kernel_is_replaced_out_loud(hopper_gpu, monkeypatch, caplog):
    monkeypatch.setattr(ops, "HOPPER", HOPPER._replace(linear=lambda x, weight, bias: HOPPER.linear(x, weight, -bias)))
    checks = DeviceChecks(torch.device(hopper_gpu), Mock(config=lambda _: {"dim": 256, "ffn_dim": 688}))
    assert select_kernels(Variant("int8", "hopper", True), ["int8", "fp8"], checks) == "portable"
    assert "linear is" in caplog.text and "Falling back to the portable GEMM" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", BOTH, ids=["fp8", "int8"])
def test_quantising_hides_no_value_that_is_not_finite(poison, format):
    x = torch.ones(2, 5120, dtype=torch.bfloat16, device="cuda")
    x[1, 77] = poison
    dequantised, _ = as_tensors(COMPILED.quantise(x, format))
    assert dequantised[0].isfinite().all() and not dequantised[1].isfinite().all()


@pytest.mark.parametrize(
    ("wrong", "reason"), [(lambda x, update, gate: x + update, "add is .* off"), (None, "add cannot run")]
)
def test_the_check_names_an_op_that_is_wrong_or_fails(monkeypatch, wrong, reason):
    monkeypatch.setattr("warmtalk.kernels.ops.COMPILED", PLAIN._replace(add=wrong))
    with pytest.raises(UnavailableError, match=reason):
        check(CPU, 256, 688)
