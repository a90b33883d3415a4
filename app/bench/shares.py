"""Projects the time of `--gpus N` from one rank's share of a window, timed on one GPU, and the bytes it would send."""

import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from warmtalk.parallel.group import RankGroup
from warmtalk.parallel.split import split
from warmtalk.pipeline.core import DevicePipeline
from warmtalk.request.inputs import Inputs

# Both are assumptions. An H100 SXM's NVLink is rated at 450 GB/s each way.
LINK_RATE = 300e9
COLLECTIVE_SECONDS = 50e-6


@dataclass(frozen=True)
class LoneRank(RankGroup):
    """A rank with no peers: each collective returns its own input at no cost, and counts the bytes."""

    sent: list[int] = field(default_factory=list)  # bytes, by collective

    def all_to_all(self, parts: Tensor) -> Tensor:
        self.sent.append(parts[1:].nbytes)
        return parts

    def all_gather(self, x: Tensor) -> Tensor:
        self.sent.append(x.nbytes * (self.size - 1))
        return x.expand(self.size, *x.shape)


def project(pipeline: DevicePipeline, inputs: Inputs, gpus: int) -> dict[str, Any]:
    group = LoneRank(gpus // 2, gpus)  # in the middle, where a strip has two margins
    windows = split(pipeline, group).windows(inputs)
    next(windows)  # the job's one-off work, and any compiling
    group.sent.clear()
    start = time.perf_counter()
    stages = next(windows).seconds
    share = time.perf_counter() - start
    return {
        "gpus": gpus,
        "share_seconds": share,
        "stage_seconds": stages,
        "sent_bytes": sum(group.sent),
        "collectives": len(group.sent),
        "projected_seconds": share + sum(group.sent) / LINK_RATE + len(group.sent) * COLLECTIVE_SECONDS,
    }
