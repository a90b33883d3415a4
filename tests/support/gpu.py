import gc
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context

import torch


def free_gpu_memory():
    """Give back what earlier tests left, for a model of full size or another process."""
    gc.collect()
    torch.cuda.empty_cache()


def run_with_peak(work, *arguments):
    """Its result in a new process, and the most that it took of the card, as `nvidia-smi` would show it."""
    least_free = free = torch.cuda.mem_get_info()[0]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        job = pool.submit(work, *arguments)
        while not wait([job], timeout=0.02).done:
            least_free = min(least_free, torch.cuda.mem_get_info()[0])
        return job.result(), free - least_free
