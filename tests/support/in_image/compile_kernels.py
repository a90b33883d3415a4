"""Run inside the image: compiles, with no GPU, all that a GPU would make it compile."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.compiler import ASTSource

from warmtalk.kernels import jit
from warmtalk.kernels.attention import hopper


@triton.jit
def double(x, size: tl.constexpr):
    at = x + tl.arange(0, size)
    tl.store(at, tl.load(at) * 2)


source = ASTSource(double, {"x": "*fp32", "size": "constexpr"}, {"size": 128})
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
print("triton", kernel.asm["cubin"][1:4].decode())

# The launcher links against the driver, which the host supplies. An empty library does, as nothing calls it.
driver = Path(tempfile.mkdtemp()) / "libcuda.so.1"
subprocess.run(["gcc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{driver.name}", "-o", driver], check=True)
driver.with_name("libcuda.so").symlink_to(driver)
os.environ["TRITON_LIBCUDA_PATH"] = str(driver.parent)
ctypes.CDLL(str(driver))
sys.setdlopenflags(os.RTLD_LAZY)
print("launcher", callable(CudaLauncher(source, kernel.metadata).launch) and callable(CudaUtils().load_binary))

print("nvrtc", jit.build(hopper.ATTEND_SOURCE)[1:4].decode())
