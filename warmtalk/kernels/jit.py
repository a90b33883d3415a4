"""Compile CUDA C++ with NVRTC, keep the result on disk, and launch it on torch's stream.

Nothing here depends on torch's version or needs nvcc. Compiling needs no GPU.
"""

import ctypes
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from cuda.bindings import driver, nvrtc

from warmtalk.errors import UnavailableError
from warmtalk.system.atomic import write_atomically

log = logging.getLogger(__name__)

HEADERS = Path(__file__).parent  # beside those in the source's own folder
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")  # for Hopper's own instructions
CACHE_FORMAT = b"warmtalk cubin 1\n"  # then the cubin's SHA-256, then the cubin

Argument: TypeAlias = torch.Tensor | driver.CUtensorMap | int | None


def options_for(capability: tuple[int, int]) -> tuple[str, ...]:
    """For a source that runs on any GPU."""
    major, minor = capability
    return f"--gpu-architecture=sm_{major}{minor}", *OPTIONS[1:]


def build(source: Path, options: tuple[str, ...] = OPTIONS) -> bytes:
    """The cubin of a .cu file, which may include .cuh files. Compiled once, then read from the cache."""
    headers = [header for folder in (source.parent, HEADERS) for header in sorted(folder.glob("*.cuh"))]
    texts = [path.read_text() for path in (source, *headers)]
    key = hashlib.sha256(repr((texts, options, version())).encode()).hexdigest()
    folder = Path(os.environ.get("WARMTALK_KERNEL_CACHE") or "~/.cache/warmtalk").expanduser()
    entry = folder / f"{source.stem}-{key[:24]}.bin"
    cubin = _read(entry)
    if cubin is None:
        cubin, _ = compile_source(source, options)
        _write(entry, cubin)
    return cubin


def compile_source(source: Path, options: tuple[str, ...] = OPTIONS) -> tuple[bytes, str]:
    """The cubin and the compiler's remarks, with no cache."""
    version()
    flags = [flag.encode() for flag in (*options, f"--include-path={source.parent}", f"--include-path={HEADERS}")]
    program = _call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        text = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program) + 1)
        _call(nvrtc.nvrtcGetProgramLog, program, text)
        remarks = text.rstrip(b"\0").decode(errors="replace").strip()
        if failed:
            raise UnavailableError(f"{source.name} does not compile: {remarks or failed.name}")
        cubin = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin, remarks
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC cannot be loaded: {error}") from error
    return major, minor


def hopper_index(device: torch.device, kernel: str) -> int:
    """The device's index, if it can run sm_90a. Otherwise `UnavailableError`, which names the `kernel`."""
    if device.type != "cuda" or not torch.cuda.is_available():
        found = "no GPU was found" if device.type == "cuda" else f"the device is {device}"
    elif torch.cuda.get_device_capability(device) != (9, 0):
        found = f"the GPU is {torch.cuda.get_device_name(device)}"
    else:
        return torch.cuda.current_device() if device.index is None else device.index
    raise UnavailableError(f"{kernel} needs an H100 or H200, but {found}.")


def persistent_blocks(device: torch.device, tasks: int, cluster: int) -> int:
    """One block for each multiprocessor, in whole clusters, and no more clusters than `tasks`."""
    return min(tasks, torch.cuda.get_device_properties(device).multi_processor_count // cluster) * cluster


def require(name: str, x: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> None:
    """Kernels see only addresses, so a wrong shape would read someone else's memory."""
    if (x.dtype, x.shape, x.device) != (dtype, tuple(shape), device):
        found = f"{x.dtype} {list(x.shape)} on {x.device}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} on {device}, but it is {found}.")


def dense(name: str, x: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """`require`, and then `x` contiguous and on a multiple of 16 bytes: a copy if it was not."""
    require(name, x, dtype, shape, device)
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


class Kernel:
    """One `extern "C"` function of a cubin, loaded on one device for the life of the process."""

    def __init__(self, cubin: bytes, name: str, device: int, threads: int, shared_bytes: int = 0) -> None:
        self._device, self._threads, self._shared_bytes = device, threads, shared_bytes
        _call(driver.cuInit, 0)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device))
        with self._current():
            self._function = _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, cubin), name.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, self._function, limit, shared_bytes)

    def launch(self, grid: tuple[int, int], *arguments: Argument) -> None:
        """Queue the kernel on torch's current stream, without waiting; a CUDA graph can capture this.

        A tensor is passed as its address, None as a null pointer, an int as a `long long`, and a tensor map by value.
        """
        values = tuple(x.data_ptr() if isinstance(x, torch.Tensor) else x or 0 for x in arguments)
        parameters = (values, tuple(ctypes.c_longlong if isinstance(x, int) else None for x in values))
        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        shape = (*grid, 1, self._threads, 1, 1)
        with self._current():
            _call(driver.cuLaunchKernel, self._function, *shape, self._shared_bytes, stream, parameters, 0)

    def tensor_map(
        self, x: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> driver.CUtensorMap:
        """TMA's view of `x` as bytes. A box with rows of 128 bytes lands swizzled for wgmma.

        Axes run from the innermost, which is contiguous and so has no entry in `strides`.
        """
        swizzles = driver.CUtensorMapSwizzle
        with self._current():
            return _call(
                driver.cuTensorMapEncodeTiled,
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                len(sizes),
                x.data_ptr(),
                [driver.cuuint64_t(size) for size in sizes],
                [driver.cuuint64_t(stride) for stride in strides],
                [driver.cuuint32_t(size) for size in box],
                [driver.cuuint32_t(1)] * len(sizes),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzles.CU_TENSOR_MAP_SWIZZLE_128B if box[0] == 128 else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )

    @contextmanager
    def _current(self) -> Iterator[None]:
        """A fresh thread has no context yet, and another may be on a different device."""
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(function: Any, *arguments: Any) -> Any:
    """The bindings return a status and then any result; they raise only when a library is missing."""
    try:
        status, *results = function(*arguments)
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"{function.__name__} cannot be called: {error}") from error
    if status:
        raise UnavailableError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _stamp(cubin: bytes) -> bytes:
    return CACHE_FORMAT + hashlib.sha256(cubin).digest()


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    cubin = stored[len(_stamp(b"")) :]
    if stored.startswith(_stamp(cubin)):
        return cubin
    log.warning("The cached kernel %s is damaged, so it is being compiled again.", entry)
    return None


def _write(entry: Path, cubin: bytes) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, _stamp(cubin) + cubin)
    except OSError as error:
        log.warning("The kernel cache cannot be written (%s), so the next start will compile again.", error)
