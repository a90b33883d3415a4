"""flash-attn and TensorRT: the two optional packages whose binaries are on no package index. Standard library only.

Each is trusted only after a real call in a subprocess: `python -m bootstrap.install.accelerators NAME`.
"""

import os
import subprocess
import sys

from bootstrap.install.environment import Environment
from bootstrap.install.pins import constrained_version, locked_pins

DISTRIBUTIONS = {"flash-attn": "flash-attn", "tensorrt": "tensorrt-cu12"}  # the keys are groups of the lock
WHEEL_VARIABLE = "FLASH_ATTN_WHEEL"  # a URL or a path to take in place of the release's wheel


def install(environment: Environment, name: str) -> None:
    if name == "tensorrt":
        # Its two source packages compile nothing: one is plain Python, and the other fetches NVIDIA's wheel.
        return environment.install(name, from_source=True)
    environment.install(name)
    if not is_installed(environment, name):
        wheel = os.environ.get(WHEEL_VARIABLE) or flash_attn_url(environment)
        environment.pip("install", "--no-deps", "--no-build", "--reinstall", wheel)
    return None


def is_installed(environment: Environment, name: str) -> bool:
    version = (environment.version(DISTRIBUTIONS[name]) or "").partition("+")[0]
    return version == constrained_version(environment.root, DISTRIBUTIONS[name]) and not environment.drift(name)


def flash_attn_url(environment: Environment) -> str:
    """The release's wheel for the locked torch. Its source package would fetch the same, and compile if that failed."""
    version = constrained_version(environment.root, "flash-attn")
    pinned = {pin.name: pin.version.split(".") for pin in locked_pins(environment.root, "base")}
    build = f"cu{pinned['nvidia-cuda-runtime-cu12'][0]}torch{'.'.join(pinned['torch'][:2])}cxx11abiTRUE"
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    release = f"https://github.com/Dao-AILab/flash-attention/releases/download/v{version}"
    return f"{release}/flash_attn-{version}+{build}-{python}-{python}-linux_x86_64.whl"


def imports(environment: Environment, name: str) -> bool:
    """All that can be asked with no GPU, as while the image is built."""
    return (
        subprocess.run([environment.python, "-c", f"import {name.replace('-', '_')}"], stdout=sys.stderr).returncode
        == 0
    )


def _call_flash_attn() -> None:
    import torch
    from flash_attn import flash_attn_func

    q, k, v = torch.randn(3, 1, 256, 4, 128, device="cuda", dtype=torch.bfloat16)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q, k, v)))
    if not torch.allclose(flash_attn_func(q, k, v).transpose(1, 2).float(), expected, atol=0.02):
        sys.exit("its attention differs from PyTorch's")


def _call_tensorrt() -> None:
    import tensorrt as trt
    import torch

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    output = network.add_activation(network.add_input("x", trt.float32, (64,)), trt.ActivationType.RELU).get_output(0)
    network.mark_output(output)
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        sys.exit("it could not build a one-layer engine")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    x, y = torch.randn(64, device="cuda"), torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    if not engine.create_execution_context().execute_v2([x.data_ptr(), y.data_ptr()]) or not y.equal(x.relu()):
        sys.exit("its one-layer engine gave the wrong answer")


if __name__ == "__main__":
    {"flash-attn": _call_flash_attn, "tensorrt": _call_tensorrt}[sys.argv[1]]()
