"""With nothing but Python: make .venv from the lock, then exec nox or warmtalk. Standard library only."""

import os
import platform
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from bootstrap.install.environment import SERVING, Environment
from bootstrap.install.pins import LOCK, ROOT
from bootstrap.install.uv import SetupError
from warmtalk.system import machine

USAGE = """\
usage: python3 -m bootstrap COMMAND [ARGUMENT]...

Makes .venv from pip-freeze.txt, or repairs it, and then runs the command.

  up [--tiny]         restore, then serve
  restore [--tiny]    check the machine, then fetch and prepare the weights
  backup FILE.tar     save what a restore derived; up and restore take it with --from FILE.tar
  test [-s SESSION]   add the test tools and run nox: by default lint, types and tests
  install [EXTRA]...  only install, with any of these extras: {extras}

Any other command of warmtalk works too, such as generate, doctor or bench.
"""
EXTRAS = ("test", "ray", "tts", "image")


def main(arguments: list[str]) -> NoReturn:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE.format(extras=", ".join(EXTRAS)), end="")
        sys.exit(0 if arguments else 2)
    command, *rest = arguments
    extras = {"test": ["test"], "install": rest}.get(command, [])
    environment = Environment(ROOT)
    try:
        _refuse_early(environment, arguments, extras)
        # These two report on the environment, so they must not repair it first.
        if not ((command == "doctor" or "--check" in rest) and environment.has_project()):
            with environment.locked():
                environment.install(*SERVING, *extras)
                environment.install_project()
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if command == "install":
        sys.exit(0)

    os.environ["PATH"] = f"{environment.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    os.environ["VIRTUAL_ENV"] = str(environment.folder)
    os.environ["XFORMERS_IGNORE_FLASH_VERSION_CHECK"] = "1"
    if command == "test":
        program = ["-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), *rest]
    else:
        program = [str(environment.python.with_name("warmtalk")), *arguments]
    os.execv(environment.python, [str(environment.python), *program])


def _refuse_early(environment: Environment, arguments: list[str], extras: list[str]) -> None:
    """Whatever is bound to fail should do so before gigabytes of packages are fetched."""
    if not (ROOT / LOCK).exists():
        raise SetupError("warmtalk is installed here already, outside a checkout: run `warmtalk` itself.")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SetupError("The lock is for Linux on x86-64. Elsewhere, `pip install .` and run `warmtalk` itself.")
    if unknown := [extra for extra in extras if extra not in EXTRAS]:
        raise SetupError(f"The extras are {', '.join(EXTRAS)}, and {unknown[0]!r} is not one.")
    backup = _backup_argument(arguments)
    if backup and backup != "-" and not os.path.exists(os.path.expanduser(backup)):  # noqa: PTH110, PTH111
        raise SetupError(f"The backup {backup} does not exist.")

    first_restore = arguments[0] in ("up", "restore") and not environment.has_project()
    if first_restore and _surely_needs_gpu(arguments) and (problems := machine.gpu_problems(machine.find_gpu())):
        raise SetupError(" ".join(problems))


def _backup_argument(arguments: list[str]) -> str | None:
    joined = [word.removeprefix("--from=") for word in arguments if word.startswith("--from=")]
    return next((value for flag, value in pairwise(arguments) if flag == "--from"), joined[0] if joined else None)


def _surely_needs_gpu(arguments: list[str]) -> bool:
    """As far as can be told with no parser. In doubtful cases the `host` step checks after the install."""
    options = {argument.partition("=")[0] for argument in arguments}
    if options & {"--tiny", "--profile", "--only", "--check", "--json", "--help"} or os.environ.get("WARMTALK_TINY"):
        return False
    profile = os.environ.get("WARMTALK_PROFILE")
    content = Path(profile).expanduser().read_bytes().replace(b"\0", b"") if profile else b""  # it may be UTF-16
    return not re.search(rb"^[^#]*tiny", content, re.MULTILINE)
