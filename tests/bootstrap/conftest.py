import shutil

import pytest

from tests.support.restore import restore_tiny, small_profile


@pytest.fixture(scope="session")
def _restored_once(tmp_path_factory):
    profile = small_profile(tmp_path_factory.mktemp("restored"))
    restore_tiny(profile, "weights", "calibrate", "prepare")
    return profile


@pytest.fixture
def prepared(_restored_once, tmp_path):
    """The profile of a tiny workspace that has been restored up to `prove`."""
    return small_profile(shutil.copytree(_restored_once.workspace, tmp_path / "workspace"))
