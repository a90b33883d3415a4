"""What release ffa8985 derived still serves, with no 16-bit model. tests/data/README.md says how it was made."""

import tarfile

import numpy as np
import pytest
import torch

import warmtalk
from bootstrap.restore.backup.unpack import unpack
from tests.support.reference import PORTRAIT, SPEECH
from tests.support.restore import outcomes, restore_tiny, run_step, snapshot
from tests.support.server import ROOT
from warmtalk import Profile, Settings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="expects the variants that a CPU offers")

RELEASED = ROOT / "tests/data/released/ffa8985"
FP8 = "fp8 with sdpa, no kernels"


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """The backup's calibration and prepared weights, the proof that was made beside them, and the encoders."""
    profile = Profile(workspace=tmp_path_factory.mktemp("old"), tiny=True, sizes=("32x32",), window=17, motion_frames=5)
    with (RELEASED / "backup.tar.xz").open("rb") as backup:
        assert unpack(profile, backup, "the backup").status == "done"
    with tarfile.open(RELEASED / "proof.tar.xz") as archive:
        archive.extractall(profile.home, filter="data")
    restore_tiny(profile, "weights")
    return profile


def test_the_proof_is_read(profile):
    assert outcomes(profile)[FP8] == "passed"


def test_it_is_proved_again_and_serves_without_the_16_bit_model(profile, caplog):
    before = snapshot(profile.paths.calibration), snapshot(profile.paths.prepared)
    calibrated, _ = run_step("calibrate", profile)
    assert calibrated.status == "ok" and "portrait.png and speech_22a.wav" in calibrated.detail
    assert run_step("prepare", profile)[0].status == "ok"
    assert "warmtalk's code" in run_step("prove", profile, check=True)[0].detail
    restore_tiny(profile, "prove")
    assert outcomes(profile) == {FP8: "passed"}

    pipeline = warmtalk.load(profile)
    window = next(pipeline.windows(warmtalk.read_inputs(PORTRAIT, SPEECH, Settings(steps=1), profile)))
    assert pipeline.runtime.backend == "fp8" and np.ptp(window.frames) > 0 and "unproved" not in caplog.text
    assert (snapshot(profile.paths.calibration), snapshot(profile.paths.prepared)) == before
    assert not any((profile.weights_folder / path).exists() for path in profile.model_spec.checkpoint_files)
