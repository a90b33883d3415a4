"""Fitting the models into the GPU: moving weights until a `Residency` holds."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from warmtalk.config.residency import MemoryBudget, Residency
from warmtalk.pipeline.conditioning import Encoders
from warmtalk.system.machine import GB
from warmtalk.weights.offload import is_offloaded, make_resident, offload

ROOMY = 64 * GB  # with less, the allocator cannot afford to fragment


def limit_fragmentation(budget: MemoryBudget | None) -> None:
    """Call this before the models are loaded."""
    if budget and budget.gpu < ROOMY and not {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        torch.cuda.empty_cache()  # what the kernels' checks left cached could not be expanded
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its successor is not in torch 2.8
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")


def apply_residency(
    residency: Residency, encoders: Encoders, blocks: Sequence[nn.Module], device: torch.device
) -> bool:
    """Returns whether anything more had to be offloaded."""
    layers = [*encoders.text.layers, *encoders.image.layers]
    on_host = [blocks[index] for index in residency.blocks] + (layers if residency.encoders else [])
    leaving = [module for module in on_host if not is_offloaded(module)]
    for module in leaving:
        offload(module)
    for module in (*blocks, *layers):
        if module not in on_host:
            make_resident(module, device)
    return bool(leaving)
