"""The table of attention kernels, and the choice between its rows."""

from typing import get_args

import pytest
import torch

from tests.support.reference import CPU, relative_error
from warmtalk.backends import attention
from warmtalk.backends.attention import ATTENTIONS, AttentionKernel, WrongAnswerError, fastest_attention
from warmtalk.config.attention import ATTENTION_SPECS, AttentionName
from warmtalk.model.layers import attend


def test_the_profile_names_every_row_of_the_table():
    assert get_args(AttentionName) == ("auto", *ATTENTIONS)
    assert [(name, it.bits) for name, it in ATTENTIONS.items()] == [
        (name, it.bits) for name, it in ATTENTION_SPECS.items()
    ]


@pytest.mark.parametrize(("eight_bit", "expected"), [(True, "new"), (False, "sdpa")])
def test_a_new_row_is_chosen_by_its_data(monkeypatch, eight_bit, expected):
    new = AttentionKernel("new", attend, bits=8, needs_gpu=False)
    monkeypatch.setattr(attention, "ATTENTIONS", {"new": new} | ATTENTIONS)
    assert fastest_attention(CPU, eight_bit).name == expected


def test_the_calibration_has_one_rounding_to_measure():
    """A second would lengthen every restore, and the stored calibrations would not have measured it."""
    assert len({kernel.simulate for kernel in ATTENTIONS.values() if kernel.bits == 8}) == 1


@pytest.mark.gpu
def test_sage_takes_views_and_leaves_them_as_they_were():
    pytest.importorskip("sageattention")
    sage = attention.attention_named("sage", torch.device("cuda"))
    qkv = torch.randn(1000, 3, 4, 128, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
    qkv[:, 1] += 1  # a mean for it to remove
    before, expected = qkv.clone(), attend(*qkv.unbind(1))
    out = sage(*qkv.unbind(1))
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype) and torch.equal(qkv, before)
    assert relative_error(out, expected) < attention.MAX_ERROR


@pytest.mark.gpu
def test_a_wrong_kernel_is_refused(monkeypatch):
    monkeypatch.setitem(ATTENTIONS, "wrong", AttentionKernel("wrong", lambda q, k, v: attend(k, q, v)))
    with pytest.raises(WrongAnswerError, match="off a known answer"):
        attention.attention_named("wrong", torch.device("cuda"))
