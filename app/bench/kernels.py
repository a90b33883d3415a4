"""Where a window's GPU time goes, kernel by kernel, and the rate that each of our matrix kernels reaches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from warmtalk.model.block import BlockSizes

MIN_SHARE = 0.005  # of a window's GPU time, for a kernel to be listed


def profile_kernels(run: Callable[[], object]) -> dict[str, tuple[float, int]]:
    """Each kernel's seconds and launches while `run` runs."""
    # There is one cycle, so acc_events changes no figure. Without it, torch 2.10 and 2.11 warn of lost events.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = (each for each in profiler.key_averages() if each.device_time_total and not each.is_user_annotation)
    return {each.key: (each.device_time_total / 1e6, each.count) for each in kernels}


def kernel_flop(backend: str, sizes: BlockSizes, tokens: int, cross_keys: int) -> dict[str, int]:
    """What each kernel computes in one block, by its name in the CUDA source, with no layer promoted."""
    outputs = {  # every one of these is a sum over the block's width, or as costly as one
        "attend": 2 * tokens,  # self-attention
        "cross_attend": 2 * cross_keys,
        f"{backend}_linear": 4 * sizes.width,  # q, k, v, and the cross-attention's q
        f"{backend}_linear_residual": 2 * sizes.width + sizes.ffn_width,  # both attentions' outputs, the feed-forward's
    }
    if backend == "fp8":  # the feed-forward's first layer
        outputs["fp8_linear_gelu"] = sizes.ffn_width
    else:
        outputs["int8_linear"] += sizes.ffn_width
    return {name: 2 * tokens * sizes.width * count for name, count in outputs.items()}


def kernel_table(kernels: Mapping[str, tuple[float, int]], flop: Mapping[str, int]) -> list[dict[str, Any]]:
    """The large ones, longest first. A kernel has a rate if `flop` has its work over all of its launches."""
    total = sum(seconds for seconds, _ in kernels.values())
    return [
        {
            "name": name,
            "seconds": seconds,
            "share": seconds / total,
            "launches": launches,
            "tflops": flop[name] / seconds / 1e12 if name in flop else None,
        }
        for name, (seconds, launches) in sorted(kernels.items(), key=lambda item: item[1], reverse=True)
        if seconds >= MIN_SHARE * total
    ]
