"""Which weights stay on the GPU, and which are offloaded. Arithmetic alone, so that `host` and the server can ask.

docs/concepts/memory.md says how the figures were measured.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from warmtalk.config.geometry import Size
from warmtalk.config.precision import ALL_EIGHT_BIT, LINEARS, PrecisionPlan
from warmtalk.config.profile import BackendName, Profile
from warmtalk.config.settings import ResolvedSettings
from warmtalk.config.windows import latent_frames
from warmtalk.errors import InputError, UnavailableError
from warmtalk.system import machine
from warmtalk.system.machine import GB, Gpu, gigabytes

BLOCKS, WIDTH, FFN_WIDTH = 40, 5120, 13824

# Bytes of GPU memory.
CUDA_CONTEXT = 1.5 * GB  # with the kernels that the libraries load
NEVER_FREE = 1.1 * GB  # of what nvidia-smi shows: the driver and an empty context have it before we can measure
ALWAYS_RESIDENT = 2.8 * GB  # the stem, wav2vec2 and the VAE
ENCODERS = 10.5 * GB  # the layers of T5 and CLIP
BLOCK_IN_16_BITS = 0.929 * GB
ENGINE = 0.66 * GB  # with no linear in 16 bits, and with its share of the scratch buffer
CONDITIONING = 2.5 * GB  # every block's keys and values of the prompts, the picture and a window's audio
DESKTOP = 4 * GB  # up to this much in use is taken to stay so. More is taken for a server of ours, which will stop

# Bytes of RAM, beside what is offloaded.
HOST_PROCESS = 6 * GB
CALIBRATING_PROCESS = 12 * GB  # it also keeps each layer's inputs, and writes the prepared weights

NO_ROOM_FOR_GRAPHS = "cuda_graphs needs room for the whole model on the GPU: turn it off in the profile."

_LINEAR_WEIGHTS = dict.fromkeys(LINEARS, WIDTH**2) | {
    "self_attn.qkv": 3 * WIDTH**2,
    "ffn.0": FFN_WIDTH * WIDTH,
    "ffn.2": FFN_WIDTH * WIDTH,
}
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def promoted_bytes(plan: PrecisionPlan, block: int) -> int:
    """What a block's linears in 16 bits add to its size, on the GPU or on disk: a byte for each weight."""
    return sum(weights for name, weights in _LINEAR_WEIGHTS.items() if name not in plan.formats(block))


class Activations(NamedTuple):
    """Bytes at the peak of each stage. The stages take turns with the same memory."""

    loading: float  # a block is merged in fp32
    dit_per_token: float
    vae_per_pixel: float  # of one frame, since the VAE takes a clip in chunks
    vae_per_clip_pixel: float
    per_audio_frame: float = 12 * 768 * 4  # wav2vec2's features are kept for the whole job


WITH_KERNELS = Activations(loading=5 * GB, dit_per_token=130e3, vae_per_pixel=14e3, vae_per_clip_pixel=40)
PLAIN = Activations(loading=8 * GB, dit_per_token=240e3, vae_per_pixel=21e3, vae_per_clip_pixel=40)


class Workload(NamedTuple):
    """What a job's memory depends on."""

    size: Size
    window: int
    audio_frames: int = 0  # of all its speakers

    @classmethod
    def of_job(cls, settings: ResolvedSettings, frames: int, speakers: int) -> Self:
        return cls(Size.parse(settings.size), settings.window, frames * speakers)

    def __str__(self) -> str:
        return f"{self.window} frames of {self.size}"

    def peak_bytes(self, activations: Activations) -> float:
        pixels = math.prod(self.size)
        dit = activations.dit_per_token * latent_frames(self.window) * pixels / 16**2
        vae = (activations.vae_per_pixel + activations.vae_per_clip_pixel * self.window) * pixels
        return max(activations.loading, CONDITIONING + max(dit, vae)) + activations.per_audio_frame * self.audio_frames


@dataclass(frozen=True)
class Residency:
    """What is offloaded. The default is nothing."""

    encoders: bool = False
    blocks: frozenset[int] = frozenset()
    host_bytes: float = 0

    def __str__(self) -> str:
        if not self.encoders:
            return "the whole model stays on the GPU"
        blocks = f" and {len(self.blocks)} of the DiT's blocks" if self.blocks else ""
        return f"the text and picture encoders{blocks} are streamed from {gigabytes(self.host_bytes)} of host memory"


ALL_RESIDENT = Residency()


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a pipeline may take, and what it has to fit into them."""

    gpu: float
    host: float  # for all ranks together
    block_bytes: tuple[float, ...]
    activations: Activations
    usual: Workload  # the profile's largest. Room for it is always kept, so that smaller jobs move no weights
    can_offload_blocks: bool = True
    least_gpu: float = 0  # whatever is offloaded
    host_process: float = HOST_PROCESS
    ranks: int = 1

    def for_proving(self) -> "MemoryBudget":
        """The proof simulates the DiT's kernels in plain PyTorch, which takes more room."""
        return replace(self, activations=self.activations._replace(dit_per_token=PLAIN.dit_per_token))

    def for_engines(self, plan: PrecisionPlan) -> "MemoryBudget":
        """`plan` is their own. An engine owns its weights, so none can be offloaded."""
        block_bytes = tuple(ENGINE + promoted_bytes(plan, block) for block in range(len(self.block_bytes)))
        return replace(self, block_bytes=block_bytes, can_offload_blocks=False)

    def residency(self, job: Workload) -> Residency:
        """As much on the GPU as fits. Raises `InputError` if the job cannot fit, and names a size that can."""
        if problem := self.problem(job):
            self.require()  # the profile's own size may be what does not fit
            advice = f"; {size} fits" if (size := self._largest_size(job)) else ""
            raise InputError(f"A window of {job} needs {problem}{advice}.", "size")
        return self.choose(job)

    def require(self, workload: Workload | None = None) -> Residency:
        """`residency`, for work that is not a user's request: the fault is then the machine's."""
        workload = workload or self.usual
        if problem := self.problem(workload):
            size = replace(self, usual=Workload(Size(16, 16), 1))._largest_size(workload)
            raise UnavailableError(  # by "out of memory", `prove` knows that no kernel is at fault
                f"The profile's window of {workload} would run out of memory: it needs {problem}."
                + (f" With `sizes` of up to {size} in the profile, it fits." if size else "")
            )
        return self.choose(workload)

    def problem(self, workload: Workload | None = None) -> str | None:
        """The memory that the workload lacks, as the end of "it needs ...". None if it fits."""
        workload = workload or self.usual
        residency = self.choose(workload)
        if (needed := self.gpu_bytes(workload, residency)) > self.gpu:
            return f"{gigabytes(needed)} of GPU memory, and there is {gigabytes(self.gpu)}"
        if residency.encoders and (needed := self.ram_bytes(residency)) > self.host:
            return f"{gigabytes(needed)} of RAM beside this GPU, and there is {gigabytes(self.host)}"
        return None

    def _largest_size(self, workload: Workload) -> Size | None:
        """Of those that fit, and have about the workload's shape."""
        longer = max(workload.size)
        for side in range(longer - 16, 16, -16):
            size = Size(*(max(16, round(each * side / longer / 16) * 16) for each in workload.size))
            if not self.problem(workload._replace(size=size)):
                return size
        return None

    def choose(self, workload: Workload) -> Residency:
        """The residency that offloads least and fits the GPU, or else the one that offloads most."""
        return next((it for it in self.residencies if self.gpu_bytes(workload, it) <= self.gpu), self.residencies[-1])

    def gpu_bytes(self, workload: Workload, residency: Residency) -> float:
        in_flight = 2 * max(self.block_bytes) if residency.blocks else 0
        weights = ALWAYS_RESIDENT + ENCODERS + sum(self.block_bytes) - residency.host_bytes + in_flight
        activations = max(each.peak_bytes(self.activations) for each in (workload, self.usual))
        return max(self.least_gpu, CUDA_CONTEXT + weights + activations)

    def ram_bytes(self, residency: Residency) -> float:
        return self.ranks * (self.host_process + residency.host_bytes)

    @cached_property
    def residencies(self) -> list[Residency]:
        """From all resident to none. The encoders go first, since a job needs them only at its start."""
        # Any start of this order is spread evenly, so that the blocks between two copies hide each of them.
        order = sorted(range(len(self.block_bytes)), key=lambda block: block * _GOLDEN_RATIO % 1, reverse=True)
        offloaded = (order[:count] for count in range(len(order) + 1))
        with_blocks = [
            Residency(True, frozenset(blocks), ENCODERS + sum(self.block_bytes[each] for each in blocks))
            for blocks in offloaded
        ]
        return [ALL_RESIDENT, *(with_blocks if self.can_offload_blocks else with_blocks[:1])]


def expected_budget(
    profile: Profile, gpu: Gpu, backend: BackendName = "auto", plan: PrecisionPlan = ALL_EIGHT_BIT
) -> MemoryBudget:
    """Estimated from what nvidia-smi shows, for checks that run before the models are loaded."""
    if backend == "auto":
        has_no_product = profile.backend == "auto" and gpu.lacks_fp8 and not profile.compile  # INT8's is our kernel
        backend = "reference" if profile.backend == "reference" or has_no_product else "int8"  # as large as fp8
    taken = gpu.memory_used if gpu.memory_used and gpu.memory_used <= DESKTOP else 0
    free = (gpu.memory or math.inf) - NEVER_FREE - taken
    return memory_budget(profile, free, backend, profile.compile and backend != "reference", plan)


def expected_calibration_budget(profile: Profile, gpu: Gpu) -> MemoryBudget:
    return replace(expected_budget(profile, gpu, "reference"), host_process=CALIBRATING_PROCESS, ranks=1)


def memory_budget(
    profile: Profile,
    gpu_bytes: float,
    backend: BackendName,
    kernels: bool = False,
    plan: PrecisionPlan = ALL_EIGHT_BIT,
) -> MemoryBudget:
    """For the full-size model on a GPU with that much free. `kernels` are ours, in both the DiT and the VAE."""

    def block_bytes(block: int) -> float:
        in_8_bits = plan.formats(block) if backend != "reference" else []
        return BLOCK_IN_16_BITS - sum(_LINEAR_WEIGHTS[name] for name in in_8_bits)

    activations = WITH_KERNELS if kernels else PLAIN
    return MemoryBudget(
        gpu=min(gpu_bytes, (profile.gpu_memory_gb or math.inf) * GB),
        host=machine.memory_limit(),
        block_bytes=tuple(map(block_bytes, range(BLOCKS))),
        activations=activations._replace(per_audio_frame=0) if profile.model_spec.streams_audio else activations,
        usual=Workload(profile.largest_size, profile.window),
        least_gpu=CUDA_CONTEXT + ALWAYS_RESIDENT + ENCODERS,  # the encoders are loaded by way of the GPU
        ranks=profile.gpus,
    )
