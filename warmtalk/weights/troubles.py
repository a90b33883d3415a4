"""What makes the hard stand-ins hard: the known troubles of trained transformers, planted in random weights."""

import re
from typing import NamedTuple

from torch import Tensor


class Troubles(NamedTuple):
    """One block's. A gain of 1 is no trouble."""

    logit_deviation: float  # in both attentions
    channel_gain: float = 1  # of a few channels after each norm. The next weights are as much smaller
    query_gain: float = 1  # of a few of the queries' norm weights. The keys' are as much smaller
    token_gain: float = 1  # of a few neurons, which fire for a few tokens and make them massive


# The blocks take these in turn. The tiny model has the first three.
TROUBLES = (
    Troubles(4),
    Troubles(9, channel_gain=30, token_gain=1000),
    Troubles(25, channel_gain=1000, query_gain=8),
    Troubles(4, channel_gain=30),
    Troubles(4, token_gain=30),
    Troubles(6, channel_gain=100),
    Troubles(4, query_gain=4),
    Troubles(14),
)
USUAL_LOGIT_DEVIATION = 2  # of the plain stand-ins
LARGE_CHANNELS = slice(7, None, 1500)
LARGE_QUERY_CHANNELS = slice(40, 42)  # a pair that RoPE rotates together, so that the logits stay as they were
MASSIVE_CHANNEL, RARE_NEURONS = 77, slice(0, 4)
FIRING_THRESHOLD = 2.5  # standard deviations


def add_troubles(key: str, values: Tensor) -> None:
    """Change a stand-in's tensor in place. `key` is "<file label>/<name>"."""
    if not (in_block := re.fullmatch(r"(?:dit|lora)/.*blocks\.(\d+)\.(.+)", key)):
        return
    troubles = TROUBLES[int(in_block[1]) % len(TROUBLES)]
    name = in_block[2].replace("lora_down.", "")  # a LoRA must meet the large channels as its weight does

    if name in ("self_attn.norm_q.weight", "cross_attn.norm_q.weight"):
        values *= troubles.logit_deviation / USUAL_LOGIT_DEVIATION
    if name in ("self_attn.o.weight", "cross_attn.o.weight"):  # or the model would be chaotic, as trained ones are not
        values *= USUAL_LOGIT_DEVIATION / troubles.logit_deviation
    if name == "self_attn.norm_q.weight":
        values[LARGE_QUERY_CHANNELS] *= troubles.query_gain
    if name == "self_attn.norm_k.weight":
        values[LARGE_QUERY_CHANNELS] /= troubles.query_gain

    if name == "modulation":
        values[0, 1::3, LARGE_CHANNELS] += troubles.channel_gain - 1  # the attention's scale and the feed-forward's
    if name == "norm3.weight":
        values[LARGE_CHANNELS] *= troubles.channel_gain
    if re.fullmatch(r"(self_attn\.[qkv]|cross_attn\.q|ffn\.0)\.weight", name):
        values[:, LARGE_CHANNELS] /= troubles.channel_gain

    if troubles.token_gain > 1 and key.startswith("dit/"):
        if name == "ffn.0.weight":
            values[RARE_NEURONS] *= troubles.token_gain
        if name == "ffn.0.bias":
            values[RARE_NEURONS] = -FIRING_THRESHOLD * troubles.token_gain
        if name == "ffn.2.weight":
            values[MASSIVE_CHANNEL, RARE_NEURONS] = values.shape[0] ** 0.5  # as much as a whole token's norm
