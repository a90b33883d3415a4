"""The speech encoder: wav2vec2, with its features resampled to the video's frame rate before the transformer."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Wav2Vec2Model

from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME

# The convolutions run on pieces this long: over an hour of speech, the first one's output alone would be 24 GB.
PIECE = 60 * SAMPLE_RATE


@dataclass(frozen=True)
class AudioEncoder:
    model: Wav2Vec2Model

    def __call__(self, samples: Tensor) -> Tensor:
        """Every layer's output, [video frames, layers, channels], for a whole recording at 16 kHz."""
        frames = len(samples) // SAMPLES_PER_FRAME
        features = self._convolve(samples.to(self.model.device))
        x, _ = self.model.feature_projection(F.interpolate(features, frames, mode="linear", align_corners=True).mT)
        encoder = self.model.encoder
        x = encoder.layer_norm(x + encoder.pos_conv_embed(x))
        outputs = x.new_empty(frames, len(encoder.layers), x.shape[-1])
        for index, layer in enumerate(encoder.layers):
            x = layer(x)
            x = x[0] if isinstance(x, tuple) else x  # a tuple before transformers 5
            outputs[:, index] = x[0]
        return outputs

    def _convolve(self, samples: Tensor) -> Tensor:
        first, *others = self.model.feature_extractor.conv_layers
        norm = first.layer_norm

        # The first layer is normalised over all time, so its statistics take a pass of their own.
        count, total, squares = 0, samples.new_zeros(1).double(), samples.new_zeros(1).double()
        for piece in self._pieces(samples, layers=1):
            x = first.conv(piece)[0]
            variance, mean = (moment.double() for moment in torch.var_mean(x, dim=1, correction=0))
            steps = x.shape[1]
            count, total, squares = count + steps, total + steps * mean, squares + steps * (variance + mean**2)
        mean, variance = (total / count).float(), (squares / count - (total / count) ** 2).float()

        features = []
        for piece in self._pieces(samples, layers=1 + len(others)):
            x = first.activation(F.batch_norm(first.conv(piece), mean, variance, norm.weight, norm.bias, eps=norm.eps))
            for layer in others:
                x = layer(x)
            features.append(x)
        return torch.cat(features, dim=-1)

    def _pieces(self, samples: Tensor, layers: int) -> Iterator[Tensor]:
        """Pieces that overlap by just enough for the outputs of the first `layers` convolutions to join up."""
        reach, hop, config = 1, 1, self.model.config
        for kernel, stride in zip(config.conv_kernel[:layers], config.conv_stride[:layers], strict=True):
            reach, hop = reach + (kernel - 1) * hop, hop * stride
        length = PIECE // hop * hop
        for start in range(0, len(samples) - reach + 1, length):
            yield samples[None, None, start : start + length - hop + reach]
