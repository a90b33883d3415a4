"""The kernel cache gives back only what today's source would compile to, and never stops a compile."""

import pytest

from warmtalk.errors import UnavailableError
from warmtalk.kernels import jit


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WARMTALK_KERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, cache):
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 1;")
    path = tmp_path / "fill.cu"
    path.write_text('#include "value.cuh"\nextern "C" __global__ void fill(int* x) { *x = VALUE; }')
    return path


def test_a_second_build_reads_the_cache(source, cache, monkeypatch):
    cubin = jit.build(source)
    monkeypatch.delattr(jit, "compile_source")
    assert jit.build(source) == cubin
    assert len(list(cache.iterdir())) == 1


def test_source_header_options_and_version_each_make_a_new_entry(source, cache, monkeypatch):
    first = jit.build(source)
    source.with_name("value.cuh").write_text("constexpr int VALUE = 2;")
    assert jit.build(source) != first
    source.write_text(source.read_text() + "\n")
    jit.build(source)
    jit.build(source, (*jit.OPTIONS, "-DOTHER"))
    monkeypatch.setattr(jit, "version", lambda: (99, 0))
    jit.build(source)
    assert len(list(cache.iterdir())) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:500] + b"\xff" * 8 + b[508:]])
def test_a_damaged_entry_is_compiled_again(source, cache, caplog, damage):
    cubin = jit.build(source)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert jit.build(source) == cubin
    assert entry.read_bytes() == whole
    assert "damaged" in caplog.text


def test_a_cache_that_cannot_be_written_is_announced(source, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert jit.build(source).startswith(b"\x7fELF")
    assert "cannot be written" in caplog.text


def test_a_compile_error_carries_the_compilers_words(source, cache):
    source.write_text("__global__ void broken() { missing(); }")
    with pytest.raises(UnavailableError, match=r"fill\.cu does not compile.*missing"):
        jit.build(source)
    assert not cache.exists()
