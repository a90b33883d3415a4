"""compute-sanitizer on the CUDA and Triton kernels. As a script, this file is what it watches."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from bootstrap.install.pins import ROOT
from tests.warmtalk.kernels.attention.test_hopper import SAME, error, inputs, random_norm_rope
from tests.warmtalk.kernels.fused.test_cross_attention import assert_close_to_exact
from tests.warmtalk.kernels.gemm.test_hopper import assert_every_epilogue_is_right
from tests.warmtalk.kernels.vae.test_kernels import assert_hopper_convolution_is_right, epilogues, operands
from warmtalk.kernels import ops
from warmtalk.kernels.attention import hopper
from warmtalk.kernels.formats import FP8, INT8
from warmtalk.kernels.fused import hopper_cross_attention, rows
from warmtalk.kernels.gemm import hopper as hopper_gemm
from warmtalk.kernels.vae import color, convolution, hopper_convolution
from warmtalk.kernels.vae.epilogue import apply_epilogue


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_gpu")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "synccheck", "racecheck"])
@pytest.mark.parametrize("kernels", ["hopper", "portable"])
def test_it_finds_nothing(tool, kernels):
    # cuda.bindings asks the driver for functions that it may lack, which would count as errors.
    command = ["compute-sanitizer", f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a read past a tensor lands in the pool
    command += [sys.executable, "-m", __name__, kernels]
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()


def on_gpu(kernel):
    """Takes and gives tensors on the CPU, so that the references run there, unwatched."""

    def call(*args):
        out = kernel(*tree_map_only(torch.Tensor, torch.Tensor.cuda, args))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, out)

    return call


def convolve_on_gpu(x, packed, epilogue):
    copies = tree_map_only(torch.Tensor, torch.Tensor.cuda, epilogue)
    hopper_convolution.convolve(x.cuda(), packed.cuda(), copies)
    for each, copy in zip(epilogue, copies, strict=True):
        if each is not None:
            each.copy_(copy)


def run_hopper_kernels():
    for tokens, heads in (1, 1), (63, 2), (129, 3), (769, 1), (1200, 1):  # the last two go round the ring of stages
        qkv, norm_rope = inputs(tokens, heads), random_norm_rope(tokens, heads)
        assert error(on_gpu(hopper.attend)(*qkv, norm_rope), hopper.simulate(*qkv, norm_rope)) <= SAME
    on_gpu(hopper.attend_fused)(*qkv, None, torch.ones(3, 700))
    on_gpu(hopper.attend)(*inputs(5, 133))  # one cluster takes three tasks, and so reuses a buffer of queries

    gemm = SimpleNamespace(**{name: on_gpu(value) for name, value in vars(hopper_gemm).items() if "linear" in name})
    for shape in (1, 8, 16), (300, 688, 272), (9, 67 * 256, 16):  # in the last, one cluster takes two tiles
        for format in FP8, INT8:
            assert_every_epilogue_is_right(gemm, *shape, "cpu", format)
    for shape in (1, 1, 1, 1), (130, 2, 64, 65), (130, 67, 200, 257):  # the last goes round the ring of stages
        assert_close_to_exact(on_gpu(hopper_cross_attention.cross_attention), *shape, "cpu")
    for kind in hopper_convolution.KERNELS:
        assert_hopper_convolution_is_right(convolve_on_gpu, *kind, 32, 1, 9, 17, "cpu")
    assert_hopper_convolution_is_right(convolve_on_gpu, torch.bfloat16, 3, 32, 133, 1, 1, "cpu")  # a block takes two


def run_portable_kernels():
    for name, arguments in ops.sample_calls(384, 1168, 71, torch.device("cpu"), [FP8, INT8]):
        if "linear" not in name or arguments[1].values.dtype == INT8.dtype:  # the FP8 product is PyTorch's
            on_gpu(getattr(ops.COMPILED, name))(*arguments)
    on_gpu(rows.gelu_by)(torch.randn(70, 640).bfloat16(), torch.ones(70, 1))

    for upsample in False, True:
        x, weight = operands(32, 48, upsample, torch.bfloat16)
        y = convolution.convolve_plain(x.float().cpu(), weight.cpu(), upsample).cuda()
        after_convolving, alone = epilogues(y, x.dtype)
        convolution.convolve(x, convolution.pack(weight, upsample).to(x.dtype), after_convolving)
        apply_epilogue(y, alone)
    on_gpu(color.correct_color)(*torch.rand(3, 6, 37, 45).split(5, dim=1), 1)


if __name__ == "__main__":
    {"hopper": run_hopper_kernels, "portable": run_portable_kernels}[sys.argv[1]]()
