"""The autoencoder on a GPU: the maths of `warmtalk.model.vae`, with few passes over memory.

Pictures are [time, height, width, channels] here. A convolution's epilogue applies the norm and SiLU that belong to the
next convolution, its reader, and writes the result straight behind the two frames which that reader remembers.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmtalk.kernels.vae.convolution import convolve, convolve_plain, pack
from warmtalk.kernels.vae.epilogue import Epilogue, finish
from warmtalk.model.vae import (
    EVERYWHERE,
    Attention,
    CausalConv,
    Chain,
    Down,
    History,
    Region,
    Residual,
    Up,
    Vae,
    chunks,
)


def fast_decoder(vae: Vae, dtype: torch.dtype = torch.bfloat16) -> Callable[..., Tensor]:
    """`vae.decode` in `dtype`, from a copy of the weights. The frames come back in fp32."""
    # At the latent's size the whole clip is small, and a chunk of it would not fill the GPU.
    whole, chunked = (_prepare(half, dtype) for half in vae.decoder.halves())

    @torch.no_grad()
    def decode(latent: Tensor, region: Region = EVERYWHERE) -> Tensor:
        x = _Stream().run(whole, vae.from_latent(latent).to(dtype))[..., *region]
        _, length, height, width = x.shape
        frames = latent.new_empty(3, 4 * length - 3, 8 * height, 8 * width, dtype=torch.float32)
        stream = _Stream()
        for chunk, target in zip(chunks(x, 2), chunks(frames, 8), strict=True):
            target.copy_(stream.run(chunked, chunk).clamp_(-1, 1))
        return frames

    return decode


def fast_encoder(vae: Vae) -> Callable[[Tensor], Tensor]:
    """`vae.encode` in fp32 with TF32 products, from a copy of the weights."""
    encoder = vae.encoder
    chunked = _prepare([encoder.conv1, *list(encoder.downsamples)[:-2]], torch.float32)
    whole = _prepare([*list(encoder.downsamples)[-2:], *encoder.middle, encoder.head], torch.float32)

    @torch.no_grad()
    def encode(frames: Tensor) -> Tensor:
        stream = _Stream()
        x = torch.cat([stream.run(chunked, chunk.float()) for chunk in chunks(frames, 4)], dim=1)
        return vae.to_latent(_Stream().run(whole, x)).contiguous()

    return encode


def _fuses(inputs: int, outputs: int, upsample: bool) -> bool:
    """Whether our kernel takes a convolution. cuDNN is fast on wide ones, but has to read a doubled picture whole."""
    return inputs % 16 == 0 and outputs <= (256 if upsample else 128)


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
        self.outputs, inputs = weight.shape[:2]
        self.inner, self.upsample = inner, upsample
        self.shortcut = None if shortcut is None else deepcopy(shortcut).to(dtype)
        self.bias = conv.get_parameter("bias").detach().float()
        self.gain = None if norm is None else norm.get_parameter("gamma").detach().float().flatten() * inputs**0.5
        self.fused = _fuses(inputs, self.outputs, upsample)
        weight = pack(weight, upsample) if self.fused else weight.contiguous(memory_format=torch.channels_last_3d)
        self.weight = weight.to(dtype)

    def __call__(self, x: Tensor, epilogue: Epilogue) -> None:
        if self.fused:
            convolve(x, self.weight, epilogue)
        else:
            finish(convolve_plain(x, self.weight, self.upsample), epilogue)


_Layer = _Conv | nn.Module  # A bare `CausalConv` is the one that doubles the frames.


def _prepare(modules: Iterable[nn.Module], dtype: torch.dtype) -> list[_Layer]:
    layers: list[_Layer] = []
    for module in modules:
        match module:
            case CausalConv():
                layers.append(_Conv(module, dtype))
            case Chain():
                norm, _, conv = module  # The head.
                layers.append(_Conv(conv, dtype, norm))
            case Residual():
                norm1, _, conv1, norm2, _, _, conv2 = module.residual
                layers.append(_Conv(conv1, dtype, norm1, inner=True))
                layers.append(_Conv(conv2, dtype, norm2, shortcut=module.shortcut))
            case Up():
                if module.time_conv is not None:
                    conv = deepcopy(module.time_conv).to(dtype)
                    layers.append(nn.utils.convert_conv3d_weight_memory_format(conv, torch.channels_last_3d))
                layers.append(_Conv(module.resample[1], dtype, upsample=True))
            case _:
                layers.append(deepcopy(module).to(dtype))
    return layers


class _Stream:
    """One clip on its way through some layers, a chunk at a time."""

    x: Tensor  # The chunk so far.

    def __init__(self) -> None:
        self.history: History = {}
        self.past: dict[_Layer, Tensor] = {}  # The last two frames that each convolution read.
        self.window: Tensor | None = None  # The next convolution's input, if the last one has written it.

    def run(self, layers: list[_Layer], chunk: Tensor) -> Tensor:
        """Takes and returns [channels, time, height, width]."""
        self.x = chunk.movedim(0, -1).contiguous()
        for layer, following in pairwise([*layers, None]):
            match layer:
                case _Conv():
                    reader = following if isinstance(following, _Conv) and following.gain is not None else None
                    self._convolve(layer, reader)
                case CausalConv():
                    self._double_frames(layer)
                case Down():
                    self.x = layer(self.x.movedim(-1, 0), self.history).movedim(0, -1).contiguous()
                case Attention():
                    self.x = layer(self.x.movedim(-1, 0)).movedim(0, -1).contiguous()
        return self.x.movedim(-1, 0)

    def _convolve(self, conv: _Conv, reader: _Conv | None) -> None:
        frames, height, width, _ = self.x.shape
        scale = 2 if conv.upsample else 1
        shape = (frames, height * scale, width * scale, conv.outputs)
        source = self.x if conv.upsample else self._take_window(conv)

        skip = total = gain = activated = None
        if isinstance(conv.shortcut, nn.Conv3d):
            self.x = F.linear(self.x, conv.shortcut.weight.flatten(1), conv.shortcut.bias)
        if conv.shortcut is not None:
            skip = total = self.x
        elif not conv.inner:
            total = self.x = self.x.new_empty(shape)
        if reader is not None:
            self.window = self._new_window(reader, shape)
            gain, activated = reader.gain, self.window[2:]
        conv(source, Epilogue(conv.bias, skip, gain, total, activated))

    def _double_frames(self, conv: CausalConv) -> None:
        if conv not in self.past:  # The first frame passes by, and the convolution never sees it.
            self.past[conv] = self.x.new_zeros(2, *self.x.shape[1:])
            return
        window = torch.cat([self.past[conv], self.x])
        self.past[conv] = window[-2:]
        y = convolve_plain(window, conv.weight) + conv.get_parameter("bias")
        self.x = y.unflatten(-1, (2, -1)).movedim(-2, 1).flatten(0, 1)

    def _new_window(self, conv: _Conv, shape: tuple[int, ...]) -> Tensor:
        """The two frames that `conv` remembers, and room for a chunk behind them."""
        window = self.x.new_empty(2 + shape[0], *shape[1:])
        if conv in self.past:
            window[:2] = self.past.pop(conv)
        else:
            window[:2].zero_()
        return window

    def _take_window(self, conv: _Conv) -> Tensor:
        window, self.window = self.window, None
        if window is None:
            window = self._new_window(conv, self.x.shape)
            if conv.gain is None:
                window[2:] = self.x
            else:
                finish(self.x, Epilogue(gain=conv.gain, activated=window[2:]))
        self.past[conv] = window[-2:].clone()
        return window
