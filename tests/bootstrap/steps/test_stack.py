"""The `stack` step, with the real uv, in a checkout whose lock names small packages on a loopback index."""

import hashlib
import json
import shutil
import subprocess
import sys
import sysconfig
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler
from importlib.util import find_spec

import pytest

from bootstrap.install import accelerators
from bootstrap.install.environment import Environment
from bootstrap.install.pins import ROOT, as_requirements, locked_pins
from bootstrap.steps import stack
from tests.support.loopback import local_server
from tests.support.restore import H100, context_of, fake_nvidia_smi, run_step, snapshot
from warmtalk.config.profile import Profile

ANYTHING = "from unittest.mock import MagicMock as M\nrandn = lambda *_, **__: [M()] * 3\n__getattr__ = lambda _: M()"
FLASH_ATTN = {
    "working": ANYTHING,
    "crashes": "import os\nflash_attn_func = lambda *_: os.abort()",
    "wrong ABI": "raise ImportError('undefined symbol: _ZN3c105Error')",
}
STEP = """
import json, sys
from bootstrap.restore.runner import restore
from warmtalk.config.profile import Profile
(state,) = restore(Profile(tiny=True, backend=sys.argv[1]), only="stack", check="--check" in sys.argv)
print(json.dumps([state.status, state.detail]))
"""


def write_wheel(folder, name, version, files):
    stem = f"{name.replace('-', '_')}-{version}"
    info = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
    info["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files = files | {f"{stem}.dist-info/{path}": text for path, text in info.items()}
    record = "".join(f"{path},,{len(text)}\n" for path, text in files.items()) + f"{stem}.dist-info/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {f"{stem}.dist-info/RECORD": record}).items():
            wheel.writestr(path, text)
    return folder / f"{stem}-py3-none-any.whl"


class Index(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Checkout:
    def __init__(self, folder, uv):
        self.root, self.index = folder / "checkout", folder / "index"
        for package in ("bootstrap", "warmtalk"):
            shutil.copytree(ROOT / package, self.root / package)
        sections = {
            "base": self.pin("torch", "2.8.0", {"torch/__init__.py": ANYTHING, "torch/libtorch.so": "cuda"})
            + self.pin("nvidia-cudnn-cu12", "9.10", {"nvidia/libcudnn.so.9": "for CUDA 12"}),
            "tensorrt": self.pin("tensorrt-cu12", "10.16", {"tensorrt.py": "raise ImportError('no libnvinfer')"}),
            "setup": as_requirements(locked_pins(ROOT, "setup")),
        }
        (self.root / "pip-freeze.txt").write_text("".join(f"# Needed by: {k}\n{v}" for k, v in sections.items()))
        (self.root / "constraints.txt").write_text("torch==2.8.0\nflash-attn==2.8.3\ntensorrt-cu12==10.16\n")
        self.environment = Environment(self.root)
        with self.environment.locked():
            (self.environment.folder / uv.name).symlink_to(uv)
        (self.packages,) = self.root.glob(".venv/lib/*/site-packages")
        (self.packages / "for-the-runner.pth").write_text(sysconfig.get_path("purelib"))  # pydantic and its like

    def pin(self, name, version, files):
        sha256 = hashlib.sha256(write_wheel(self.index / name, name, version, files).read_bytes()).hexdigest()
        return f"{name}=={version} \\\n    --hash=sha256:{sha256}\n"

    def start(self, backend="fp8", *flags):
        command = [self.environment.python, "-B", "-c", STEP, backend, *flags]
        return subprocess.Popen(command, cwd=self.root, stdout=subprocess.PIPE)

    def stack(self, *arguments):
        return json.loads(self.start(*arguments).communicate()[0])

    def install_by_hand(self, *wheel):
        self.environment.pip("install", write_wheel(self.index / "other", *wheel))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    if not Environment(ROOT).is_running():
        pytest.skip("needs the uv of the project's own environment")
    checkout = Checkout(tmp_path, Environment(ROOT).uv())
    checkout.handler = type("Handler", (Index,), {})
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, "No devices were found", 6)
    with local_server(partial(checkout.handler, directory=checkout.index)) as address:
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        monkeypatch.setenv("UV_DEFAULT_INDEX", address)
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("FLASH_ATTN_WHEEL", f"{address}/release/flash_attn-2.8.3+cu12-py3-none-any.whl")
        yield checkout


def test_it_installs_the_lock_and_then_changes_nothing(checkout):
    before = snapshot(checkout.root)
    assert checkout.stack("auto", "--check") == ["needed", "torch is missing; nvidia-cudnn-cu12 is missing"]
    assert snapshot(checkout.root) == before
    assert checkout.stack("auto")[0] == "done"
    assert checkout.environment.version("tensorrt-cu12") is None  # there is no GPU
    before = snapshot(checkout.root)
    assert (checkout.stack("auto")[0], snapshot(checkout.root)) == ("ok", before)


@pytest.mark.parametrize(
    ("wheel", "expected"),
    [
        (("torch", "2.8.0+cpu", {"torch/libtorch.so": "none"}), "torch is 2.8.0+cpu, not 2.8.0"),
        (
            ("nvidia-cudnn-cu13", "9.19", {"nvidia/libcudnn.so.9": "13"}),
            "nvidia-cudnn-cu12 has a missing or overwritten libcudnn.so.9",
        ),
    ],
)
def test_it_repairs_a_swapped_library_and_leaves_other_packages(checkout, wheel, expected):
    checkout.stack()
    checkout.install_by_hand("mine", "1", {"mine.py": ""})
    checkout.install_by_hand(*wheel)
    assert checkout.stack("fp8", "--check") == ["needed", expected]
    assert checkout.stack()[0] == "done"
    assert (checkout.packages / "torch/libtorch.so").read_text() == "cuda"
    assert (checkout.packages / "nvidia/libcudnn.so.9").read_text() == "for CUDA 12"
    assert (checkout.packages / "mine.py").exists()


def test_it_repairs_a_library_overwritten_in_place_through_a_link_to_uvs_cache(checkout, monkeypatch):
    monkeypatch.setenv("UV_LINK_MODE", "hardlink")
    checkout.stack()
    (checkout.packages / "torch/libtorch.so").write_text("overwritten")
    assert checkout.stack()[0] == "done"
    assert (checkout.packages / "torch/libtorch.so").read_text() == "cuda"


def test_a_wheel_with_another_hash_is_refused(checkout):
    write_wheel(checkout.index / "torch", "torch", "2.8.0", {"torch/__init__.py": "something else"})
    status, detail = checkout.stack()
    assert (status, "Hash mismatch" in detail, checkout.environment.version("torch")) == ("failed", True, None)


def test_what_a_killed_install_left_is_not_trusted(checkout):
    asked, killed = threading.Event(), threading.Event()

    def delayed(request):
        asked.set()
        killed.wait(60)
        Index.do_GET(request)

    checkout.handler.do_GET = delayed
    with checkout.start() as process:
        assert asked.wait(60)
        process.kill()
    killed.set()
    with checkout.environment.locked():  # which waits for the uv that was left running
        (checkout.packages / "torch/__init__.py").unlink(missing_ok=True)  # as if that had been killed too
    assert checkout.stack()[0] == "done"
    assert (checkout.packages / "torch/__init__.py").exists()


@pytest.mark.parametrize(
    ("release", "expected", "stays"),
    [
        ("working", "flash-attn works", True),
        ("crashes", "without flash-attn (a trial call failed: it was killed by SIGABRT", True),
        ("wrong ABI", "undefined symbol", False),
        (None, "404", False),
    ],
)
def test_with_a_gpu_flash_attn_is_trusted_only_after_a_call(checkout, tmp_path, monkeypatch, release, expected, stays):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch)
    if release:
        write_wheel(checkout.index / "release", "flash-attn", "2.8.3+cu12", {"flash_attn.py": FLASH_ATTN[release]})
    status, detail = checkout.stack()
    assert (status, expected in detail) == ("done", True), detail
    assert (checkout.packages / "flash_attn.py").exists() == stays
    assert checkout.environment.version("tensorrt-cu12") is None  # the fp8 backend has no use for it
    assert checkout.stack("auto") == ["ok", detail]  # nor has auto


def test_a_tensorrt_that_does_not_work_stops_nothing(checkout, tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch)
    status, detail = checkout.stack("tensorrt")
    assert (status, "without tensorrt (a trial call failed: ImportError: no libnvinfer" in detail) == ("done", True)


def test_tensorrt_is_not_installed_for_a_driver_that_is_too_old(checkout, tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path / "bin", monkeypatch, H100.replace("580.95.05", "530.30.02"))
    status, detail = checkout.stack("tensorrt")
    assert (status, "without tensorrt (it needs NVIDIA driver 535" in detail) == ("done", True), detail
    assert checkout.environment.version("tensorrt-cu12") is None
    assert "driver 535" in stack.rejected(context_of(Profile(workspace=tmp_path)))["tensorrt"]


def test_an_image_is_built_whole_or_not_at_all_and_then_never_changes(checkout, tmp_path, monkeypatch):
    def build(accelerators):
        command = [sys.executable, "-m", "bootstrap.install.image", accelerators]
        return subprocess.run(command, cwd=checkout.root, capture_output=True, text=True)

    failed = build("1")
    assert (failed.returncode, "ACCELERATORS=0" in failed.stderr) == (1, True)
    assert build("0").returncode == 0
    fake_nvidia_smi(tmp_path / "bin", monkeypatch)
    (checkout.packages / "nvidia/libcudnn.so.9").rename(tmp_path / "aside")
    assert checkout.stack()[0] == "failed"
    (tmp_path / "aside").rename(checkout.packages / "nvidia/libcudnn.so.9")
    before = snapshot(checkout.packages)
    assert "the image was built without it" in checkout.stack()[1]
    assert snapshot(checkout.packages) == before


def test_the_optional_packages_are_installed_beside_a_download_only(tmp_path, monkeypatch):
    if not Environment(ROOT).is_running():
        pytest.skip("needs the project's own environment")
    fake_nvidia_smi(tmp_path / "bin", monkeypatch)
    assert stack.check(context_of(Profile(workspace=tmp_path))).overlaps_next
    assert not stack.check(context_of(Profile(workspace=tmp_path, stand_in=True))).overlaps_next


def test_someone_elses_environment_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    state, _ = run_step("stack", Profile(workspace=tmp_path, tiny=True))
    assert (state.status, "not the .venv of a checkout" in state.detail) == ("skipped", True)


def test_the_flash_attn_wheel_is_the_one_for_the_locked_torch():
    python = f"cp3{sys.version_info.minor}"
    assert accelerators.flash_attn_url(Environment(ROOT)).endswith(
        f"/v2.8.3.post1/flash_attn-2.8.3.post1+cu12torch2.8cxx11abiTRUE-{python}-{python}-linux_x86_64.whl"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", accelerators.DISTRIBUTIONS)
def test_the_trial_calls_pass_on_the_real_packages(name):
    if not find_spec(name.replace("-", "_")):
        pytest.skip(f"needs {name}")
    assert stack.trial_call(name) is None
