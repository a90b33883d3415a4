"""`warmtalk bench` runs with no media library, and its baseline computes the same model."""

import json
import subprocess
import sys

from app.cli.bench import as_text
from bootstrap.install.pins import ROOT

WITHOUT_COMPILED_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["av", "soxr", "pillow_heif", "pyloudnorm", "gradio", "fastapi"]))
from app.cli.main import main
main()
"""


def test_bench():
    flags = ["bench", "--tiny", "--size", "16x16", "--windows", "1", "--shares", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_COMPILED_EXTRAS, *flags], cwd=ROOT)
    figures = json.loads(printed)
    rows = {row["name"]: row for row in figures["rows"]}
    assert figures["tokens"] == 21 and {"eager baseline", "reference"} <= rows.keys()
    assert rows["eager baseline"]["error"] < (0.05 if rows["reference"]["peak_gb"] else 1e-4)  # bf16 on a GPU
    for row in rows.values():
        assert 0 < 4 * row["forward_seconds"] <= sum(row["stage_seconds"].values()) <= row["window_seconds"]
    # Of 21 tokens and 2 heads padded to 8, q, k, v and the result each send 7/8, in 3 blocks and 4 forwards.
    most, exchanged = figures["shares"][-1], 12 * 4 * 21 * 7 * 128 * (2 if rows["reference"]["peak_gb"] else 4)
    assert exchanged < most["sent_bytes"] < 1.5 * exchanged and most["projected_seconds"] > most["share_seconds"]
    assert "a later window" in as_text(figures) and "8: projected" in as_text(figures)
