"""Each fused op equals its plain function, and compiles for each GPU with FP8."""

from unittest.mock import Mock

import pytest
import torch

from tests.support.reference import CPU, relative_error
from tests.support.triton_aot import SHARED_BYTES, compiled_for
from warmtalk import UnavailableError
from warmtalk.config.runtime import Variant
from warmtalk.kernels import ops
from warmtalk.kernels.ops import COMPILED, HOPPER, PLAIN, as_tensors, check, sample_calls
from warmtalk.runtime.device import DeviceChecks
from warmtalk.runtime.select import select_kernels


@pytest.fixture(scope="module")
def calls():
    return sample_calls(5120, 13824, 2, CPU)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_triton_op_compiles_and_fits(calls, capability):
    assert {name for name, _ in calls} == set(COMPILED._fields)
    calls = [(name, arguments) for name, arguments in calls if getattr(COMPILED, name) is not getattr(PLAIN, name)]
    with compiled_for(capability) as kernels:
        for name, arguments in calls:
            getattr(COMPILED, name)(*arguments)
    assert len(kernels) == len(calls)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "ffn_width", "tokens"), [(5120, 13824, 333), (256, 688, 72)])
def test_every_op_equals_its_plain_function(width, ffn_width, tokens):
    ops.check_gemm(torch.device("cuda"))
    for name, arguments in sample_calls(width, ffn_width, tokens, torch.device("cuda")):
        fused, plain = (getattr(fused_ops, name)(*arguments) for fused_ops in (COMPILED, PLAIN))
        # A rounding or two of bf16. The plain cross-attention rounds to bf16 first, which tips some roundings to FP8.
        limit = ops.MAX_ERROR if name == "cross_attention" and isinstance(fused, tuple) else 6e-3
        for actual, expected in zip(as_tensors(fused), as_tensors(plain), strict=True):
            assert actual.shape == expected.shape and actual.dtype == expected.dtype, name
            assert relative_error(actual, expected) < limit, name


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "ffn_width"), [(5120, 13824), (256, 688)])
def test_a_hopper_gpu_gets_its_own_kernels(hopper_gpu, width, ffn_width):
    checks = DeviceChecks(torch.device(hopper_gpu), Mock(config=lambda _: {"dim": width, "ffn_dim": ffn_width}))
    assert select_kernels(Variant("fp8", "hopper", True), checks) == "hopper"


@pytest.mark.gpu
def test_a_wrong_hopper_kernel_is_replaced_out_loud(hopper_gpu, monkeypatch, caplog):
    monkeypatch.setattr(ops, "HOPPER", HOPPER._replace(linear=lambda x, weight, bias: HOPPER.linear(x, weight, -bias)))
    checks = DeviceChecks(torch.device(hopper_gpu), Mock(config=lambda _: {"dim": 256, "ffn_dim": 688}))
    assert select_kernels(Variant("fp8", "hopper", True), checks) == "portable"
    assert "linear is" in caplog.text and "Falling back to PyTorch's GEMM" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_quantising_hides_no_value_that_is_not_finite(poison):
    x = torch.ones(2, 5120, dtype=torch.bfloat16, device="cuda")
    x[1, 77] = poison
    dequantised, _ = as_tensors(COMPILED.quantise(x))
    assert dequantised[0].isfinite().all() and not dequantised[1].isfinite().all()


@pytest.mark.parametrize(
    ("wrong", "reason"), [(lambda x, update, gate: x + update, "add is .* off"), (None, "add cannot run")]
)
def test_the_check_names_an_op_that_is_wrong_or_fails(monkeypatch, wrong, reason):
    monkeypatch.setattr("warmtalk.kernels.ops.COMPILED", PLAIN._replace(add=wrong))
    with pytest.raises(UnavailableError, match=reason):
        check(CPU, 256, 688)
