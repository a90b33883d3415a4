"""The arithmetic of what stays on the GPU."""

import math
import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from warmtalk import InputError, Profile, UnavailableError
from warmtalk.backends.attention import ATTENTIONS
from warmtalk.backends.build import quantised_dit, reference_dit
from warmtalk.config import residency
from warmtalk.config.geometry import Size
from warmtalk.config.precision import PrecisionPlan
from warmtalk.config.residency import ALL_RESIDENT, Workload, memory_budget
from warmtalk.kernels.ops import PLAIN
from warmtalk.runtime.load import load_encoders, open_profile_checkpoint
from warmtalk.system.machine import GB
from warmtalk.weights.derived.results import is_transient
from warmtalk.weights.stand_in import StandIn

HD = Workload(Size(1280, 704), 81)


def budget(gigabytes, backend="fp8", host=math.inf, **options):
    return replace(memory_budget(Profile(), gigabytes * GB, backend, backend != "reference", **options), host=host)


def test_the_figures_are_those_of_the_published_model():
    def nbytes(*modules):
        return sum(value.nbytes for module in modules for value in module.state_dict().values())

    meta, plan = torch.device("meta"), PrecisionPlan(frozenset({"blocks.1.ffn.0", "blocks.1.self_attn.qkv"}))
    weights = StandIn("published", meta)
    checkpoint = open_profile_checkpoint(weights, Profile())
    assert checkpoint.blocks == residency.BLOCKS
    checkpoint, encoders = replace(checkpoint, blocks=2), load_encoders(weights, meta)
    assert nbytes(*encoders.text.layers, *encoders.image.layers) == pytest.approx(residency.ENCODERS, rel=0.01)
    for backend, dit in {
        "reference": reference_dit(checkpoint, meta, torch.bfloat16, ATTENTIONS["sdpa"]),
        "fp8": quantised_dit(checkpoint, meta, ATTENTIONS["sdpa"], PLAIN, plan=plan),
    }.items():
        expected = budget(80, backend, plan=plan).block_bytes[:2]
        assert [nbytes(block) for block in dit.blocks] == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("backend", ["fp8", "reference", "tensorrt"])
def test_an_h100_keeps_everything_even_for_an_hour_of_720p(backend):
    assert budget(85, backend).residency(HD._replace(audio_frames=90_000)) == ALL_RESIDENT


@pytest.mark.parametrize("backend", ["fp8", "reference"])
def test_less_memory_only_ever_adds_to_what_is_offloaded_and_the_encoders_go_first(backend):
    chosen = [budget(gigabytes, backend).require() for gigabytes in range(70, 18, -1)]
    assert chosen[0] == ALL_RESIDENT and len(chosen[-1].blocks) >= 30
    for more, less in pairwise(chosen):
        assert more.blocks <= less.blocks and (less.encoders or not less.blocks)


def test_offloaded_blocks_are_spread_out_and_the_first_block_goes_last():
    for each in budget(22).residencies[2:-1]:
        assert 0 not in each.blocks
        gaps = [later - earlier for earlier, later in pairwise(sorted(each.blocks))]
        assert not gaps or max(gaps) <= 3 * min(gaps)


def test_gpu_memory_gb_stands_for_a_card_of_that_size():
    assert memory_budget(Profile(gpu_memory_gb=22), 85 * GB, "fp8") == memory_budget(Profile(), 22 * GB, "fp8")


def test_layers_kept_in_16_bits_and_long_audio_take_room():
    plan, usual = PrecisionPlan(frozenset(f"blocks.{index}.ffn.0" for index in range(40))), budget(22).require()
    assert budget(22, plan=plan).require().host_bytes > usual.host_bytes + 2.5 * GB
    hour = budget(22).usual._replace(audio_frames=90_000)
    assert budget(22).residency(hour).host_bytes > usual.host_bytes + 3 * GB


@pytest.mark.parametrize(
    ("limits", "job", "short"),
    [(budget(22), Workload(Size(1152, 2048), 81), "GPU memory"), (budget(25, host=32 * GB), HD, "RAM")],
)
def test_a_refusal_names_what_is_short_and_a_size_of_that_shape_that_fits(limits, job, short):
    with pytest.raises(InputError, match=short) as refusal:
        limits.residency(job)
    size = Size.parse(re.search(r"(\d+x\d+) fits", str(refusal.value))[1])
    assert limits.problem(job._replace(size=size)) is None
    assert limits.problem(job._replace(size=Size(size.width + 32, size.height + 32)))
    assert size.width / size.height == pytest.approx(job.size.width / job.size.height, rel=0.03)


def test_flashtalk_keeps_no_audio_features():
    live = replace(memory_budget(Profile(model="flashtalk"), 22 * GB, "fp8", kernels=True), host=math.inf)
    assert live.residency(live.usual._replace(audio_frames=90_000)) == live.require()


def test_a_small_job_is_not_blamed_for_the_profiles_size():
    with pytest.raises(UnavailableError, match=r"profile's window of 81 frames of 720x720 .* With `sizes` of up to"):
        replace(budget(14.9), usual=Workload(Size(720, 720), 81)).residency(Workload(Size(256, 256), 81))


def test_the_encoders_must_fit_while_they_load():
    assert "GPU memory" in memory_budget(Profile(sizes=("64x64",)), 12 * GB, "fp8", kernels=True).problem()


def test_engines_are_never_streamed_and_a_full_gpu_rejects_no_kernel():
    assert budget(44).for_engines(PrecisionPlan()).require().blocks == frozenset()
    with pytest.raises(UnavailableError) as shortage:
        budget(34).for_engines(PrecisionPlan()).require()
    assert is_transient(str(shortage.value))
