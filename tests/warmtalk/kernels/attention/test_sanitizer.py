"""compute-sanitizer on the attention kernels. As a script, this file is what it watches."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from bootstrap.install.pins import ROOT
from tests.warmtalk.kernels.attention.test_hopper import SAME, error, hopper_gpu, inputs, random_norm_rope  # noqa: F401
from warmtalk.kernels.attention import hopper


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_gpu")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "synccheck", "racecheck"])
def test_it_finds_nothing(tool):
    # cuda.bindings asks the driver for functions that it may lack, which would count as errors.
    command = ["compute-sanitizer", f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a read past a tensor lands in the pool
    ran = subprocess.run([*command, sys.executable, "-m", __name__], cwd=ROOT, env=environment, capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()


if __name__ == "__main__":
    for tokens, heads in (1, 1), (63, 2), (129, 3), (769, 1), (1200, 1):  # the last two go round the ring of stages
        qkv, norm_rope = inputs(tokens, heads), random_norm_rope(tokens, heads)
        out = hopper.attend(*torch.stack(qkv).cuda(), hopper.NormRope(*(x.cuda() for x in norm_rope)))
        assert error(out.cpu(), hopper.simulate(*qkv, norm_rope)) <= SAME
