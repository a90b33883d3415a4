"""The built wheel in someone else's project, which has an `app` of its own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import httpx
import pytest

from tests.support.server import PICTURE, ROOT, pixels, speech, until

THEIRS = 'OWNER = "the user"\n'
LAYOUTS = {
    "app/main.py": {"app/main.py": THEIRS, "app/server.py": THEIRS, "app/cli.py": THEIRS},
    "app/__init__.py": {"app/__init__.py": "", "app/main.py": THEIRS},
    "app.py": {"app.py": THEIRS, "bootstrap.py": THEIRS},
}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The bin/ of an environment that has our wheel, and borrows every other package from this one."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(packages)
    # Python reads no .pth files in a folder that is added like this, so the checkout stays off the path.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (entry,) = next(distributions(path=[str(packages)])).entry_points
    script = folder / "bin" / entry.name
    script.write_text(f"#!{folder}/bin/python\nfrom {entry.module} import {entry.attr}\n{entry.attr}()\n")
    script.chmod(0o755)
    return folder / "bin"


@pytest.fixture
def project(layout, scripts, tmp_path, monkeypatch):
    """Their folder, as the working folder and on PYTHONPATH."""
    for name, content in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WARMTALK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(scripts), prepend=os.pathsep)
    for name, value in {"PYTHONPATH": ".", "CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_their_app_stays_theirs(project, layout, scripts):
    theirs = "app" if layout == "app.py" else "app.main"
    program = f"""
import warmtalk
from warmtalk.client import generate_on_server
from warmtalk.speech import Voice, speak
import {theirs}
print({theirs}.OWNER, warmtalk.__file__)
"""
    assert subprocess.check_output(["python", "-c", program], text=True).startswith(f"the user {scripts.parent}")
    assert "generate" in subprocess.check_output(["warmtalk", "--help"], text=True)


@pytest.mark.parametrize("layout", ["app/main.py"])
def test_a_program_written_for_the_first_release(project):
    """It also serves and generates, so the next test can leave this layout out."""
    shutil.copy(Path(__file__).with_name("released_program.py"), "program.py")
    subprocess.run(["python", "program.py", ROOT], check=True)


@pytest.mark.soak
@pytest.mark.parametrize("layout", ["app.py", "app/__init__.py"])
def test_the_library_and_the_commands_work_from_their_folder(project):
    Path("speech.wav").write_bytes(speech(1))
    Path("small.yaml").write_text("{sizes: 32x32, window: 17}")
    flags = ["--tiny", "--profile", "small.yaml"]
    subprocess.run(["warmtalk", "generate", PICTURE, "speech.wav", "-o", "here.mp4", *flags], check=True)

    program = """
import sys, warmtalk
from warmtalk import *
from warmtalk.client import generate_on_server
generate_on_server(sys.argv[1], sys.argv[2], "speech.wav", Settings(), "served.mp4")
"""
    with Path("log").open("w") as log:
        server = subprocess.Popen(["warmtalk", "serve", "--port", "0", *flags], stdout=log, stderr=log)
    try:
        until(lambda: server.poll() is not None or "Ready" in Path("log").read_text(), "the server to be ready")
        url = re.search(r"http://\S+", Path("log").read_text())[0]
        assert httpx.get(url, timeout=400, trust_env=False).is_success
        subprocess.run(["python", "-c", program, url, PICTURE], check=True)
    finally:
        server.terminate()
        server.wait()
        print(Path("log").read_text())
    assert [len(pixels(Path(name).read_bytes())) for name in ("here.mp4", "served.mp4")] == [17, 17]
