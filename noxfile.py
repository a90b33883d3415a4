"""Every session but `agents` runs in the one environment that `python3 -m bootstrap test` makes from the lock."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from bootstrap.install.environment import Environment  # noqa: E402
from bootstrap.restore import STEPS  # noqa: E402

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]

PYTHON = str(ROOT / ".venv/bin/python")
WARMTALK = str(ROOT / ".venv/bin/warmtalk")
LOOPBACK_ONLY = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")  # runs the command that follows

# Many tests start a process that imports torch, which takes three times as long if no bytecode may be kept.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def install_extras(session: nox.Session, *extras: str) -> None:
    """Nothing to do under `python3 -m bootstrap test`; it lets a nox from anywhere else work as well."""
    session.run(sys.executable, "-m", "bootstrap", "install", *extras, log=False)


def run_tool(session: nox.Session, *command: str, env: dict[str, str] | None = None) -> None:
    install_extras(session, "test")
    session.run(PYTHON, "-m", *command, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style of all code, and the direction of its imports."""
    run_tool(session, "ruff", "check")
    run_tool(session, "ruff", "format", "--check")
    session.run(str(ROOT / ".venv/bin/lint-imports"))


@nox.session
def types(session: nox.Session) -> None:
    """Check the source's types."""
    run_tool(session, "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on up to four cores. Arguments go to pytest."""
    ensure_program(session, "chromium", package="chromium")
    # On a GPU the tests take turns, as each may want most of its memory.
    workers = 0 if shutil.which("nvidia-smi") else min(4, os.cpu_count() or 1)
    env = {"OMP_NUM_THREADS": "1"} if workers else {}
    run_tool(session, "pytest", f"--numprocesses={workers}", "--dist=loadfile", *session.posargs, env=env)


@nox.session
@nox.parametrize("name", STEPS, ids=STEPS)
def step(session: nox.Session, name: str) -> None:
    """Test one step of the restore."""
    run_tool(session, "pytest", f"tests/bootstrap/steps/test_{name}.py", *session.posargs)


@nox.session
def backup(session: nox.Session) -> None:
    """Test the backup, and restoring from one."""
    run_tool(session, "pytest", "tests/bootstrap/restore/test_backup.py", *session.posargs)


@nox.session
def restore(session: nox.Session) -> None:
    """Restore this machine, checking each step before the next, then try a backup. On a CPU, add `-- --tiny`."""
    install_extras(session)
    for name in STEPS:
        session.run(WARMTALK, "restore", "--only", name, *session.posargs)
        session.run(WARMTALK, "restore", "--only", name, "--check", *session.posargs, silent=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        archive = f"{folder}/backup.tar"
        session.run(WARMTALK, "backup", archive, *session.posargs)
        session.run(WARMTALK, "restore", "--from", archive, "--only", "weights", *session.posargs)
    session.run(WARMTALK, "restore", "--check", *session.posargs)


@nox.session
def lock(session: nox.Session) -> None:
    """Write pip-freeze.txt and VERSIONS.txt. Arguments go to uv, such as `-- --upgrade-package av`."""
    session.run(sys.executable, "-m", "bootstrap.install.lock", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install the committed project afresh: in a clone, from a wheel and from a git URL."""
    run_tool(session, "pytest", "-m", "install", *session.posargs)


@nox.session
def image(session: nox.Session) -> None:
    """Check compose.yaml; lint, build and run the Dockerfile, with docker or buildah. Arguments go to the build."""
    install_extras(session, "test", "image")
    env = {"IMAGE_BUILD_ARGUMENTS": shlex.join(session.posargs)}
    run_tool(
        session, "pytest", "-m", "image", "--capture=no", "--verbose", "tests/bootstrap/install/test_image.py", env=env
    )


@nox.session
def soak(session: nox.Session) -> None:
    """Run the long tests."""
    ensure_program(session, "chromium", package="chromium")
    ensure_program(session, "ip", package="iproute2")
    run_tool(session, "pytest", "-m", "soak", *session.posargs)


@nox.session
def ray(session: nox.Session) -> None:
    """Run the tests that start Ray, in a network namespace that has only loopback. Needs root."""
    install_extras(session, "test", "ray")
    ensure_program(session, "ip", package="iproute2")
    with tempfile.TemporaryDirectory() as home:
        # Left to itself, Ray asks cloud metadata services where it is, and a public DNS address who it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        env = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"OMP_NUM_THREADS": "1"}
        session.run(*LOOPBACK_ONLY, PYTHON, "-m", "pytest", "-m", "ray", *session.posargs, env=env)


@nox.session
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def agents(session: nox.Session, source: str) -> None:
    """Test warmtalk-agents beside LiveKit and Pipecat, which conflict with the lock, with only loopback. Needs root."""
    install_extras(session)
    ensure_program(session, "chromium", package="chromium")
    ensure_program(session, "ip", package="iproute2")
    uv, project = (Environment(ROOT).uv(), "--quiet", "--no-python-downloads"), ROOT / "integrations/agents"
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        url = f"git+{ROOT.as_uri()}#subdirectory=integrations/agents"
        if source == "wheel":
            session.run(*uv, "build", "--wheel", "--python", PYTHON, "--out-dir", ".", project)
            url = next(Path(folder).glob("*.whl")).as_uri()
        session.run(*uv, "venv", "--python", PYTHON)
        packages = (f"warmtalk-agents[livekit,pipecat] @ {url}", "--group", f"{project}/pyproject.toml:test")
        session.run(*uv, "pip", "install", "--python", ".venv/bin/python", *packages)
        session.run(*LOOPBACK_ONLY, ".venv/bin/pytest", project, *session.posargs, env={"WARMTALK_COMMAND": WARMTALK})


def ensure_program(session: nox.Session, program: str, package: str) -> None:
    """Install a Debian package if its program is missing and we may; otherwise warn."""
    if shutil.which(program):
        return
    if os.geteuid() == 0 and shutil.which("apt-get"):
        env = {"DEBIAN_FRONTEND": "noninteractive"}
        session.run("apt-get", "update", env=env, silent=True)
        session.run("apt-get", "install", "--yes", "--no-install-recommends", package, env=env, silent=True)
    else:
        session.warn(f"{program} is not on the PATH, and the tests that use it need it: install {package}.")
