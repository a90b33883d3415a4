"""A video that release ffa8985 made still tells how it was made, and can be continued."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest

import warmtalk
from tests.support.media_samples import cut, remux
from tests.support.server import ROOT, pixels
from warmtalk import Settings
from warmtalk.config.settings import parse_settings
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.media.write.seal import video_condition
from warmtalk.request.provenance import was_made_from
from warmtalk.system.digests import sha256_of


@pytest.fixture
def job(tmp_path):
    """The completed job's folder."""
    with tarfile.open(ROOT / "tests/data/released/ffa8985/jobs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (video,) = tmp_path.rglob("video.mp4")
    return video.parent


def test_its_record_is_read(job):
    record = read_provenance(job / "video.mp4")
    assert (record["settings"]["prompt"], record["settings"]["seed"]) == ("a man talks", 7)
    assert record["inputs"] == {role: sha256_of(job / role) for role in ("source", "audio")}


def test_a_batch_knows_it(job):
    video, record = job / "video.mp4", read_provenance(job / "video.mp4")
    requested, model = parse_settings(record["requested"]), record["model"] | {"files": {}}
    assert was_made_from(video, record["inputs"], requested, model) and video_condition(video) == "intact"
    assert not was_made_from(video, record["inputs"], replace(requested, prompt="a man sings"), model)
    whole = video.read_bytes()
    assert video_condition(remux(video)) == "foreign"
    video.write_bytes(whole[:-1000] + bytes(1000))
    assert video_condition(video) == "damaged"
    video.write_bytes(whole)
    cut(video)
    assert video_condition(video) == "damaged"


def test_a_retake_keeps_its_start_its_size_and_its_prompt(job, tiny_pipeline, tmp_path):
    pipeline, settings = tiny_pipeline(), Settings(at=0.68, steps=1, window=17, motion_frames=5)
    earlier, retake = job / "video.mp4", tmp_path / "retake.mp4"
    inputs = warmtalk.read_inputs(job / "source", job / "audio", settings, pipeline.profile, continue_from=earlier)
    assert (inputs.settings.prompt, inputs.settings.size) == ("a man talks", "32x32")
    warmtalk.generate(pipeline, inputs, retake)
    before, after = pixels(earlier.read_bytes()), pixels(retake.read_bytes())
    assert len(after) == 29 and np.array_equal(after[:17], before[:17])
