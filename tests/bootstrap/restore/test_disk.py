"""The sizes that the disk is checked for are those of the full-size model."""

import pytest
import torch

from bootstrap.restore.disk import LARGEST_DIT, dit_size
from warmtalk import Profile
from warmtalk.backends.quantised import quantise_block
from warmtalk.config.precision import LINEARS, PrecisionPlan
from warmtalk.runtime.load import open_profile_checkpoint
from warmtalk.weights.stand_in import StandIn


def test_the_prepared_weights_are_as_large_as_predicted():
    meta = torch.device("meta")
    checkpoint = open_profile_checkpoint(StandIn("published", meta), Profile(lora_scale=0))
    stem, block = checkpoint.read_stem(meta), checkpoint.read_block(0, meta)
    for promoted in (), ("cross_attn.k", "ffn.2"), LINEARS:
        plan = PrecisionPlan(frozenset(f"blocks.{index}.{name}" for index in range(40) for name in promoted))
        stored = [*stem.values(), *40 * [*quantise_block(block, plan.formats(0)).values()]]
        assert dit_size(plan) == pytest.approx(sum(tensor.nbytes for tensor in stored), rel=0.005)
    assert dit_size(plan) == pytest.approx(LARGEST_DIT, rel=0.005)
