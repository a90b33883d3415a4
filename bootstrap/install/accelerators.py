"""flash-attn and TensorRT: the two optional packages whose binaries are on no package index. Standard library only."""

import os
import subprocess
import sys

from bootstrap.install.environment import Environment
from bootstrap.install.pins import constrained_version, locked_pins

DISTRIBUTIONS = {"flash-attn": "flash-attn", "tensorrt": "tensorrt-cu12"}  # the keys are groups of the lock
WHEEL_VARIABLE = "FLASH_ATTN_WHEEL"  # a URL or a path to take in place of the release's wheel


def install(environment: Environment, name: str) -> None:
    # TensorRT's two source packages compile nothing: one is plain Python, and the other fetches NVIDIA's wheel.
    environment.install(name, from_source=name == "tensorrt")
    if name == "flash-attn" and not is_installed(environment, name):
        wheel = os.environ.get(WHEEL_VARIABLE) or flash_attn_url(environment)
        environment.pip("install", "--no-deps", "--no-build", "--reinstall", wheel)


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


def can_import(environment: Environment, name: str) -> bool:
    """All that can be checked with no GPU, as while the image is built."""
    command = [str(environment.python), "-c", f"import {name.replace('-', '_')}"]
    return subprocess.run(command, stdout=sys.stderr).returncode == 0
