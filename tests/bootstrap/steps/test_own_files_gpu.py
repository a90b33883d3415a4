"""A DiT in one scaled FP8 file restores and makes a video, in no more RAM than the published layout takes.

Run it with `pytest -s -m 'gpu and soak'`. At full size it takes 60 GB of disk under --basetemp.
"""

import json
import math
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import av
import pytest
import torch

from bootstrap.install.pins import ROOT
from bootstrap.steps.host import RAM
from tests.support.reference import PORTRAIT, SPEECH
from tests.support.repackaged import E4M3, quantise
from tests.support.server import descendants
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.weights import layout
from warmtalk.weights.stand_in import StandIn


def write_scaled_dit(path, name, device):
    """Tensor by tensor, since the whole file would not fit the RAM that a restore takes."""
    tensors, entries = StandIn(name, torch.device(device)).tensors(layout.DIT), {}
    for tensor, shape in tensors.shapes.items():
        if len(shape) == 2 and tensor.startswith("blocks."):
            entries |= {tensor: ("F8_E4M3", shape), tensor.replace(".weight", ".scale_weight"): ("F32", ())}
        else:
            entries[tensor] = "F32", shape
    header, end = {}, 0
    for tensor, (dtype, shape) in entries.items():
        start, end = end, end + math.prod(shape) * (4 if dtype == "F32" else 1)
        header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.shapes:
            value = tensors.read(tensor).float()
            for each in quantise(value, E4M3) if entries[tensor][0] == "F8_E4M3" else [value]:
                file.write(each.cpu().reshape(-1).view(torch.uint8).numpy().data)


def anonymous_bytes(pid):
    """The page cache is left out, since the kernel takes that back as it needs."""
    with suppress(OSError):  # it has just ended
        return sum(1024 * int(kb) for kb in re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return 0


def peak_ram(*arguments):
    peak = 0
    with subprocess.Popen([sys.executable, "-m", "warmtalk", *map(str, arguments)], cwd=ROOT) as command:
        while command.poll() is None:
            peak = max(peak, sum(map(anonymous_bytes, descendants(command.pid))))
            time.sleep(0.1)
    assert command.returncode == 0
    return peak


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flag", "name", "device"),
    [("--tiny", "tiny", "cpu"), pytest.param("--stand-in", "published", "cuda", marks=pytest.mark.gpu)],
)
def test_one_scaled_file_restores_and_makes_a_video(tmp_path, flag, name, device):
    models, workspace, video = tmp_path / "models", tmp_path / "workspace", tmp_path / "video.mp4"
    flags = [flag, "--weights", models, "--workspace", workspace, "--backend", "int8"]
    try:
        write_scaled_dit(models / "diffusion_models/wan.safetensors", name, device)
        torch.cuda.empty_cache()
        peaks = {step: peak_ram("restore", "--only", step, *flags) for step in ("weights", "calibrate", "prove")}
        peaks["generate"] = peak_ram("generate", PORTRAIT, SPEECH, "-o", video, *flags)
        assert not list(workspace.rglob(Path(layout.DIT).name))
    finally:
        for folder in (models, workspace):
            shutil.rmtree(folder, ignore_errors=True)
    print("Peak RAM:", ", ".join(f"{step} {peak / 1e9:.1f} GB" for step, peak in peaks.items()))
    assert 0 < max(peaks.values()) <= RAM, "which is what the host step requires for the published layout"
    assert read_provenance(video)["model"]["own_files"].keys() == {"dit"}
    with av.open(video) as container:
        assert len(list(container.decode(video=0))) == 37
