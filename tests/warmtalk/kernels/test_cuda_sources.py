"""What can be known of the CUDA kernels with no GPU."""

import re

import pytest

from tests.support.triton_aot import SHARED_BYTES
from warmtalk.kernels import jit
from warmtalk.kernels.attention import hopper as attention
from warmtalk.kernels.fused import hopper_cross_attention as cross
from warmtalk.kernels.fused import int8_rows
from warmtalk.kernels.gemm import hopper as gemm
from warmtalk.kernels.vae import hopper_convolution as convolution


@pytest.mark.parametrize(
    ("source", "options"),
    [
        *(pytest.param(path, jit.OPTIONS, id=path.stem) for path in sorted(jit.HEADERS.rglob("hopper*.cu"))),
        *(pytest.param(int8_rows.SOURCE, jit.options_for(divmod(sm, 10)), id=f"int8_rows-{sm}") for sm in SHARED_BYTES),
    ],
)
def test_compiles_with_no_spill_and_no_warning(source, options):
    """ptxas only remarks on a spill, a serialised wgmma or an ignored setmaxnreg, and each costs much of the speed."""
    cubin, remarks = jit.compile_source(source, (*options, "--ptxas-options=--verbose"))
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", remarks)) == {"0"}
    assert not re.search(r"warning|C75\d\d", remarks)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        (attention, attention.ATTEND_SOURCE),
        (gemm, gemm.SOURCE),
        (cross, cross.SOURCE),
        (int8_rows, int8_rows.SOURCE),
        (convolution, convolution.SOURCE),
    ],
    ids=["attention", "gemm", "cross-attention", "int8 rows", "convolution"],
)
def test_python_and_cuda_agree_on_sizes(module, source):
    text = "".join(path.read_text() for path in [source, *source.parent.glob("*.cuh")])
    asserted = {name: int(size) for size, name in re.findall(r'== (\d+), "(\w+) in \w+\.py"', text)}
    assert len(asserted) >= 2
    assert asserted == {name: getattr(module, name) for name in asserted}
