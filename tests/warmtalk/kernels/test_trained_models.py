"""On trained transformers, our rotated INT8 leaves at most half of FP8's error. It downloads about 1.5 GB."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from tests.support.reference import PORTRAIT, SPEECH
from warmtalk import Profile, Settings, read_inputs
from warmtalk.kernels.formats import FP8, INT8, plain_quantise
from warmtalk.kernels.gemm.plain import emulated_linear
from warmtalk.model.layers import relative_error

pytestmark = pytest.mark.soak

TEXT = (
    "A woman in a bright kitchen looks into the camera and explains, slowly and with many gestures, how her "
    "grandmother baked bread in 1952: two cups of rye flour, a spoon of salt, and a whole night's patience."
)


def vision(name):
    model, processor = (
        transformers.Dinov2Model.from_pretrained(name),
        transformers.BitImageProcessor.from_pretrained(name),
    )
    return model, processor(Image.open(PORTRAIT).convert("RGB"), return_tensors="pt")


def speech(name):
    (waveform,) = read_inputs(PORTRAIT, SPEECH, Settings(), Profile(tiny=True)).waveforms
    normed = (waveform - waveform.mean()) / np.std(waveform)
    return transformers.Wav2Vec2Model.from_pretrained(name), {"input_values": torch.from_numpy(normed)[None]}


def text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return transformers.T5EncoderModel.from_pretrained(name), tokenizer(TEXT, return_tensors="pt")


def with_rounded_linears(model, format):
    def rounded(linear, arguments, output):
        x, weight = (plain_quantise(each, format) for each in (arguments[0].flatten(0, -2), linear.weight))
        bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias
        return emulated_linear(x, weight, bias).view_as(output)

    model = deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(rounded)
    return model


@pytest.mark.parametrize(
    ("load", "name"),
    [(vision, "facebook/dinov2-small"), (speech, "facebook/wav2vec2-base-960h"), (text, "google/flan-t5-base")],
)
@torch.no_grad()
def test_int8_has_at_most_half_the_error_of_fp8(load, name):
    try:
        model, inputs = load(name)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    exact = model.eval()(**inputs).last_hidden_state
    fp8, int8 = (
        relative_error(with_rounded_linears(model, format)(**inputs).last_hidden_state, exact) for format in (FP8, INT8)
    )
    print(f"\n{name}: FP8 {fp8:.4f}, rotated INT8 {int8:.4f}")
    assert 0 < int8 <= fp8 / 2
