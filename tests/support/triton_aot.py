"""Compiles Triton kernels for a GPU that the machine does not have."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# The shared memory of a block, by compute capability, from NVIDIA's tuning guides:
# A100; 3090; 4090 and L40S; H100; B200; 5090.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
# For kernels that are slow to compile: the three that most resemble the others are left to the soak session.
CAPABILITIES = [80, 90, 120, *(pytest.param(each, marks=pytest.mark.soak) for each in (86, 89, 100))]


@contextmanager
def compiled_for(capability):
    """Inside, a launch on CPU tensors only compiles its kernel, and checks that it fits. Yields the kernels."""
    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run, limit = [], JITFunction.run, SHARED_BYTES[capability]

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **{**options, "warmup": True})
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= limit, f"{kernel.name} takes {kernel.metadata.shared} bytes of {limit}"
        kernels.append(kernel)

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=gpu)),
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(shared_memory_per_block_optin=limit)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels
