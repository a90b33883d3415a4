"""`warmtalk bench` runs with no media library, and its baseline computes the same model."""

import json
import subprocess
import sys

import pytest

from app.bench.kernels import kernel_flop, kernel_table
from app.cli.bench import as_text
from bootstrap.install.pins import ROOT
from warmtalk.model.block import BlockSizes

WITHOUT_COMPILED_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["av", "soxr", "pillow_heif", "pyloudnorm", "gradio", "fastapi"]))
from app.cli.main import main
main()
"""


@pytest.mark.parametrize("model", ["infinitetalk", "flashtalk"])
def test_bench(model):
    flags = ["bench", "--tiny", "--model", model, "--size", "16x16", "--windows", "1", "--shares", "--json"]
    flags += ["--window", "33", "--motion-frames", "5", "--preset", "fast"]
    program = ["-m", "app"] if model == "flashtalk" else ["-c", WITHOUT_COMPILED_EXTRAS]  # FlashTalk reads loudness
    printed = subprocess.check_output([sys.executable, *program, *flags], cwd=ROOT)
    figures = json.loads(printed)
    rows = {row["name"]: row for row in figures["rows"]}
    assert figures["tokens"] == 9 and {"eager baseline", "reference"} <= rows.keys()
    assert rows["eager baseline"]["error"] < (0.05 if rows["reference"]["peak_gb"] else 1e-4)  # bf16 on a GPU
    for row in rows.values():
        assert 0 < 2 * row["forward_seconds"] <= sum(row["stage_seconds"].values()) <= row["window_seconds"]
        assert row["frames_a_second"] == 28 / row["window_seconds"]
    # Of 9 tokens and 2 heads padded to 8, q, k, v and the result each send 7/8, in 3 blocks and 2 forwards.
    most, exchanged = figures["shares"][-1], 6 * 4 * 9 * 7 * 128 * (2 if rows["reference"]["peak_gb"] else 4)
    gathered = 7 * 4 * (2 * 9 * 64 + 3 * 33 * 16 * 8)  # in fp32: each forward's velocity, and a strip of the frames
    assert most["sent_bytes"] == exchanged + gathered and most["projected_seconds"] > most["share_seconds"]
    assert all(words in as_text(figures) for words in (f"{model}, tiny weights", "a later window", "8: projected"))

    kernels = {"fp8_linear_gelu": (0.004, 1), "attend": (0.016, 1), "a copy": (0.001, 7), "a small one": (1e-5, 1)}
    figures["rows"][0]["kernels"] = kernel_table(kernels, kernel_flop("fp8", BlockSizes(5120, 13824, 768), 30_576, 300))
    listed = as_text(figures).partition("TFLOP/s\n")[2].partition("\n\n")[0]
    assert [line.split() for line in listed.splitlines()] == [
        ["attend", "16.0", "76.2%", "1", "1,197"],
        ["fp8_linear_gelu", "4.0", "19.0%", "1", "1,082"],
        ["a", "copy", "1.0", "4.8%", "7"],
    ]
