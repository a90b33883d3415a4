"""A DiT in one scaled FP8 file restores and makes a video, in no more RAM than the published layout takes.

Run it with `pytest -s -m 'gpu and soak'`, and WARMTALK_EXAMPLES naming the folder with InfiniteTalk's example. At full
size it restores both layouts, in 75 GB under --basetemp. Two variables spare what has been done on this machine
already, and with both it takes 40 GB:
- STAND_INS: the weights folder of a restore with --stand-in, which is only read.
- PUBLISHED_PEAK_GB: that restore's peak, by the measure of `held_bytes`.
"""

import json
import math
import os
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
from tests.support.dubbing import file_from
from tests.support.repackaged import E4M3, quantise
from tests.support.server import descendants
from warmtalk.config.profile import Profile
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.weights import layout
from warmtalk.weights.stand_in import StandIn

MAPPING = re.compile(r"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \S+ *(.*)\n((?:[A-Z].*\n)+)", re.MULTILINE)
NOISE = 1.05  # the peak is sampled, and the processes that compile kernels overlap differently in each run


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


def link_all_but_the_dit(stand_ins, folder):
    for path in stand_ins.rglob("*"):
        if path.is_file() and not path.name.startswith((".", Path(layout.DIT).name.partition(".")[0])):
            link = folder / path.relative_to(stand_ins)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    (folder / layout.STAND_IN_MARKER).unlink(missing_ok=True)  # the restore writes to it
    shutil.copy(stand_ins / layout.STAND_IN_MARKER, folder)


def held_bytes(pid):
    """The heap, pinned memory and other anonymous maps.

    A mapped file's pages are left out: on a disk the kernel takes them back, and on a tmpfs they are the file itself.
    So is the process that writes stand-ins, in whose place a real restore downloads.
    """
    total = 0
    with suppress(OSError):  # it has just ended
        if b"stand_ins:_write" in Path(f"/proc/{pid}/cmdline").read_bytes():
            return 0
        for name, fields in MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text(errors="replace")):
            is_file = re.match(r"/(?!dev/(nvidia|zero))", name) and "(deleted)" not in name
            kilobytes = re.search(rf"^{'Anonymous' if is_file else 'Pss'}: +(\d+)", fields, re.MULTILINE)
            total += 1024 * int(kilobytes[1]) if kilobytes else 0
    return total


def peak_ram(*arguments):
    peak, start = 0, time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "warmtalk", *map(str, arguments)], cwd=ROOT) as command:
        while command.poll() is None:
            peak = max(peak, sum(map(held_bytes, descendants(command.pid))))
            time.sleep(0.25)
    print(f"Peak RAM: {peak / 1e9:.3f} GB, in {time.monotonic() - start:.0f} s of", *arguments[:3], flush=True)
    assert command.returncode == 0
    return peak


def restore_and_generate(examples, video, *flags):
    """The peak of RAM."""
    commands = [("restore",), ("generate", examples / "ref_image.png", examples / "1.wav", "-o", video)]
    return max(peak_ram(*command, *flags, "--backend", "int8") for command in commands)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flag", "name", "device"),
    [("--tiny", "tiny", "cpu"), pytest.param("--stand-in", "published", "cuda", marks=pytest.mark.gpu)],
)
def test_one_scaled_file_restores_and_makes_a_video(tmp_path, flag, name, device):
    models, workspace, video = tmp_path / "models", tmp_path / "workspace", tmp_path / "video.mp4"
    examples, flags = file_from("WARMTALK_EXAMPLES"), [flag, "--workspace", workspace]
    try:
        if not (published_peak := 1e9 * float(os.environ.get("PUBLISHED_PEAK_GB") or 0)):
            published_peak = restore_and_generate(examples, tmp_path / "published.mp4", *flags)
            shutil.rmtree(workspace)
        write_scaled_dit(models / "diffusion_models/wan.safetensors", name, device)
        torch.cuda.empty_cache()
        if stand_ins := os.environ.get("STAND_INS"):
            profile = Profile(workspace=workspace, tiny=name == "tiny", stand_in=name != "tiny")
            link_all_but_the_dit(Path(stand_ins).absolute(), profile.paths.weights)
        peak = restore_and_generate(examples, video, *flags, "--weights", models)
        assert not list(workspace.rglob(Path(layout.DIT).name))
    finally:
        for folder in (models, workspace):
            shutil.rmtree(folder, ignore_errors=True)
    print(f"Peak RAM: {peak / 1e9:.3f} GB from one scaled file, {published_peak / 1e9:.3f} GB as published")
    assert read_provenance(video)["model"]["own_files"].keys() == {"dit"}
    with av.open(video) as container:
        assert len(list(container.decode(video=0))) == 267
    assert 0 < peak <= NOISE * published_peak
