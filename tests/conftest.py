import os

import pytest


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        if not torch.cuda.is_available():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The tiny stand-in weights, as files in the published layout."""
    from warmtalk.weights.stand_in import write_stand_in

    folder = tmp_path_factory.mktemp("weights")
    write_stand_in(folder, "tiny")
    return folder


@pytest.fixture(scope="session")
def tiny_pipeline(tiny_folder, tmp_path_factory):
    """`tiny_pipeline(**profile)`: a pipeline on the CPU, read from the tiny files."""
    from functools import cache
    from unittest import mock

    import warmtalk

    never_restored = tmp_path_factory.mktemp("workspace")  # the default one may have a developer's restore

    @cache
    def load(**profile):
        profile = {"workspace": never_restored} | profile
        with mock.patch("torch.cuda.is_available", return_value=False):
            return warmtalk.load(warmtalk.Profile(weights=tiny_folder, tiny=True, **profile))

    return load


@pytest.fixture
def hopper_gpu():
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return "cuda"


@pytest.fixture
def open_umask():
    """New files are open to everyone, unless the code says otherwise."""
    before = os.umask(0)
    yield
    os.umask(before)
