"""`python3 -m bootstrap` and the image's installer, before any package is there."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from bootstrap.install.environment import Environment
from bootstrap.install.pins import ROOT
from tests.support.restore import fake_nvidia_smi

PYTHON = os.path.realpath(sys.executable)


@pytest.fixture
def checkout(tmp_path):
    for package in ("bootstrap", "warmtalk"):
        shutil.copytree(ROOT / package, tmp_path / "checkout" / package)
    shutil.copy(ROOT / "pip-freeze.txt", tmp_path / "checkout")
    return tmp_path / "checkout"


def bare_python(folder, *arguments, **variables):
    """Sees only the standard library and `folder`."""
    command = [PYTHON, "-S", "-E", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["up"], "add --tiny"),
        (["install", "gpu"], "'gpu' is not one"),
        (["restore", "--tiny", "--from", "gone.tar"], "gone.tar does not exist"),
        (["up", "--tiny", "--from=gone.tar"], "gone.tar does not exist"),
    ],
)
def test_it_needs_no_package_and_refuses_before_it_installs(checkout, tmp_path, monkeypatch, arguments, expected):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, "No devices were found", 6)
    (checkout / "full.yaml").write_text("# not tiny\nbackend: fp8\n")
    result = bare_python(checkout, "-m", "bootstrap", *arguments, WARMTALK_PROFILE="full.yaml")
    assert (result.returncode, expected in result.stderr, (checkout / ".venv").exists()) == (1, True, False)


def test_the_images_package_layer_copies_all_that_its_installer_imports(tmp_path):
    layer = (ROOT / "Dockerfile").read_text().partition("RUN python3 -m bootstrap.install.image")[0]
    for line in re.findall(r"^COPY (.*)", layer, re.MULTILINE):
        *patterns, target = line.split()
        (tmp_path / target).mkdir(parents=True, exist_ok=True)
        for pattern in patterns:
            assert [shutil.copy(path, tmp_path / target) for path in ROOT.glob(pattern)], pattern
    result = bare_python(tmp_path, "-m", "bootstrap.install.image", "2")
    assert result.stderr == "The build argument ACCELERATORS must be 0 or 1.\n"


def test_the_lock_and_the_list_of_steps_need_no_package():
    assert bare_python(ROOT, "-c", "import bootstrap.install.lock, bootstrap.restore").stderr == ""


@pytest.fixture
def launch_as(checkout, tmp_path):
    """Starts the launcher as if on another Python, with downloads off, and with only `tmp_path/bin` on the PATH."""
    if not Environment(ROOT).is_running():
        pytest.skip("needs the uv of the project's own environment")
    uv = Environment(ROOT).uv()
    (checkout / ".venv").mkdir()
    (checkout / ".venv" / uv.name).symlink_to(uv)
    (tmp_path / "bin").mkdir()
    offline = {"UV_PYTHON_DOWNLOADS": "never", "UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}
    offline |= {"PATH": str(tmp_path / "bin"), "UV_PYTHON_INSTALL_DIR": str(tmp_path / "managed")}

    def launch_as(version):
        code = f"import runpy, sys; sys.version_info = {version}; runpy.run_path('bootstrap/__main__.py')"
        return bare_python(checkout, "-c", code, "--help", **offline)

    return launch_as


@pytest.mark.parametrize("version", [(3, 10), (3, 13)])
@pytest.mark.parametrize("name", [f"python3.{sys.version_info.minor}", "python"])  # only uv tries the second
def test_an_unsupported_python_hands_over_to_a_supported_one(launch_as, tmp_path, version, name):
    (tmp_path / "bin" / name).symlink_to(PYTHON)
    result = launch_as(version)
    assert (result.returncode, result.stdout.startswith("usage: python3 -m bootstrap")) == (0, True), result.stderr


@pytest.mark.parametrize(("version", "advice"), [((3, 10), "uv could not fetch Python 3.12"), ((3, 6), "install one")])
def test_with_no_supported_python_the_error_names_the_versions(launch_as, version, advice):
    result = launch_as(version)
    assert result.returncode == 1
    assert f"needs Python 3.11 or 3.12, and this is 3.{version[1]}" in result.stderr
    assert advice in result.stderr
