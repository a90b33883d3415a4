"""Run by the Dockerfile: installs the locked packages, and with `1` flash-attn and TensorRT, or fails the build."""

import sys

from bootstrap.install import accelerators
from bootstrap.install.environment import SERVING, Environment
from bootstrap.install.pins import ROOT
from bootstrap.install.uv import SetupError

if __name__ == "__main__":
    if sys.argv[1:] not in (["0"], ["1"]):
        sys.exit("The build argument ACCELERATORS must be 0 or 1.")
    environment = Environment(ROOT)
    try:
        with environment.locked():
            environment.install(*SERVING)
            for name in accelerators.DISTRIBUTIONS if sys.argv[1] == "1" else ():
                accelerators.install(environment, name)
                if not accelerators.can_import(environment, name):
                    raise SetupError(f"{name} was installed, and cannot be imported.")
    except SetupError as error:
        sys.exit(f"Error: {error}\n--build-arg ACCELERATORS=0 builds the image without flash-attn and TensorRT.")
    (environment.folder / "sealed").touch()
