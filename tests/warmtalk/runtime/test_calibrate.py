"""The calibration catches faults in an attention that one norm over all heads would hide, and passes our kernel."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.activations import trained_activations, widened
from tests.support.engines import random_inputs
from tests.support.reference import PORTRAIT, relative_error
from warmtalk import Profile
from warmtalk.kernels.attention import hopper
from warmtalk.model.layers import attend
from warmtalk.runtime.calibrate import calibrate
from warmtalk.runtime.observer import centred, centred_attention, linear_error, worst_head_error

MAX_LAYER_ERROR = Profile().max_layer_error


def attention_error(attention, q, k, v):
    return worst_head_error(attention(q.float(), k.float(), centred(v)), centred_attention(q, k, v))


@pytest.fixture(scope="module")
def qkv():
    """40 heads, whose values share a mean as trained ones do."""
    q, k, v = torch.randn(3, 256, 40, 128, generator=torch.Generator().manual_seed(0))
    return q, k, v + 3


@pytest.fixture(params=["simulation", pytest.param("kernel", marks=pytest.mark.gpu)])
def ours(request):
    if request.param == "simulation":
        return hopper.simulate
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return lambda *qkv: hopper.attend(*(x.to("cuda", torch.bfloat16) for x in qkv)).cpu()


def ignoring_its_scores(q, k, v):
    return v.mean(0).expand_as(q)


def with_one_bad_head(q, k, v):
    attended = attend(q, k, v).clone()
    attended[:, 7] *= 0.4
    return attended


@pytest.mark.parametrize(("faulty", "expected"), [(ignoring_its_scores, 1.0), (with_one_bad_head, 0.6)])
def test_a_fault_that_one_norm_would_pass_is_caught(qkv, faulty, expected):
    assert relative_error(faulty(*qkv), attend(*qkv)) < MAX_LAYER_ERROR
    assert attention_error(faulty, *qkv).item() == pytest.approx(expected, abs=0.01)


def test_our_attention_passes_on_random_activations(qkv, ours):
    assert attention_error(ours, *qkv) < MAX_LAYER_ERROR


def test_our_attention_passes_on_trained_activations(ours):
    try:
        layers = trained_activations(PORTRAIT)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    errors = [attention_error(ours, *widened(layer)).item() for layer in layers]
    assert len(errors) == 12 and max(errors) < MAX_LAYER_ERROR / 2, errors


@pytest.mark.parametrize("outlier", [np.s_[:, 5], np.s_[5], np.s_[5, 5]], ids=["channel", "token", "value"])
def test_an_outlier_in_a_linears_output_hides_no_error_and_its_own_is_not_hidden(outlier):
    expected, noise = torch.randn(2, 512, 1024, generator=torch.Generator().manual_seed(0))
    assert linear_error(expected + 0.2 * noise, expected) == pytest.approx(0.2, rel=0.01)
    expected[outlier] = 10_000
    assert relative_error(expected + 0.2 * noise, expected) < 0.02
    assert linear_error(expected + 0.2 * noise, expected) == pytest.approx(0.2, rel=0.05)
    wrong = expected.clone()
    wrong[outlier] *= 1.2
    assert linear_error(wrong, expected) == pytest.approx(0.2, rel=0.05)


def test_a_feed_forward_whose_bound_is_loose_is_too_far_off_in_fp8(tiny_pipeline):
    def error(loosen):
        pipeline = replace(tiny_pipeline(), dit=deepcopy(tiny_pipeline().dit))
        pipeline.dit.blocks[1].ffn[0].bias[0] -= loosen  # which GELU turns to zero, so no true maximum changes
        inputs = random_inputs(pipeline.profile, size="32x32", window=13, steps=1)
        return calibrate(pipeline, inputs, lambda *_: None).measurements.linear_errors["blocks.1.ffn.2"]["fp8"]

    assert error(10) < MAX_LAYER_ERROR < error(1e6)
