"""The DiT on engines, with a self-attention of ours between each and the next."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.backends.attention import AttentionKernel
from warmtalk.backends.build import OnBlock, load_stem
from warmtalk.backends.dit import Dit, Loop
from warmtalk.backends.tensorrt import library
from warmtalk.backends.tensorrt.answers import KnownInput
from warmtalk.backends.tensorrt.graph import trt_type
from warmtalk.config.engine_spec import EngineSpec
from warmtalk.config.profile import TENSORRT
from warmtalk.errors import UnavailableError
from warmtalk.model.block import KV, BlockContext
from warmtalk.model.layers import split_heads
from warmtalk.model.stem import TEXT_ROWS, TimeEmbedding
from warmtalk.weights.checkpoint import Checkpoint, State
from warmtalk.weights.derived.engine_build import EngineBuildConfig, plan_path
from warmtalk.weights.prepared import Prepared


class EngineResources:
    """What all engines share, as they run one after another: a stream and one scratch buffer."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise UnavailableError("Engines run only on a CUDA GPU, and PyTorch sees none.")
        self.stream = torch.cuda.Stream(device)  # on the default stream, TensorRT would wait for the GPU at each call
        self.scratch_bytes = 256  # the most that any engine needs

    def scratch(self) -> Tensor:
        """Taken for one forward at a time, so that the VAE can use the same memory."""
        return torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.stream.device)


class Engine:
    def __init__(self, path: Path, resources: EngineResources) -> None:
        self.name, self.bytes, self.resources = path.name, path.stat().st_size, resources
        self._engine = engine = _deserialise(path)
        self._context, self._config = library.new_context(engine)
        library.checked(self._context, f"set up {path}")
        resources.scratch_bytes = max(resources.scratch_bytes, engine.device_memory_size_v2)
        self._bound_scratch = (0, 0)
        self._inputs: dict[str, tuple[Any, tuple[int, ...]]] = {}
        self._outputs: dict[str, tuple[int, ...]] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_mode(name) == library.module().TensorIOMode.INPUT:
                self._inputs[name] = engine.get_tensor_dtype(name), tuple(engine.get_tensor_shape(name))
            else:
                self._outputs[name] = tuple(engine.get_tensor_shape(name))

    def __call__(self, available: State, scratch: Tensor) -> State:
        """Queue a run on those of `available` that this engine takes. The host does not wait for it."""
        stream = self.resources.stream
        inputs = {name: available[name].contiguous() for name in self._inputs}
        for name, x in inputs.items():  # TensorRT sees only addresses, so a wrong shape would read other memory
            if (trt_type(x.dtype), tuple(x.shape)) != self._inputs[name] or x.device != scratch.device:
                raise ValueError(f"{self.name} takes {name} as {self._inputs[name]}, not {x.dtype} {list(x.shape)}.")
        outputs = {name: scratch.new_empty(shape, dtype=torch.bfloat16) for name, shape in self._outputs.items()}
        memory = scratch.data_ptr(), len(scratch)
        if memory != self._bound_scratch:  # PyTorch mostly hands out the same block again
            self._context.set_device_memory(*memory)
            self._bound_scratch = memory
        for name, x in (inputs | outputs).items():
            library.checked(self._context.set_tensor_address(name, x.data_ptr()), f"bind {name} of {self.name}")
        # Each stream waits for the other, so PyTorch may reuse any of this memory as if there were only its own.
        ours = torch.cuda.current_stream(scratch.device)
        stream.wait_stream(ours)
        queued = self._context.execute_async_v3(stream.cuda_stream)
        ours.wait_stream(stream)
        library.checked(queued, f"run {self.name}")
        return outputs

    def layers(self) -> str:
        """TensorRT's account of the kernels that it chose, as JSON."""
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = self._context
        return inspector.get_engine_information(library.module().LayerInformationFormat.JSON) or "{}"


@dataclass(frozen=True)
class EngineDit(Dit):
    """Its blocks are engines, which make their own keys: what stands for keys here is the rows they are made from."""

    blocks: Sequence[Any]
    entry: Engine
    spec: EngineSpec

    def text_kv(self, encoded: Tensor) -> list[KV]:
        padded = F.pad(encoded.float(), (0, 0, 0, TEXT_ROWS - len(encoded)))
        return self._for_each_block(self.stem.text_embedding(padded))

    def image_kv(self, encoded: Tensor) -> list[KV]:
        return self._for_each_block(self.stem.embed_image(encoded))

    def audio_kv(self, voices: Sequence[Tensor], start: int, latent_frames: int) -> list[KV]:
        (voice,) = voices
        return self._for_each_block(self.stem.embed_audio(voice, start, latent_frames))

    def _velocity(self, latent: Tensor, condition: Tensor, time: TimeEmbedding, rope: Tensor, loop: Loop) -> Tensor:
        constants, scratch = {"time": time.blocks, "rope": rope}, self.entry.resources.scratch()

        def run_block(engine: Engine, previous: State, attention: AttentionKernel, context: BlockContext) -> State:
            q, k, v = (split_heads(previous.pop(name)) for name in "qkv")
            attended = attention(q, k, v).flatten(1)
            del q, k, v  # 1 GB that the engine's outputs can use
            tokens = {"text": context.text.k, "image": context.image.k, "audio": context.audio.k}
            return engine(constants | tokens | {"x": previous.pop("y"), "attended": attended}, scratch)

        outputs = {"y": self.stem.patchify(latent, condition).to(self.dtype)}
        outputs |= self.entry(constants | {"x": outputs["y"]}, scratch)
        return self.stem.velocity(loop(run_block, outputs)["y"], time, latent.shape)

    @property
    def bytes(self) -> int:
        """About what the engines take on the GPU, which PyTorch does not count."""
        return sum(engine.bytes for engine in (self.entry, *self.blocks))

    def _for_each_block(self, rows: Tensor) -> list[KV]:
        rows = rows.to(self.dtype)
        return [KV(rows, rows[:0])] * len(self.blocks)


def engine_dit(
    folder: Path,
    source: Checkpoint | Prepared,
    device: torch.device,
    attention: AttentionKernel,
    on_block: OnBlock | None = None,
) -> EngineDit:
    """Only the stem is read from `source`."""
    build_config, resources, engines = EngineBuildConfig.read(folder), EngineResources(device), []
    stem = load_stem(source, device)  # first, or it would settle in the scratch buffer's memory and split it
    torch.cuda.empty_cache()  # TensorRT cannot take what PyTorch has freed but kept
    warm_up = KnownInput.draw(source.stem_sizes, build_config.spec, device).expanded()
    for plan in build_config.plans:
        engines.append(Engine(plan_path(folder, plan), resources))
        engines[-1](warm_up, resources.scratch())  # a first run loads its kernels, which no job should wait for
        if on_block and plan >= 0:
            on_block(plan + 1, build_config.blocks)
    entry, *blocks = engines
    return EngineDit(TENSORRT, stem, blocks, [attention] * len(blocks), torch.bfloat16, entry, build_config.spec)


def _deserialise(path: Path) -> Any:
    """From a map, since reading a plan into fresh memory takes longer than loading it."""
    if not path.stat().st_size:
        raise UnavailableError(f"{path} is empty.")
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # read in one go, and not a page fault at a time
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ) as plan:
        return library.checked(_runtime().deserialize_cuda_engine(plan), f"load {path}")


@cache
def _runtime() -> Any:
    return library.checked(library.module().Runtime(library.logger()), "start")
