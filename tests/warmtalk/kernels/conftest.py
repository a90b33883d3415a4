import pytest


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("WARMTALK_KERNEL_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
