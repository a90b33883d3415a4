"""Compiles Triton kernels for the H100 on a machine that has none."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@contextmanager
def compiled_for_hopper():
    """Inside, a launch on CPU tensors compiles its kernel for sm_90a and runs nothing. Yields the kernels compiled."""
    hopper = SimpleNamespace(
        get_current_device=lambda: "sm_90a",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    kernels, run = [], JITFunction.run

    def compile_only(kernel, *args, **options):
        kernels.append(run(kernel, *args, **{**options, "warmup": True}))

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=hopper)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels
