"""Each version of the attention to the text and the image is as close to float64 as its output type allows."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.reference import relative_error
from warmtalk.kernels.fused import cross_attention, hopper_cross_attention
from warmtalk.kernels.fused.rows import row_norms
from warmtalk.model.block import KV
from warmtalk.model.layers import EPS, split_heads


def inputs(tokens, heads, text_keys, image_keys, device):
    torch.manual_seed(tokens)

    def normal(rows):
        return torch.randn(rows, heads * 128, device=device).bfloat16()

    q, weight = normal(tokens) * (0.5 + normal(tokens)[:, :1].abs()), 0.5 + torch.rand(heads * 128, device=device)
    text = KV(split_heads(normal(text_keys)), split_heads(normal(text_keys)), torch.randn(text_keys, device=device))
    return q, row_norms(q), weight, text, KV(split_heads(normal(image_keys)), split_heads(normal(image_keys)))


def exact(q, _, weight, text, image):
    q = split_heads(F.rms_norm(q.double(), weight.shape, weight.double(), EPS))

    def attend(k, v, bias):
        logits = torch.einsum("thc,khc->thk", q, k.double()) / 128**0.5 + (0 if bias is None else bias)
        return torch.einsum("thk,khc->thc", logits.softmax(dim=-1), v.double())

    return (attend(*text) + attend(*image)).flatten(1)


def assert_close_to_exact(attend, *shape_and_device):
    args = inputs(*shape_and_device)
    wanted, (values, scale) = exact(*args), attend(*args, True)
    assert relative_error(attend(*args, False), wanted) <= 0.006
    assert relative_error(values.double() * scale, wanted) <= (0.028 if wanted.numel() > 5000 else 2**-4)


def test_the_plain_version():
    assert_close_to_exact(cross_attention.plain_cross_attention, 50, 2, 64, 257, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("module", [cross_attention, hopper_cross_attention], ids=["triton", "hopper"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1),
        (72, 2, 64, 257),
        (129, 40, 128, 257),
        (3001, 40, 64, 257),
        (3001, 40, 192, 257),
        (900, 9, 512, 65),
    ],
    ids=str,
)
def test_the_kernels(hopper_gpu, module, shape):
    assert_close_to_exact(module.cross_attention, *shape, hopper_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("where", ["query", "key", "value"])
def test_a_nan_reaches_the_output(hopper_gpu, where, fp8):
    q, norms, weight, text, image = inputs(200, 2, 64, 257, hopper_gpu)
    {"query": split_heads(q), "key": text.k, "value": image.v}[where][5, 1, 77] = torch.nan
    out = hopper_cross_attention.cross_attention(q, norms, weight, text, image, fp8)
    assert (out.values.float() * out.scale if fp8 else out)[5, 128 + 77].isnan()
