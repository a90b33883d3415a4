"""The tiny model runs on one thread, and leaves the rest of its host program alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import warmtalk
from tests.support import media_samples
from warmtalk.system.threads import thread_variables


@pytest.fixture
def host_with_two_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def threads_here_and_in_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


def test_only_the_models_own_work_is_limited(host_with_two_threads, tmp_path):
    profile, seen = warmtalk.Profile(tiny=True, workspace=tmp_path), set()
    Image.new("RGB", (64, 64)).save(picture := tmp_path / "face.png")
    audio = media_samples.write_audio(tmp_path / "speech.wav")
    inputs = warmtalk.read_inputs(picture, audio, warmtalk.Settings(steps=1), profile=profile)

    def record(*_):
        seen.add(threads_here_and_in_a_new_thread())

    pipeline = warmtalk.load(profile, on_block=record)
    assert [torch.get_num_threads() for _ in pipeline.windows(inputs, on_progress=record)] == [2]
    assert seen == {(1, 2)} and threads_here_and_in_a_new_thread() == (2, 2)


def test_a_users_number_and_the_full_model_are_left_alone(host_with_two_threads, monkeypatch):
    assert thread_variables(tiny=True) == {"OMP_NUM_THREADS": "1"}
    assert thread_variables(tiny=False) == {}
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert thread_variables(tiny=True) == {}
