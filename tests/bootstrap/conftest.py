import shutil

import pytest

from tests.support.restore import restore_tiny, small_profile


@pytest.fixture(scope="session")
def _restored_once(tmp_path_factory):
    profile = small_profile(tmp_path_factory.mktemp("restored"))
    restore_tiny(profile, "weights", "calibrate")  # which prepares too
    return profile


@pytest.fixture
def prepared(_restored_once, tmp_path):
    """The profile of a tiny workspace that has been restored up to `prove`."""
    return small_profile(shutil.copytree(_restored_once.workspace, tmp_path / "workspace"))


@pytest.fixture(scope="session")
def _proved_once(_restored_once, tmp_path_factory):
    profile = small_profile(shutil.copytree(_restored_once.workspace, tmp_path_factory.mktemp("proved") / "workspace"))
    restore_tiny(profile, "prove")
    return profile


@pytest.fixture
def proved(_proved_once, tmp_path):
    return small_profile(shutil.copytree(_proved_once.workspace, tmp_path / "workspace"))
