"""The pipeline: from checked inputs to a generator of windows of frames."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from warmtalk.backends.cuda_graphs import graphed
from warmtalk.backends.dit import Dit
from warmtalk.config.profile import Profile
from warmtalk.config.runtime import Runtime
from warmtalk.config.settings import ResolvedSettings
from warmtalk.config.windows import WindowSpec, latent_frames
from warmtalk.errors import GenerationError, InputError
from warmtalk.kernels.vae import color as fast_color
from warmtalk.model.block import BlockContext
from warmtalk.model.color import correct_color
from warmtalk.model.stem import TimeEmbedding, grid_rope
from warmtalk.pipeline.conditioning import MASK_CHANNELS, Conditioning, Encoders
from warmtalk.pipeline.live_window import LiveHooks, WindowDropped
from warmtalk.pipeline.memory import apply_residency
from warmtalk.pipeline.sampler import Noise, denoise
from warmtalk.request.inputs import Inputs
from warmtalk.request.model_record import ModelRecord
from warmtalk.system.threads import limit_threads
from warmtalk.system.timing import Stopwatch, nvtx
from warmtalk.weights.checkpoint import Checkpoint
from warmtalk.weights.prepared import Prepared

log = logging.getLogger(__name__)

WINDOW_STATE_FORMAT = 1


@dataclass(frozen=True)
class WindowState:
    """All that one window hands to the next, and so all that a resumed job needs."""

    windows_done: int
    motion: Tensor  # the last frames, encoded
    noise: Tensor  # the random generator's state

    def to_bytes(self) -> bytes:
        counts = torch.tensor([WINDOW_STATE_FORMAT, self.windows_done])
        return save({"counts": counts, "motion": self.motion.contiguous(), "noise": self.noise})

    @classmethod
    def from_bytes(cls, data: bytes) -> "WindowState":
        stored = load(data)
        version, windows_done = stored["counts"].tolist()
        if version != WINDOW_STATE_FORMAT:
            raise GenerationError(
                f"The job was saved in format {version}, and this release reads {WINDOW_STATE_FORMAT}."
            )
        return cls(windows_done, stored["motion"].clone(), stored["noise"].clone())


class Memory(NamedTuple):
    """Bytes of one GPU."""

    reserved: int
    peak: int
    total: int


@dataclass(frozen=True)
class Window:
    index: int
    frames: np.ndarray  # the new ones: uint8, [frames, height, width, RGB]. A `LiveFeed` has taken them all
    latent: Tensor
    window_state: WindowState | None  # None after the last window
    seconds: dict[str, float]  # by stage
    memory: Memory | None  # None on a CPU


class Progress(NamedTuple):
    window: int  # from 0
    windows: int
    fraction: float  # of the whole job's DiT work


class Pipeline(ABC):
    """The models, loaded once. `warmtalk.load` makes one. It runs one job at a time."""

    profile: Profile  # as it was asked for
    runtime: Runtime  # what was selected for it
    model_record: ModelRecord | None = None  # of the files as they were loaded, for its videos

    @abstractmethod
    def describe(self) -> str:
        """The device, the backend and the attention."""

    @abstractmethod
    def windows(
        self,
        inputs: Inputs,
        resume: WindowState | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> Iterator[Window]:
        """Each window as it is made. `on_progress` is called often, and may raise to stop the job."""

    def is_loaded_for(self, settings: ResolvedSettings, speakers: int) -> bool:
        """Whether such a job would run on the backend that was loaded at the start."""
        return True

    def is_loaded(self) -> bool:
        """False once its ranks have been lost. The next job then starts new ones."""
        return True


@dataclass
class DevicePipeline(Pipeline):
    """On one device, in this process."""

    profile: Profile
    device: torch.device
    encoders: Encoders
    dit: Dit
    encode: Callable[..., Tensor]  # the VAE
    decode: Callable[..., Tensor]
    checkpoint_for: Callable[[int], Checkpoint | Prepared]  # with the adapter for that many speakers
    runtime: Runtime = field(kw_only=True)
    _speakers: int | None = field(default=1, init=False)

    def __post_init__(self) -> None:
        self._replay = graphed(self.dit.velocity) if self.profile.cuda_graphs else None

    def describe(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{where}, {self.dit.backend} backend, {self.dit.attention} attention"

    def windows(
        self,
        inputs: Inputs,
        resume: WindowState | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> Iterator[Window]:
        with closing(self._windows(inputs, resume, on_progress)) as windows:
            # The limit is lifted while the caller has a window.
            yield from iter(limit_threads(self.profile.tiny)(partial(next, windows, None)), None)

    @torch.no_grad()
    def _windows(
        self, inputs: Inputs, resume: WindowState | None, on_progress: Callable[[Progress], None]
    ) -> Generator[Window, None, None]:
        settings, stopwatch = inputs.settings, Stopwatch(self.device)
        if inputs.model != self.profile.model_spec:
            raise InputError(
                f"These inputs were read for {inputs.model.name}: give read_inputs the pipeline's profile."
            )
        if settings.takes > 1:
            raise InputError("A run of windows is one take: run each of inputs.takes() in turn.", "takes")
        lengths = [window_spec.length for window_spec in inputs.planned_windows()]
        planned = len(lengths)
        first = resume.windows_done if resume else 0
        noise = Noise(settings.seed, self.device)
        if resume:
            noise.generator.set_state(resume.noise)

        def report(index: int, fraction: float) -> None:
            count = planned or index + 1  # a live session has no length
            on_progress(Progress(index, count, (index + fraction) / count))

        def report_setup() -> None:
            if self.device.type == "cuda":  # or all of the work would be queued before anyone could stop it
                torch.cuda.synchronize(self.device)
            report(first, 0)

        report(first, 0)
        with stopwatch.stage("condition"):
            self._make_room(inputs)
            self.use_adapter(inputs.speakers)
            conditioning = Conditioning(inputs, self.encoders, self.dit, self.encode, self.device, report_setup, first)
            motion = resume.motion.to(self.device) if resume else conditioning.kept_motion()
            torch.cuda.empty_cache()  # or the DiT's memory comes on top of what encoding the picture left cached

        correct = fast_color.correct_color if self.runtime.fast_vae else correct_color

        def download(frames: Tensor) -> np.ndarray:
            finite, pixels = latent.isfinite().all() & frames.sum().isfinite(), _download(frames)
            if not finite:
                raise GenerationError(
                    f"Window {index + 1} of {planned or 'the session'} came out with values that are not finite "
                    f"({self.describe()}), so no video was made."
                )
            return pixels

        def download_chunk(chunk: Tensor) -> np.ndarray:
            return download(conditioning.correct_colors(chunk, correct)[0])

        for index, window_spec in enumerate(inputs.window_specs(first), first):
            live = LiveHooks(inputs.live, window_spec.new, download_chunk, self.device) if inputs.live else None
            if window_spec.motion is not None:
                with stopwatch.stage("encode"):
                    motion = conditioning.encode_motion(window_spec.motion) if len(window_spec.motion) else None
            try:
                on_step = partial(report, index)
                latent = self._denoise(inputs, conditioning, window_spec, motion, noise, stopwatch, on_step, live)
                noise_state = noise.generator.get_state()
                next_length = lengths[index + 1] if index + 1 < planned else settings.window
                noise.prefetch((len(latent), latent_frames(next_length), *latent.shape[2:]))
                with stopwatch.stage("decode"):
                    needed = latent[:, : latent_frames(window_spec.new.stop)]  # the last window may not need them all
                    frames = self.decode(needed, on_chunk=live.on_chunk) if live else self.decode(needed)
            except WindowDropped:
                stopwatch = Stopwatch(self.device)
                continue
            if live:  # which has handed out its frames already
                frames = frames[:, -settings.motion_frames :]
            with stopwatch.stage("color"):
                frames, motion_frames = conditioning.correct_colors(frames, correct)
            with stopwatch.stage("encode"):  # up to here, the host has only queued work
                motion = None if window_spec.last else self.encode(motion_frames)
            with stopwatch.stage("download"):
                on_host = latent.to("cpu", non_blocking=True)  # has arrived once the stopwatch has been read
                pixels = np.empty((0, *frames.shape[2:], 3), np.uint8) if live else download(frames[:, window_spec.new])
                del frames, motion_frames
            window_state = None if motion is None else WindowState(index + 1, motion.cpu(), noise_state)
            yield Window(index, pixels, on_host, window_state, stopwatch.read(), _gpu_memory(self.device))

    def _denoise(
        self,
        inputs: Inputs,
        conditioning: Conditioning,
        window_spec: WindowSpec,
        motion: Tensor | None,
        noise: Noise,
        stopwatch: Stopwatch,
        report: Callable[[float], None],
        live: LiveHooks | None,
    ) -> Tensor:
        with stopwatch.stage("condition"):
            fold_audio = self._replay is None  # a graph would copy the folded audio
            condition, branches = conditioning.window(window_spec, fold_audio=fold_audio)
            source, mask = conditioning.source_latent(window_spec.length), conditioning.latent_mask
            prefix = condition[MASK_CHANNELS:, :1] if motion is None else motion
            if source is not None and mask is not None and (motion is None or not window_spec.new.start):
                prefix = source[:, : latent_frames(window_spec.new.start or 1)]  # a shot starts, or a retake does
            shape = torch.Size([len(prefix), *condition.shape[1:]])
            rope = grid_rope(shape, self.device)
        done, total = 0, inputs.settings.steps * len(branches) * len(self.dit.blocks)

        def advance(blocks: int = 1) -> None:
            nonlocal done
            done += blocks
            report(done / total)
            if live:
                live.after_block(max_queued=0 if self._replay else 1)  # a graph is a whole forward

        def forward(latent: Tensor, time: TimeEmbedding, contexts: Sequence[BlockContext]) -> Tensor:
            if self._replay is None:
                return self.dit.velocity(latent, condition, time, rope, contexts, after_block=advance)
            advance(len(self.dit.blocks))
            return self._replay(latent, condition, time, rope, list(contexts))

        def predict(latent: Tensor, step: int) -> list[Tensor]:
            with nvtx(f"step {step}"):
                return [forward(latent, conditioning.times[step], contexts) for contexts in branches]

        with stopwatch.stage("denoise"):
            draw = partial(noise.draw, shape)
            return denoise(draw, prefix, predict, inputs.settings, inputs.model.renoises, source, mask)

    def _make_room(self, inputs: Inputs) -> None:
        """A job larger than the profile's sizes offloads more of the model, and the next one brings that back."""
        if self.runtime.budget and not self._replay:  # a graph has recorded where each weight is
            residency = self.runtime.budget.residency(inputs.workload)
            if apply_residency(residency, self.encoders, self.dit.blocks, self.device):
                log.warning("To make room for this job, %s.", residency)

    def use_adapter(self, speakers: int) -> None:
        if speakers != self._speakers:
            checkpoint = self.checkpoint_for(speakers)
            self._speakers = None  # if the swap is cut short, neither adapter is in place
            self.dit.swap_adapter(checkpoint)
            self._speakers = speakers


def _gpu_memory(device: torch.device) -> Memory | None:
    if device.type != "cuda":
        return None
    total = torch.cuda.get_device_properties(device).total_memory
    return Memory(torch.cuda.memory_reserved(device), torch.cuda.max_memory_reserved(device), total)


def _download(frames: Tensor) -> np.ndarray:
    pixels = ((frames + 1) / 2 * 255).clamp(0, 255).to(torch.uint8).permute(1, 2, 3, 0).contiguous()
    return torch.empty_like(pixels, device="cpu", pin_memory=pixels.is_cuda).copy_(pixels).numpy()
