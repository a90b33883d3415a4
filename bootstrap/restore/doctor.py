"""What a bug report needs to know about this machine. It changes nothing, and prints no secret."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bootstrap.install.pins import LOCK, ROOT
from bootstrap.restore.runner import restore
from bootstrap.restore.step import Event
from warmtalk.config.profile import Profile
from warmtalk.config.weight_files import NO_FILES
from warmtalk.system import machine
from warmtalk.system.machine import gigabytes
from warmtalk.system.packages import installed_version
from warmtalk.system.process import Child, ChildError, Parent
from warmtalk.weights import manifest

PACKAGES = "triton transformers xformers flash-attn tensorrt-cu12 cuda-bindings huggingface-hub numpy av gradio"
VARIABLES = re.compile(r"WARMTALK_|HF_(ENDPOINT|TOKEN|HUB_OFFLINE)|CUDA_|PYTORCH_|TRITON_|LD_LIBRARY_PATH|LD_PRELOAD")
SECRETS = re.compile(r"TOKEN|KEY|SECRET|PASSWORD")
TORCH_TIMEOUT = 120  # seconds


def examine(profile: Profile, on_event: Callable[[Event], None] = lambda event: None) -> dict[str, Any]:
    """Facts by name, each one line; and under "steps", what `restore --check` finds."""
    gpu = machine.find_gpu()
    free = machine.free_bytes(profile.home)
    defaults = vars(Profile())
    chosen = {name: value for name, value in vars(profile).items() if value != defaults[name]}
    variables = {name: value for name, value in sorted(os.environ.items()) if VARIABLES.match(name)}
    facts = {
        "warmtalk": f"{release()}, in {ROOT}",
        "python": f"{platform.python_version()}, in {sys.prefix}",
        "system": f"{platform.platform()}, {os.cpu_count()} cores, {gigabytes(machine.memory_limit())} of RAM",
        "gpu": f"none: {gpu}" if isinstance(gpu, str) else str(gpu),
        "torch": _describe_torch(),
        "packages": ", ".join(f"{name} {_version(name)}" for name in PACKAGES.split()),
        "programs": ", ".join(f"{name} {shutil.which(name) or 'absent'}" for name in ("gcc", "g++")),
        "workspace": f"{profile.home.resolve()}, {gigabytes(free)} free",
        "profile": " ".join(f"{name}={value}" for name, value in chosen.items()) or "the defaults",
        "variables": " ".join(f"{k}={'(set)' if SECRETS.search(k) else v}" for k, v in variables.items()) or "none",
    }
    tiny = replace(profile, tiny=True, stand_in=False, weights=None, files=NO_FILES)
    if not profile.tiny and tiny.weights_folder.is_dir():
        facts["tiny"] = f"{tiny.home.resolve()} contains a tiny restore, which these steps ignore: --tiny shows it"
    steps = [
        state.as_json() | {"detail": _without_logins(state.detail)}
        for state in restore(profile, check=True, on_event=on_event)
    ]
    return {**{name: _without_logins(fact) for name, fact in facts.items()}, "steps": steps}


def release() -> str:
    """Our version, and in a checkout its commit. A checkout runs as it is, whichever version was installed."""
    if not (ROOT / LOCK).exists():
        return _version("warmtalk")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return version
    commit = subprocess.run(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
    return version if commit.returncode else f"{version} ({commit.stdout.strip()})"


def installed_versions() -> str:
    """What a backup was made with, in the layout of VERSIONS.txt."""
    rows = [("warmtalk", release()), ("Python", platform.python_version()), ("GPU", str(machine.find_gpu()))]
    rows += [(name, _version(name)) for name in ("torch", *PACKAGES.split())]
    rows += dict.fromkeys((file.repository.name, file.repository.commit) for file in manifest.FILES)
    return "".join(f"{name:<40}{version}\n" for name, version in rows)


def _without_logins(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _version(name: str) -> str:
    return installed_version(name) or "absent"


def _describe_torch() -> str:
    """In a child process: a broken torch is just what this may have to report."""
    try:
        with Child(f"{__name__}:_import_torch") as child:
            return next(child.messages(TORCH_TIMEOUT))
    except ChildError as error:
        return f"fails: {error}"


def _import_torch(parent: Parent) -> None:
    import torch

    device = torch.cuda.get_device_name(torch.ones(1, device="cuda").device) if torch.cuda.is_available() else "no GPU"
    parent.send(
        f"{torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, sees {device}"
    )
