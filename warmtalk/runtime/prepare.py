"""Writing the prepared weights, as a side effect of reading the checkpoint."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from warmtalk.backends.build import OnBlock
from warmtalk.backends.quantised import quantise_block
from warmtalk.config.precision import LINEARS, PrecisionPlan
from warmtalk.weights.checkpoint import Checkpoint, State
from warmtalk.weights.prepared import STEM, block_path, open_prepared, write_description

WRITERS = 6  # each keeps one quantised block, 0.5 GB, on the GPU and in pinned memory


@contextmanager
def preparing(folder: Path, checkpoint: Checkpoint, plan: PrecisionPlan) -> Iterator[Checkpoint]:
    """`checkpoint`, but each part that is read from it is also quantised and saved, on other threads."""
    free_writers, saves = threading.Semaphore(WRITERS), list[Future[None]]()

    def save(state: State, path: Path) -> None:
        free_writers.acquire()
        for earlier in saves:
            if earlier.done():
                earlier.result()  # a full disk stops the reading too
        saves.append(pool.submit(_save, dict(state), path))
        saves[-1].add_done_callback(lambda _: free_writers.release())

    class SavingCheckpoint(Checkpoint):
        def read_stem(self, device: torch.device) -> State:
            save(state := super().read_stem(device), folder / STEM)
            return state

        def read_block(self, index: int, device: torch.device) -> State:
            state = super().read_block(index, device)
            save(quantise_block(state, plan.formats(index)), block_path(folder, index))
            return state

    with ThreadPoolExecutor(WRITERS) as pool:
        yield SavingCheckpoint(**vars(checkpoint))
        for each in saves:
            each.result()
    write_description(folder, checkpoint, plan)


def write_prepared(
    folder: Path, checkpoint: Checkpoint, plan: PrecisionPlan, device: torch.device, on_block: OnBlock
) -> None:
    with preparing(folder, checkpoint, plan) as source:
        source.read_stem(device)
        for index in range(source.blocks):
            source.read_block(index, device)
            on_block(index + 1, source.blocks)


def apply_plan(
    folder: Path,
    checkpoint: Checkpoint,
    plan: PrecisionPlan,
    device: torch.device,
    on_finished: Callable[[list[Path]], None] = lambda files: None,
) -> None:
    """Promote the plan's linears in a folder that was written with none promoted. Only they are read again.

    It has a stream of its own, so that its copies do not wait for a forward pass that another thread has queued.
    """
    prepared, one_on_the_gpu = open_prepared(folder), threading.Lock()
    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def promote(index: int) -> Path:
        formats, state = plan.formats(index), prepared.read_block(index, torch.device("cpu"))
        for name in (name for name in LINEARS if formats.get(name) != plan.format):
            del state[f"{name}.weight_scale"]
            with one_on_the_gpu, torch.cuda.stream(stream):
                merged = {f"{name}.weight": checkpoint.read(f"blocks.{index}.{name}.weight", device)}
                stored = quantise_block(merged, {name: formats[name]} if name in formats else {})
                state |= {key: value.cpu() for key, value in stored.items()}
                del merged, stored
        (path := block_path(folder, index)).unlink()  # or the disk would have to take both for a while
        save_file(state, path)
        return path

    blocks = range(prepared.blocks)
    changed = [index for index in blocks if plan.formats(index) != prepared.plan.formats(index)]
    on_finished([folder / STEM, *(block_path(folder, index) for index in blocks if index not in changed)])
    with ThreadPoolExecutor(WRITERS) as pool:
        on_finished(list(pool.map(promote, changed)))
    write_description(folder, checkpoint, plan)


def _save(state: State, path: Path) -> None:
    """By way of pinned memory, which the GPU fills many times faster, and without making other threads wait."""
    on_host = {
        name: torch.empty_like(value, device="cpu", pin_memory=True).copy_(value) if value.is_cuda else value
        for name, value in state.items()
    }
    save_file(on_host, path)
