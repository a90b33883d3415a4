"""Run by the Dockerfile: installs the locked packages, and with `1` flash-attn and TensorRT, or fails the build."""

import sys

from bootstrap.install import accelerators
from bootstrap.install.environment import SERVING, Environment
from bootstrap.install.pins import ROOT
from bootstrap.install.uv import SetupError


def install(environment: Environment, with_accelerators: bool) -> None:
    with environment.locked():
        environment.install(*SERVING)
        for name in accelerators.DISTRIBUTIONS if with_accelerators else ():
            accelerators.install(environment, name)
            if not accelerators.can_import(environment, name):
                raise SetupError(f"{name} was installed, and cannot be imported.")
    (environment.folder / "sealed").touch()


if __name__ == "__main__":
    if sys.argv[1:] not in (["0"], ["1"]):
        sys.exit("The build argument ACCELERATORS must be 0 or 1.")
    try:
        install(Environment(ROOT), sys.argv[1] == "1")
    except SetupError as error:
        sys.exit(f"Error: {error}\n--build-arg ACCELERATORS=0 builds the image without flash-attn and TensorRT.")
