"""Getting weights from a mapped file onto the GPU."""

import numpy as np
import torch
from torch import Tensor

PIECE = 2**24  # bytes


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, by way of pinned memory.

    The driver copies from ordinary memory for one thread at a time, and takes each of a map's page faults as it does.
    """
    if tensor.is_cuda or device.type != "cuda" or tensor.nbytes < PIECE or not tensor.is_contiguous():
        return tensor.to(device)
    uploaded, pinned = torch.empty_like(tensor, device=device), torch.empty(PIECE, dtype=torch.uint8, pin_memory=True)
    for source, target in zip(_pieces(tensor), _pieces(uploaded), strict=True):
        np.copyto(pinned[: len(source)].numpy(), source.numpy())  # torch's copy would start threads in every reader
        target.copy_(pinned[: len(source)])
    return uploaded


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().view(-1).view(torch.uint8).split(PIECE)
