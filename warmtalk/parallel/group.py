"""The process group as one rank sees it, with the few collectives that are used."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RankGroup:
    rank: int
    size: int

    def join(self, rendezvous: Path) -> None:
        """Take this rank's GPU, and wait for the others."""
        for library in ("GLOO", "NCCL"):  # all are on this machine, so nothing listens on the network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(self.rank)
        store = dist.FileStore(str(rendezvous), self.size)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        self.all_to_all(torch.zeros(self.size, device="cuda" if on_gpu else "cpu"))  # NCCL connects, or fails, only now

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Part i goes to rank i, and the result's part i came from it."""
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts)
        return received

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        gathered = x.new_empty(self.size, *x.shape)
        dist.all_gather_into_tensor(gathered.view(-1), x.contiguous().view(-1))
        return gathered

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set. It goes from host to host, and waits for no GPU."""
        return bool(self.all_gather(torch.tensor(int(flag))).any())
