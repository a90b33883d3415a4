"""Hopper attention: the plain version is close to exact attention, and the kernels equal the plain version."""

import threading

import pytest
import torch

from warmtalk.errors import UnavailableError
from warmtalk.kernels.attention import hopper, hopper_plain
from warmtalk.model.speakers import coverage

gpu = pytest.mark.gpu
HARD_CASES = {"normal": 0.045, "flat": 0.005, "offset": 0.045}
SAME = 0.004  # between kernel and plain version: bf16's rounding, and a few codes that fall the other way


@pytest.fixture(params=["plain", pytest.param("kernel", marks=gpu)])
def attention(request):
    """Either version, taking and giving tensors on the CPU."""
    if request.param == "plain":
        return hopper.simulate
    device = request.getfixturevalue("hopper_gpu")
    return lambda *qkv: hopper.attend(*(x.to(device) for x in qkv)).cpu()


def inputs(tokens, heads, case="normal", device="cpu"):
    """q, k and v as views of one tensor."""
    torch.manual_seed(tokens)
    product = torch.randn(tokens, 3, heads, 128, device=device)
    q, k, v = product.unbind(1)
    if case == "flat":
        q *= 0.3
        v += 3
    if case == "offset":
        q *= 2
        k += 5 * torch.randn(heads, 128, device=device)
    return product.bfloat16().unbind(1)


def random_norm_rope(tokens, heads, device="cpu"):
    angles = torch.rand(tokens, 64, device=device) * 2 * torch.pi
    weights = torch.rand(2, heads * 128, device=device) + 0.5
    return hopper.NormRope(*weights, torch.stack([angles.cos(), angles.sin()], -1))


def exact(q, k, v):
    heads = zip(*(x.double().unbind(1) for x in (q, k, v)), strict=True)
    return torch.stack([(q @ k.T / 128**0.5).softmax(-1) @ v for q, k, v in heads], 1)


def error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


@pytest.mark.parametrize("tokens", [1, 63, 129, 1000])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases(attention, case, tokens):
    qkv = inputs(tokens, 3, case)
    assert error(attention(*qkv), exact(*qkv)) <= HARD_CASES[case]


def test_large_channels_of_q_and_k_cost_sharp_attention_nothing(attention):
    """A trained norm's weights are this uneven. Without the rotation, the error is 0.06."""
    q, k, v = inputs(1000, 2)
    for x in q, k:
        x *= 2.4
        x[..., [4, 5, 70, 71]] *= 5
    assert error(attention(q, k, v), exact(q, k, v)) <= 0.045


@pytest.mark.parametrize("magnitude", [0, 1e-25, 1e30])
def test_values_of_any_magnitude(attention, magnitude):
    q, k, v = inputs(300, 2)
    v = v * magnitude
    wanted = exact(q, k, v)
    assert (attention(q, k, v) - wanted).norm() <= 0.045 * wanted.norm()


def test_an_outlying_value_spoils_neither_the_centre_nor_other_tiles(attention):
    q, k, v = inputs(1000, 2)
    q[..., 0], k[:128, :, 0] = 8, -60  # nobody attends to the first tile
    k[0, :, 1:], v[0] = 0, 1e6
    k[128:, :, 0] = 0
    assert error(attention(q, k, v), exact(q, k, v)) <= 0.06


def test_many_faint_keys_count_beside_one_strong_key(attention):
    """Each is 2^-20 of the strongest, which FP8 would round to nothing under one scale for the whole row."""
    q, k, v = (torch.zeros(2048, 1, 128, dtype=torch.bfloat16) for _ in range(3))
    q[..., 0], k[-1, :, 0] = 8, 20
    v[:512] = 1
    assert error(attention(q, k, v), exact(q, k, v)) <= 0.045


def test_padding_never_outscores_the_key_that_it_repeats(attention):
    """With logits in the thousands, one rounding of a key is enough to leave every real key with no weight."""
    q, k, v = inputs(240, 48)
    assert attention(q * 50, k * 50, v).isfinite().all()


def test_scores_that_keep_rising(attention):
    q, k, v = inputs(1500, 2)
    q[..., 0] = 8
    k[..., 0] = (torch.arange(1500) // 128)[:, None] * 4
    assert error(attention(q * 4, k, v), hopper.simulate(q * 4, k, v)) <= SAME
    assert error(attention(q, k, v), exact(q, k, v)) <= 0.08


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", range(3), ids=list("qkv"))
@pytest.mark.parametrize("token", [0, 205, 299])
def test_nan_and_infinity_reach_the_output(attention, token, where, bad):
    qkv = inputs(300, 2)
    qkv[where][token, 1, 77] = bad
    out = attention(*qkv)
    assert not out[token if where == 0 else slice(None), 1, 77].isfinite().any()
    assert out[:, 0].isfinite().all()


def test_norm_rope_is_a_norm_over_all_heads_and_a_complex_product():
    (q, k, _), norm_rope = inputs(5, 3), random_norm_rope(5, 3)
    normed = (
        q.double() / (q.double().square().mean((1, 2), keepdim=True) + 1e-6).sqrt() * norm_rope.q_weight.view(3, 128)
    )
    wanted = torch.view_as_complex(normed.unflatten(2, (64, 2))) * torch.view_as_complex(norm_rope.rope)[:, None]
    assert error(norm_rope.apply(q, k)[0], torch.view_as_real(wanted).flatten(2)) < 1e-6


def test_another_device_is_refused_by_name():
    with pytest.raises(UnavailableError, match=r"H100.*cpu"):
        hopper.check("cpu")


def test_wrong_shapes_and_types_are_refused():
    q, k, v = inputs(5, 2)
    for arguments, message in [
        ((q[..., :64], k, v), "q must be"),
        ((q[:0], k[:0], v[:0]), "not empty"),
        ((q, k[:4], v), "k must be"),
        ((q, k, v.half()), "v must be.*float16"),
        ((q, k, v, random_norm_rope(4, 2)), "rope must be"),
        ((q, k, v, random_norm_rope(5, 1)), "q_weight must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            hopper.pack(*arguments)


def unswizzled(matrix):
    """[..., rows, 128 bytes] with the 16-byte pieces of each row back in order."""
    rows = torch.arange(matrix.shape[-2], device=matrix.device)[:, None]
    return matrix[..., rows, torch.arange(128, device=matrix.device) ^ (rows % 8 * 16)]


@gpu
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (129, 2), (1000, 11), (400, 40)])
@pytest.mark.parametrize("with_norm_rope", [False, True])
def test_packing_equals_the_plain_version(hopper_gpu, tokens, heads, with_norm_rope):
    q, k, v = inputs(tokens, heads, "offset", hopper_gpu)
    norm_rope = random_norm_rope(tokens, heads, hopper_gpu) if with_norm_rope else None
    packed = hopper.pack(q, k, v, norm_rope)
    if norm_rope:
        q, k = norm_rope.apply(q, k)
    keys, values, present, scales = packed.tiles.split([16384, 16384, 128, 128], -1)
    scales = scales.view(torch.float32)

    queries = unswizzled(packed.queries) * packed.query_scales.T[..., None]
    keys = unswizzled(keys.view(torch.int8).unflatten(2, (128, 128))).unflatten(2, (8, 2, 4, 2))
    keys = keys.transpose(3, 4).flatten(4, 5) * scales[..., None, :4, None, None]
    values = unswizzled(values.unflatten(2, (128, 128))).view(torch.float8_e4m3fn).float().unflatten(2, (4, 4, 4, 2))
    values = values.transpose(3, 4).flatten(2, 5).mT * scales[..., 4, None, None]
    for got, wanted in [
        (queries[:, :tokens], hopper_plain.quantise_queries(q).dequantise()),
        (keys, hopper_plain.quantise_keys(k).dequantise()),
        (values.flatten(1, 2)[:, :tokens], hopper_plain.quantise_values(v).dequantise().flatten(1, 2)[:, :tokens]),
        (packed.value_centre, hopper_plain.centre(v)),
    ]:
        assert (got - wanted).square().mean().sqrt() < 1e-3  # one step of int8 is about 0.03
    assert present.view(torch.float8_e4m3fn).float().flatten(1).sum(1).tolist() == [tokens] * heads


@gpu
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (63, 2), (128, 2), (129, 3), (385, 40), (2500, 2), (100, 250)])
@pytest.mark.parametrize("with_norm_rope", [False, True])
def test_kernels_equal_the_plain_version(hopper_gpu, tokens, heads, with_norm_rope):
    qkv = inputs(tokens, heads, "offset", hopper_gpu)
    norm_rope = random_norm_rope(tokens, heads, hopper_gpu) if with_norm_rope else None
    out = hopper.attend(*qkv, norm_rope)
    assert out.is_contiguous()
    assert error(out, hopper.simulate(*qkv, norm_rope)) <= SAME


@gpu
@pytest.mark.parametrize("tokens", [30576, 30577])
@pytest.mark.parametrize("case", HARD_CASES)
def test_full_size_is_accurate_and_repeatable(hopper_gpu, case, tokens):
    q, k, v = inputs(tokens, 40, case, hopper_gpu)
    out, rows = hopper.attend(q, k, v), torch.arange(tokens - 1, 0, -29)
    assert error(out[rows], exact(q[rows], k, v)) <= HARD_CASES[case]
    assert error(out[rows], hopper.simulate(q[rows], k, v)) <= SAME
    assert torch.equal(out, hopper.attend(q, k, v))


@pytest.mark.parametrize(("tokens", "spanned"), [(72, 24), (300, 150)])
def test_the_simulated_coverage_is_near_the_exact_one(tokens, spanned):
    q, k, _ = inputs(tokens, 2, "offset")
    masks = torch.eye(3)[:, torch.arange(spanned) % 3]
    assert 0.002 < error(hopper_plain.simulate_coverage(q, k, masks), coverage(q.float(), k.float(), masks)) <= 0.02


@gpu
@pytest.mark.parametrize(("tokens", "heads", "spanned"), [(72, 2, 24), (128, 1, 128), (1000, 3, 250), (3000, 40, 1456)])
def test_masks_leave_the_attention_alone_and_give_its_coverage(hopper_gpu, tokens, heads, spanned):
    q, k, v = inputs(tokens, heads, "offset", hopper_gpu)
    masks = (torch.rand(3, spanned, device=hopper_gpu) < 0.3).float()  # they overlap, as speakers' boxes may
    out, covered = hopper.attend_fused(q, k, v, None, masks)
    assert torch.equal(out, hopper.attend(q, k, v))
    assert error(covered, coverage(q.float(), k.float(), masks)) <= 0.02


@gpu
def test_any_strides_give_the_same_bits(hopper_gpu):
    q, k, v = inputs(200, 3, device=hopper_gpu)
    head_major = q.transpose(0, 1).contiguous().transpose(0, 1)
    misaligned = torch.nn.functional.pad(k, (1, 0))[..., 1:]
    assert torch.equal(hopper.attend(head_major, misaligned, v.mT.contiguous().mT), hopper.attend(q, k, v))


@gpu
def test_a_cuda_graph_captures_every_launch(hopper_gpu):
    q, k, v = inputs(500, 2, device=hopper_gpu)
    norm_rope, graph = random_norm_rope(500, 2, hopper_gpu), torch.cuda.CUDAGraph()
    hopper.check(q.device)
    with torch.cuda.graph(graph):
        out = hopper.attend(q, k, v, norm_rope)
    for x in (q, k, v):
        x.normal_()
    graph.replay()
    assert torch.equal(out, hopper.attend(q, k, v, norm_rope))


@gpu
def test_runs_on_a_fresh_thread(hopper_gpu):
    qkv, results = inputs(200, 2, device=hopper_gpu), []
    wanted = hopper.attend(*qkv)
    thread = threading.Thread(target=lambda: results.append(hopper.attend(*qkv)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], wanted)
