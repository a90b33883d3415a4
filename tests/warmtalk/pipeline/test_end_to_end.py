"""Whole jobs give the latents and frames that upstream InfiniteTalk gave."""

import numpy as np
import pytest

from tests.support.engines import ONE_SPEAKER, stored_inputs
from tests.support.reference import CASES, assert_as_upstream, case_inputs
from warmtalk.config.windows import plan_windows


@pytest.mark.parametrize("name", CASES)
def test_case(name, tiny_pipeline):
    assert_as_upstream(tiny_pipeline(lora_scale=CASES[name]["lora_scale"]).windows(case_inputs(name)), name)


@pytest.mark.parametrize("name", ONE_SPEAKER)
def test_the_stored_inputs_are_what_the_files_give(name):
    stored, read = stored_inputs(name), case_inputs(name)
    assert (stored.settings, stored.frames, stored.still) == (read.settings, read.frames, read.still)
    np.testing.assert_allclose(stored.waveforms[0], read.waveforms[0], atol=1e-5)
    for window_spec in plan_windows(read.frames, read.settings)[: 1 if read.still else None]:
        assert np.array_equal(stored.picture(window_spec.start), read.picture(window_spec.start))
