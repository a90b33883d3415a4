"""The table of self-attention kernels, as far as choosing one needs it. `backends/attention.py` has their code."""

from typing import Literal, NamedTuple

AttentionName = Literal["auto", "hopper", "cudnn", "sage", "xformers", "flash-attn", "sdpa"]


class AttentionSpec(NamedTuple):
    # Ours needs a Hopper GPU, where it is taken first. Another package's is taken only once a restore has timed it.
    source: Literal["ours", "torch", "package"]
    bits: int = 16
    recordable: bool = True  # a CUDA graph silently leaves out a kernel that launches on the default stream


# Until they are timed, this is the order of their expected speed. The last runs anywhere.
ATTENTION_SPECS: dict[AttentionName, AttentionSpec] = {
    "hopper": AttentionSpec("ours", bits=8),
    "cudnn": AttentionSpec("torch"),
    "sage": AttentionSpec("package", bits=8, recordable=False),
    "xformers": AttentionSpec("package"),
    "flash-attn": AttentionSpec("package"),
    "sdpa": AttentionSpec("torch"),
}
*_, PORTABLE_ATTENTION = ATTENTION_SPECS


def attentions_from(*sources: str) -> list[AttentionName]:
    return [name for name, spec in ATTENTION_SPECS.items() if spec.source in sources]
