"""The table of attention kernels, and the choice between its rows."""

from typing import get_args

import pytest
import torch

from tests.support.reference import CPU
from warmtalk.backends import attention
from warmtalk.backends.attention import ATTENTIONS, AttentionKernel, WrongAnswerError, fastest_attention
from warmtalk.config.profile import EIGHT_BIT_ATTENTIONS, AttentionName
from warmtalk.model.layers import attend


def test_the_profile_names_every_row_of_the_table():
    assert get_args(AttentionName) == ("auto", *ATTENTIONS)
    assert tuple(name for name, kernel in ATTENTIONS.items() if kernel.bits == 8) == EIGHT_BIT_ATTENTIONS


@pytest.mark.parametrize(("eight_bit", "expected"), [(True, "new"), (False, "sdpa")])
def test_a_new_row_is_chosen_by_its_data(monkeypatch, eight_bit, expected):
    new = AttentionKernel("new", attend, bits=8, needs_gpu=False)
    monkeypatch.setattr(attention, "ATTENTIONS", {"new": new} | ATTENTIONS)
    assert fastest_attention(CPU, eight_bit).name == expected


@pytest.mark.gpu
def test_a_wrong_kernel_is_refused(monkeypatch):
    monkeypatch.setitem(ATTENTIONS, "wrong", AttentionKernel("wrong", lambda q, k, v: attend(k, q, v)))
    with pytest.raises(WrongAnswerError, match="off a known answer"):
        attention.attention_named("wrong", torch.device("cuda"))
