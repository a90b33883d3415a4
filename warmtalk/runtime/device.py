"""This process's device, and the known-answer checks that tell `select` which kernels work on it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch

from warmtalk.backends.attention import attention_named, fastest_attention
from warmtalk.backends.vae import check_known_answers
from warmtalk.config.attention import AttentionName
from warmtalk.config.precision import EightBitFormat
from warmtalk.config.profile import Profile
from warmtalk.config.residency import CUDA_CONTEXT
from warmtalk.config.runtime import Variant
from warmtalk.errors import UnavailableError
from warmtalk.kernels import ops
from warmtalk.kernels.formats import FORMATS
from warmtalk.system.machine import GB, numbers
from warmtalk.weights import layout
from warmtalk.weights.encoders import load_vae
from warmtalk.weights.tensors import Weights


@dataclass(frozen=True)
class DeviceChecks:
    """Each `check_*` compiles the kernels that it names, and raises `UnavailableError` with the reason."""

    device: torch.device
    weights: Weights

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else None

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @cached_property
    def free_bytes(self) -> int | None:
        """Of the GPU, before any model is loaded."""
        if self.device.type != "cuda":
            return None
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    @property
    def fp8_product_hangs_in_graphs(self) -> bool:
        """As is reported of PyTorch's."""
        return self.compute_capability == (8, 9) and numbers(torch.__version__) < (2, 12)

    def check_variant(self, variant: Variant, formats: Collection[EightBitFormat]) -> None:
        """`formats` are those of its linears."""
        if "fp8" in formats:
            ops.check_gemm(self.device)
        if variant.compile:
            ops.check(self.device, *self._widths(), [FORMATS[name] for name in formats])
        attention_named(variant.attention, self.device)

    def check_hopper_kernels(self, formats: Collection[EightBitFormat]) -> None:
        ops.check_hopper(self.device, *self._widths(), [FORMATS[name] for name in formats])

    def check_fast_vae(self) -> bool:
        """Returns whether its encoder is right in fp16 too."""
        return check_known_answers(load_vae(self.weights, self.device))

    def sixteen_bit_attention(self) -> AttentionName:
        return cast(AttentionName, fastest_attention(self.device, eight_bit=False).name)

    def _widths(self) -> tuple[int, int]:
        config = self.weights.config(layout.DIT_CONFIG)
        return config["dim"], config["ffn_dim"]


def choose_device(profile: Profile) -> torch.device:
    if not torch.cuda.is_available():
        if profile.stand_in:
            raise UnavailableError(
                "Full-size stand-in weights need a CUDA GPU, and there is none; --tiny runs anywhere."
            )
        if profile.cuda_graphs:
            raise UnavailableError("cuda_graphs needs a CUDA GPU, and there is none.")
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    if profile.gpu_memory_gb:
        total = torch.cuda.get_device_properties(device).total_memory
        for_tensors = profile.gpu_memory_gb * GB - (0 if profile.tiny else CUDA_CONTEXT)
        torch.cuda.set_per_process_memory_fraction(min(for_tensors / total, 1.0), device)
    return device


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """16 bits on a GPU, as the model was published to run; 32 on a CPU, where 16 would gain nothing."""
    return torch.float32 if device.type == "cpu" else dtype


@contextmanager
def tf32_products(device: torch.device) -> Iterator[None]:
    """For simulating 8 bits on a GPU, on every thread. TF32 is much faster than fp32, and 8 times finer than bf16."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
