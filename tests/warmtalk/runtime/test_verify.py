"""A fault that is confined to a mouth, a frame or a large clip is not lost in the whole."""

import pytest
import torch

from bootstrap.steps.calibrate.sample import choose_sample
from tests.support.reference import CPU
from tests.support.restore import context_of
from warmtalk import Profile
from warmtalk.runtime.verify import MARGINS, measure_errors, verify_vae
from warmtalk.weights.encoders import load_vae
from warmtalk.weights.stand_in import StandIn

FP8_ERROR = 0.06  # of a full-size forward


@pytest.mark.parametrize(
    "where",
    [(slice(None), slice(top, top + 8), slice(left, left + 14)) for top, left in ((0, 0), (33, 47), (48, 90))]
    + [(20,)],
    ids=["a corner", "a mouth", "the far corner", "the last frame"],
)
def test_a_fault_in_two_percent_of_a_full_size_picture_shows_only_in_its_region(where):
    expected, first, second = torch.randn(3, 16, 21, 56, 104, generator=torch.Generator().manual_seed(0))
    baseline = measure_errors(expected + FP8_ERROR * first, expected)
    allowed = [margin * error for margin, error in zip(MARGINS, baseline, strict=True)]
    actual = expected + FP8_ERROR * second
    assert measure_errors(actual, expected)[1] < allowed[1]

    actual[:, *where] *= 0.8
    overall, region = measure_errors(actual, expected)
    assert overall < allowed[0] and region > allowed[1]


@pytest.mark.parametrize("faulty", [None, "encode", "decode"])
def test_the_vae_is_judged_on_a_whole_window_of_the_largest_size(tmp_path, faulty):
    profile = Profile(workspace=tmp_path, tiny=True, sizes=("32x32", "48x32"), window=5, motion_frames=1)
    vae = load_vae(StandIn("tiny", CPU), CPU)
    profile.paths.calibration.mkdir(parents=True)
    choose_sample(context_of(profile)).write(profile.paths.calibration)

    def half(name, whole):
        def run(x):
            y = getattr(vae, name)(x)
            if name == faulty and y.shape[1:] == whole:  # as an index that overflows only in a large tensor
                y[:, -1, -2:, -2:] += 2
            return y

        return run

    result = verify_vae(vae, half("encode", (2, 4, 6)), half("decode", (5, 32, 48)), profile)
    assert result.outcome == ("rejected" if faulty else "passed")
