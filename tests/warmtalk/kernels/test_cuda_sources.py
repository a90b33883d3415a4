"""What can be known of the CUDA kernels with no GPU."""

import re

import pytest

from warmtalk.kernels import jit
from warmtalk.kernels.attention import hopper as attention
from warmtalk.kernels.fused import hopper_cross_attention as cross
from warmtalk.kernels.gemm import hopper as gemm
from warmtalk.kernels.vae import hopper_convolution as convolution


@pytest.mark.parametrize("source", sorted(jit.HEADERS.rglob("*.cu")), ids=lambda path: path.stem)
def test_compiles_with_no_spill_and_no_warning(source):
    """ptxas only remarks on a spill, a serialised wgmma or an ignored setmaxnreg, and each costs much of the speed."""
    cubin, remarks = jit.compile_source(source, (*jit.OPTIONS, "--ptxas-options=--verbose"))
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", remarks)) == {"0"}
    assert not re.search(r"warning|C75\d\d", remarks)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        (attention, attention.ATTEND_SOURCE),
        (gemm, gemm.SOURCE),
        (cross, cross.SOURCE),
        (convolution, convolution.SOURCE),
    ],
    ids=["attention", "gemm", "cross-attention", "convolution"],
)
def test_python_and_cuda_agree_on_sizes(module, source):
    text = "".join(path.read_text() for path in source.parent.glob("*.cu*"))
    asserted = {name: int(size) for size, name in re.findall(r'== (\d+), "(\w+) in \w+\.py"', text)}
    assert len(asserted) >= 4
    assert asserted == {name: getattr(module, name) for name in asserted}
