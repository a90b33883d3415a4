"""The autoencoder on a GPU: the maths of `warmtalk.model.vae`, with few passes over memory.

Feature maps are [time, height, width, channels] here. A convolution's epilogue applies the norm and SiLU that belong to
the next convolution, and writes the result straight into that one's input buffer, behind its two cached frames.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import cache, partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmtalk.errors import UnavailableError
from warmtalk.kernels.vae import color as fast_color
from warmtalk.kernels.vae import convolution, hopper_convolution
from warmtalk.kernels.vae.convolution import convolve_plain
from warmtalk.kernels.vae.epilogue import Epilogue, apply_epilogue
from warmtalk.model.color import correct_color
from warmtalk.model.layers import relative_error
from warmtalk.model.stem import LATENT_CHANNELS
from warmtalk.model.vae import (
    WHOLE_FRAME,
    CausalConv,
    CausalSequential,
    Downsample,
    OnChunk,
    Region,
    ResidualBlock,
    SpatialAttention,
    Upsample,
    Vae,
    hold_last_frame,
)

log = logging.getLogger(__name__)

CHUNK_FRAMES = 8  # at full resolution, which bounds the memory
MAX_ERROR = 0.05  # bf16 costs about a fifth of this
MAX_FP16_ERROR = 0.01  # of the encoder, which is usually off by a tenth of this

Convolve = Callable[[Tensor, Tensor, Epilogue], None]


def vae_functions(vae: Vae, fast: bool, fp16_encoder: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The encoder and the decoder."""
    if not fast:
        return vae.encode, vae.decode
    return fast_encoder(vae) if fp16_encoder else encoder_in(vae, torch.float32), fast_decoder(vae)


@torch.no_grad()
def check_known_answers(vae: Vae) -> bool:
    """Compare the fast VAE and colour correction with the plain ones on a small clip, which compiles every kernel.

    Raises `UnavailableError` with the reason, and otherwise returns whether the encoder is right in fp16 too.
    """
    latent = torch.randn(LATENT_CHANNELS, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    latent = latent.to(vae.conv1.weight.device)
    try:
        frames = vae.decode(latent)
        encoded = vae.encode(frames)
        # Not `fast_encoder`, which would take a broken kernel's NaN for an overflow, and hide it.
        fp16_is_right = relative_error(encoder_in(vae, torch.float16)(frames), encoded).item() <= MAX_FP16_ERROR
        encode, decode = vae_functions(vae, True, fp16_is_right)
        corrected = [correct(frames, frames[:, :1], 1.0) for correct in (fast_color.correct_color, correct_color)]
        pairs = (decode(latent), frames), (encode(frames), encoded), corrected
        errors = [relative_error(actual, expected).item() for actual, expected in pairs]
    except Exception as failure:  # whatever Triton raises on a GPU that the kernels were not written for
        raise UnavailableError(str(failure).strip().partition("\n")[0].rstrip(".")) from failure
    for error in errors:
        if not error <= MAX_ERROR:
            raise UnavailableError(f"their answer is {error:.0%} off")
    return fp16_is_right


def fast_decoder(vae: Vae, dtype: torch.dtype = torch.bfloat16) -> Callable[..., Tensor]:
    """`vae.decode` in `dtype`, from a copy of the weights. The frames come back in fp32."""
    at_latent_size, upsampling = (_prepare(half, dtype) for half in vae.decoder.halves())

    @torch.no_grad()
    def decode(latent: Tensor, region: Region = WHOLE_FRAME, on_chunk: OnChunk = lambda _: None) -> Tensor:
        # At the latent's size the whole clip is small, and a chunk of it would not fill the GPU.
        (x,) = _run(at_latent_size, vae.from_latent(latent).to(dtype), latent.shape[1])
        x = x[..., *region]
        _, length, height, width = x.shape
        frames = latent.new_empty(3, 4 * length - 3, 8 * height, 8 * width, dtype=torch.float32)
        for chunk, target in zip(_run(upsampling, x, CHUNK_FRAMES // 4), _split(frames, CHUNK_FRAMES), strict=True):
            on_chunk(target.copy_(chunk.clamp_(-1, 1)))
        return frames

    return decode


def fast_encoder(vae: Vae) -> Callable[..., Tensor]:
    """`vae.encode` in fp16, or in fp32 for frames on which that overflows. To know which, it waits for the GPU."""
    in_fp16, make_fp32 = encoder_in(vae, torch.float16), cache(partial(encoder_in, vae, torch.float32))

    def encode(frames: Tensor, length: int | None = None) -> Tensor:
        latent = in_fp16(frames, length)  # an overflow in any layer reaches the next norm, and leaves it as NaN
        if latent.isfinite().all() or not frames.isfinite().all():
            return latent
        log.warning("The VAE's encoder overflowed in fp16. Falling back to fp32 for these frames, which is slower.")
        return make_fp32()(frames, length)

    return encode


def encoder_in(vae: Vae, dtype: torch.dtype) -> Callable[..., Tensor]:
    """`vae.encode` in `dtype`, from a copy of the weights. bf16 is too coarse for it.

    A layer reads only a few frames back. So once its input stops changing, its output soon does too, and each stage
    computes a held frame only that far. For a picture followed by 80 grey frames, that is a third of the work.
    """
    encoder = vae.encoder
    stages: list[list[_Layer]] = [[]]  # one for each resolution
    for layer in _prepare([encoder.conv1, *encoder.downsamples, *encoder.middle, encoder.head], dtype):
        stages[-1].append(layer)
        if isinstance(layer, Downsample):
            stages.append([])

    @torch.no_grad()
    def encode(frames: Tensor, length: int | None = None) -> Tensor:
        x, length = frames.to(dtype), length or frames.shape[1]
        for index, stage in enumerate(stages):
            halves_time = isinstance(stage[-1], Downsample) and stage[-1].time_conv is not None
            needed = x.shape[1] + 2 * sum(isinstance(layer, _Conv) for layer in stage)
            if halves_time:
                needed = (needed + 2) | 1  # its convolution takes the first frame, and then pairs
            x = hold_last_frame(x, min(needed, length))
            x = torch.cat([chunk.movedim(0, -1) for chunk in _run(stage, x, CHUNK_FRAMES << index)]).movedim(-1, 0)
            length = (length + 1) // 2 if halves_time else length
        return vae.to_latent(hold_last_frame(x, length).float()).contiguous()

    return encode


def _choose_kernel(weight: Tensor, dtype: torch.dtype, upsample: bool) -> tuple[Convolve, Tensor]:
    """The fastest, and the weight as it reads it. cuDNN is fast on wide convolutions, but not on upsampled frames."""
    if hopper_convolution.supports(weight, dtype):
        return hopper_convolution.convolve, hopper_convolution.pack(weight)
    if convolution.supports(weight, upsample):
        return convolution.convolve, convolution.pack(weight, upsample)
    return _cudnn_kernel(weight, upsample)


def _cudnn_kernel(weight: Tensor, upsample: bool) -> tuple[Convolve, Tensor]:
    def convolve(x: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
        apply_epilogue(convolve_plain(x, weight, upsample), epilogue)

    return convolve, weight.contiguous(memory_format=torch.channels_last_3d)


def _norm_gain(norm: nn.Module) -> Tensor:
    gamma = norm.get_parameter("gamma").detach().float().flatten()
    return gamma * len(gamma) ** 0.5


class _Conv:
    """A convolution with its weights laid out for its kernel, and what surrounds it.

    `norm` and a SiLU come before it. In a residual block the first one is `inner`, as only the second one reads it, and
    the second one adds the block's input through `shortcut`.
    """

    def __init__(
        self,
        conv: nn.Module,
        dtype: torch.dtype,
        norm: nn.Module | None = None,
        *,
        inner: bool = False,
        shortcut: nn.Module | None = None,
        upsample: bool = False,
    ) -> None:
        weight = conv.get_parameter("weight").detach().float()
        weight = weight[:, :, None] if upsample else weight
        self.outputs, self.inner, self.upsample = len(weight), inner, upsample
        self.shortcut = None if shortcut is None else deepcopy(shortcut).to(dtype)
        self.bias = conv.get_parameter("bias").detach().float()
        self.gain = None if norm is None else _norm_gain(norm)
        self.kernel, packed = _choose_kernel(weight, dtype, upsample)
        self.weight = packed.to(dtype)


_Layer = _Conv | nn.Module  # A bare `CausalConv` is the one that doubles the frames.


def _prepare(modules: Iterable[nn.Module], dtype: torch.dtype) -> list[_Layer]:
    def copy(module: nn.Module) -> nn.Module:
        module = nn.utils.convert_conv2d_weight_memory_format(deepcopy(module).to(dtype), torch.channels_last)
        return nn.utils.convert_conv3d_weight_memory_format(module, torch.channels_last_3d)

    layers: list[_Layer] = []
    for module in modules:
        match module:
            case CausalConv():
                layers.append(_Conv(module, dtype))
            case CausalSequential():
                norm, _, conv = module  # The head.
                layers.append(_Conv(conv, dtype, norm))
            case ResidualBlock():
                norm1, _, conv1, norm2, _, _, conv2 = module.residual
                layers.append(_Conv(conv1, dtype, norm1, inner=True))
                layers.append(_Conv(conv2, dtype, norm2, shortcut=module.shortcut))
            case Upsample():
                if module.time_conv is not None:
                    layers.append(copy(module.time_conv))
                layers.append(_Conv(module.resample[1], dtype, upsample=True))
            case _:
                layers.append(copy(module))
    return layers


def _split(clip: Tensor, size: int) -> tuple[Tensor, ...]:
    """Chunks of `size` frames, and the clip's first frame in front of the first."""
    return clip.tensor_split(list(range(1 + size, clip.shape[1], size)), dim=1)


def _run(layers: list[_Layer], clip: Tensor, chunk_size: int) -> Iterator[Tensor]:
    """Each chunk's output. Takes and yields [channels, time, height, width]."""
    runner, chunks = _ChunkRunner(), _split(clip, chunk_size)
    for chunk in chunks:
        yield runner.run(layers, chunk, is_last=chunk is chunks[-1])


class _ChunkRunner:
    """One clip on its way through some layers, a chunk at a time."""

    x: Tensor  # The chunk so far.
    is_last: bool

    def __init__(self) -> None:
        self.cache: dict[_Layer, Tensor] = {}  # The last frames that each temporal convolution read.
        self.buffer: Tensor | None = None  # The next convolution's input, if the last one has written it.

    def run(self, layers: list[_Layer], chunk: Tensor, is_last: bool) -> Tensor:
        self.x, self.is_last = chunk.movedim(0, -1).contiguous(), is_last
        for layer, following in pairwise([*layers, None]):
            match layer:
                case _Conv():
                    next_conv = following if isinstance(following, _Conv) and following.gain is not None else None
                    self._convolve(layer, next_conv)
                case CausalConv():
                    self._double_frames(layer)
                case Downsample():
                    self.x = layer.resample(self.x.movedim(-1, 1)).movedim(1, -1).contiguous()
                    if layer.time_conv is not None:
                        self._halve_frames(layer.time_conv)
                case SpatialAttention():
                    # In fp16 a pixel's length could overflow alone, and the norm would then give zeros and no NaN.
                    normed = F.normalize(self.x.float(), dim=-1) * _norm_gain(layer.norm)
                    self.x = self.x + layer.attend(normed.to(self.x.dtype).flatten(1, 2)).view_as(self.x)
        return self.x.movedim(-1, 0)

    def _convolve(self, conv: _Conv, next_conv: _Conv | None) -> None:
        frames, height, width, _ = self.x.shape
        scale = 2 if conv.upsample else 1
        shape = (frames, height * scale, width * scale, conv.outputs)
        source = self.x if conv.upsample else self._take_buffer(conv)

        skip = total = gain = activated = None
        if isinstance(conv.shortcut, nn.Conv3d):
            self.x = F.linear(self.x, conv.shortcut.weight.flatten(1), conv.shortcut.bias)
        if conv.shortcut is not None:
            skip = total = self.x
        elif not conv.inner:
            total = self.x = self.x.new_empty(shape)
        if next_conv is not None:
            self.buffer = self._new_buffer(next_conv, shape)
            gain, activated = next_conv.gain, self.buffer[2:]
        conv.kernel(source, conv.weight, Epilogue(conv.bias, skip, gain, total, activated))

    def _double_frames(self, conv: CausalConv) -> None:
        bypassed = int(conv not in self.cache)  # The clip's first frame bypasses the convolution.
        first, rest = self.x[:bypassed], self.x[bypassed:]
        if not len(rest):
            return
        buffer = self._new_buffer(conv, rest.shape)
        buffer[2:], self.cache[conv] = rest, buffer[-2:]
        self.x = rest.new_empty(bypassed + 2 * len(rest), *rest.shape[1:])
        self.x[:bypassed] = first
        pairs = self.x[bypassed:].unflatten(0, (-1, 2)).movedim(1, -2)  # Each half of the channels is a frame.
        y = convolve_plain(buffer, conv.weight).unflatten(-1, (2, -1))
        torch.add(y, conv.get_parameter("bias").view(2, -1), out=pairs)

    def _halve_frames(self, conv: nn.Conv3d) -> None:
        previous, self.cache[conv] = self.cache.get(conv), self.x[-1:]
        source = self.x if previous is None else torch.cat([previous, self.x])
        if len(source) > 1:
            y = conv(source[None].movedim(-1, 1))[0].movedim(0, -1).contiguous()
            self.x = torch.cat([source[:1], y]) if previous is None else y

    def _new_buffer(self, conv: _Layer, shape: tuple[int, ...]) -> Tensor:
        """The two cached frames of `conv`, and room for a chunk behind them."""
        buffer = self.x.new_empty(2 + shape[0], *shape[1:])
        if conv in self.cache:
            buffer[:2] = self.cache.pop(conv)
        else:
            buffer[:2].zero_()
        return buffer

    def _take_buffer(self, conv: _Conv) -> Tensor:
        buffer, self.buffer = self.buffer, None
        if buffer is None:
            buffer = self._new_buffer(conv, self.x.shape)
            if conv.gain is None:
                buffer[2:] = self.x
            else:
                apply_epilogue(self.x, Epilogue(gain=conv.gain, activated=buffer[2:]))
        if not self.is_last:
            self.cache[conv] = buffer[-2:].clone()
        return buffer
