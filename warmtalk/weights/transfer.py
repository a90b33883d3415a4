"""Getting weights onto the GPU, by way of pinned memory.

The driver copies from ordinary memory for one thread at a time, and takes each of a map's page faults as it does.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CHUNK_BYTES = 2**24


def read_bytes(path: Path, offset: int, size: int, device: torch.device) -> Tensor:
    """Part of a file, as uint8 on `device`. It is read front to back, in large chunks."""
    with path.open("rb") as file:
        file.seek(offset)

        def fill(buffer: np.ndarray, _: int) -> None:
            if file.readinto(buffer.data) != len(buffer):
                raise OSError("it ends early")

        return _stream(size, device, fill)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`."""
    if tensor.is_cuda or device.type != "cuda" or tensor.nbytes < CHUNK_BYTES or not tensor.is_contiguous():
        return tensor.to(device)
    source = tensor.detach().view(-1).view(torch.uint8).numpy()

    def fill(buffer: np.ndarray, start: int) -> None:
        np.copyto(buffer, source[start : start + len(buffer)])  # torch's copy would start threads in every reader

    return _stream(tensor.nbytes, device, fill).view(tensor.dtype).view(tensor.shape)


def _stream(size: int, device: torch.device, fill: Callable[[np.ndarray, int], None]) -> Tensor:
    """`fill(buffer, start)` supplies each chunk in order."""
    result = torch.empty(size, dtype=torch.uint8, device=device)
    pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True) if result.is_cuda else None
    for start in range(0, size, CHUNK_BYTES):
        target = result[start : start + CHUNK_BYTES]
        if pinned is None:
            fill(target.numpy(), start)
        else:
            fill(pinned[: len(target)].numpy(), start)
            target.copy_(pinned[: len(target)])
    return result
