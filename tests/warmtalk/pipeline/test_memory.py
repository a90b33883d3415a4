"""A model that is streamed from the host gives the bits of one that is resident."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import warmtalk
from tests.support.budget import tiny_budget
from tests.support.reference import PORTRAIT, SPEECH, all_frames, case_inputs
from warmtalk import InputError, Profile, Settings, UnavailableError, read_inputs
from warmtalk.backends.build import simulated
from warmtalk.config.geometry import Size
from warmtalk.config.residency import Workload
from warmtalk.runtime.calibrate import calibrate
from warmtalk.weights.offload import is_offloaded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def load(tiny_folder, tmp_path):
    """`load(device, budget, **profile)`: a pipeline of its own, since these tests move its weights."""

    def load(device, budget=None, **choices):
        profile = Profile(weights=tiny_folder, tiny=True, workspace=tmp_path, **choices)
        with (
            mock.patch("torch.cuda.is_available", return_value=device == "cuda"),
            mock.patch("warmtalk.runtime.select._budget", return_value=budget),
            mock.patch("warmtalk.runtime.load.limit_fragmentation"),
        ):
            return warmtalk.load(profile)

    return load


def all_offloaded(size="256x256"):
    return tiny_budget(Profile(tiny=True, sizes=(size,)), 3)


def offloaded(pipeline):
    layers = [*pipeline.encoders.text.layers, *pipeline.encoders.image.layers]
    return {is_offloaded(layer) for layer in layers}, [is_offloaded(block) for block in pipeline.dit.blocks]


@contextmanager
def host_weights_only_copied(pipeline):
    """A GPU refuses to compute on a host tensor. This makes a CPU as strict."""
    modules = [*pipeline.dit.blocks, *pipeline.encoders.text.layers, *pipeline.encoders.image.layers]
    on_host = {next(module.parameters()).untyped_storage().data_ptr() for module in filter(is_offloaded, modules)}
    allowed = {torch.ops.aten.copy_.default, torch.ops.aten.empty_like.default, torch.ops.aten.detach.default}

    class Strict(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            tensors = (x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor))
            assert op in allowed or not any(x.untyped_storage().data_ptr() in on_host for x in tensors), op
            return op(*args, **kwargs or {})

    with Strict():
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["reference", "int8"])
def test_streaming_changes_no_bit(load, device, backend, caplog):
    resident, streaming = load(device, backend=backend), load(device, all_offloaded(), backend=backend)
    assert offloaded(streaming) == ({True}, [True] * 3) and "3 of the DiT's blocks are streamed" in caplog.text
    for case in ("two_speakers", "dubbing", "text_audio_guidance"):  # the adapter is swapped, and swapped back
        inputs = case_inputs(case)
        inputs = replace(inputs, settings=replace(inputs.settings, steps=1), frames=inputs.settings.window + 1)
        expected = all_frames(resident.windows(inputs))
        with host_weights_only_copied(streaming):
            assert np.array_equal(all_frames(streaming.windows(inputs)), expected), case
    assert offloaded(streaming) == ({True}, [True] * 3)


@pytest.mark.parametrize("device", DEVICES)
def test_calibration_and_the_simulation_are_streamed_too(load, device):
    inputs = read_inputs(PORTRAIT, SPEECH, Settings(size="32x32", window=9, motion_frames=1), Profile(tiny=True))
    expected = calibrate(resident := load(device, backend="reference"), inputs, lambda *_: None)
    with host_weights_only_copied(pipeline := load(device, all_offloaded(), backend="reference")):
        found = calibrate(pipeline, inputs, lambda *_: None)
        answer, _ = found.probe.run(pipeline.dit)
    assert found.measurements == expected.measurements and answer.equal(expected.probe.run(resident.dit)[0])

    velocity, _ = expected.probe.run(simulated(load(device, backend="int8").dit))
    with host_weights_only_copied(pipeline := load(device, all_offloaded(), backend="int8")):
        assert expected.probe.run(simulated(pipeline.dit))[0].equal(velocity)


def job(size):
    return replace(read_inputs(PORTRAIT, SPEECH, Settings(size=size, window=9, motion_frames=1, steps=1)), frames=9)


def test_a_larger_job_makes_room_and_the_next_takes_it_back(load, caplog):
    pipeline = load("cpu", tiny_budget(Profile(tiny=True), 0))
    usual = all_frames(pipeline.windows(job("48x32")))
    assert offloaded(pipeline) == ({True}, [False] * 3) and "make room" not in caplog.text
    assert np.array_equal(all_frames(pipeline.windows(job("48x48"))), all_frames(load("cpu").windows(job("48x48"))))
    assert offloaded(pipeline) == ({True}, [True] * 3) and "To make room for this job" in caplog.text
    assert np.array_equal(all_frames(pipeline.windows(job("48x32"))), usual)
    assert offloaded(pipeline) == ({True}, [False] * 3)


def test_a_job_that_cannot_fit_is_refused_before_any_work(load):
    pipeline = load("cpu", tiny_budget(Profile(tiny=True), 0))
    pipeline.encode = pipeline.encoders = None
    with pytest.raises(InputError, match=r"9 frames of 64x64 needs .* GB of GPU memory, .*; 48x48 fits\.") as refusal:
        next(pipeline.windows(job("64x64")))
    assert refusal.value.field == "size"


def test_a_cancelled_job_leaves_the_next_its_weights(load):
    def cancel(progress):
        if progress.fraction:
            raise KeyboardInterrupt

    pipeline = load("cpu", all_offloaded())
    expected = all_frames(pipeline.windows(job("32x32")))
    with pytest.raises(KeyboardInterrupt):
        next(pipeline.windows(job("32x32"), on_progress=cancel))
    assert offloaded(pipeline) == ({True}, [True] * 3)
    assert np.array_equal(all_frames(pipeline.windows(job("32x32"))), expected)


def test_a_profile_that_cannot_fit_loads_nothing(load):
    budget = replace(tiny_budget(Profile(tiny=True), 0), usual=Workload(Size(64, 64), 9))
    with pytest.raises(UnavailableError, match=r"9 frames of 64x64 would run out of memory: .* up to 48x48"):
        load("cpu", budget)
