"""The speech encoder: wav2vec2, with its features resampled to the video's frame rate before the transformer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Wav2Vec2Model
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2EncoderLayer

from warmtalk.config.settings import SAMPLE_RATE, SAMPLES_PER_FRAME

# The convolutions run on chunks this long: over an hour of speech, the first one's output alone would be 24 GB.
CHUNK_SAMPLES = 60 * SAMPLE_RATE
# Attention takes this many queries at a time, so that it can be interrupted. A GPU needs more to be kept busy.
CPU_QUERIES, GPU_QUERIES = 1024, 16384


@dataclass(frozen=True)
class AudioEncoder:
    model: Wav2Vec2Model

    def __call__(self, samples: Tensor, after_chunk: Callable[[], None] = lambda: None) -> Tensor:
        """Every layer's output, [video frames, layers, channels], for a whole recording at 16 kHz.

        `after_chunk` is called often, however long the recording is, and may raise to stop the work.
        """
        frames = len(samples) // SAMPLES_PER_FRAME
        features = self._convolve(samples.to(self.model.device), after_chunk)
        x, _ = self.model.feature_projection(F.interpolate(features, frames, mode="linear", align_corners=True).mT)
        encoder = self.model.encoder
        x = encoder.layer_norm(x + encoder.pos_conv_embed(x))
        outputs = x.new_empty(frames, len(encoder.layers), x.shape[-1])
        for index, layer in enumerate(encoder.layers):
            x = layer.layer_norm(x + _self_attention(layer, x, after_chunk))
            x = layer.final_layer_norm(x + layer.feed_forward(x))
            outputs[:, index] = x[0]
        return outputs

    def _convolve(self, samples: Tensor, after_chunk: Callable[[], None]) -> Tensor:
        first, *others = self.model.feature_extractor.conv_layers
        norm = first.layer_norm

        # The first layer is normalised over all time, so its statistics take a pass of their own.
        count, total, squares = 0, samples.new_zeros(1).double(), samples.new_zeros(1).double()
        for chunk in self._chunks(samples, layers=1):
            x = first.conv(chunk)[0]
            variance, mean = (moment.double() for moment in torch.var_mean(x, dim=1, correction=0))
            steps = x.shape[1]
            count, total, squares = count + steps, total + steps * mean, squares + steps * (variance + mean**2)
            after_chunk()
        mean, variance = (total / count).float(), (squares / count - (total / count) ** 2).float()

        features = []
        for chunk in self._chunks(samples, layers=1 + len(others)):
            x = first.activation(F.batch_norm(first.conv(chunk), mean, variance, norm.weight, norm.bias, eps=norm.eps))
            for layer in others:
                x = layer(x)
            features.append(x)
            after_chunk()
        return torch.cat(features, dim=-1)

    def _chunks(self, samples: Tensor, layers: int) -> Iterator[Tensor]:
        """Chunks that overlap by just enough for the outputs of the first `layers` convolutions to join up."""
        reach, hop, config = 1, 1, self.model.config
        for kernel, stride in zip(config.conv_kernel[:layers], config.conv_stride[:layers], strict=True):
            reach, hop = reach + (kernel - 1) * hop, hop * stride
        length = CHUNK_SAMPLES // hop * hop
        for start in range(0, len(samples) - reach + 1, length):
            yield samples[None, None, start : start + length - hop + reach]


def _self_attention(layer: Wav2Vec2EncoderLayer, x: Tensor, after_chunk: Callable[[], None]) -> Tensor:
    attention, size = layer.attention, CPU_QUERIES if x.is_cpu else GPU_QUERIES
    q, k, v = (
        linear(x).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2).contiguous()
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    attended = []
    # The remainder joins the last chunk: PyTorch would tile a short one differently, which changes the rounding.
    for queries in q.tensor_split(list(range(size, q.shape[2] - size + 1, size)), dim=2):
        attended.append(F.scaled_dot_product_attention(queries, k, v).transpose(1, 2))
        after_chunk()
    return attention.out_proj(torch.cat(attended, dim=1).flatten(2))
