"""Offloaded weights are on the device exactly while their module runs, and two modules' at most."""

import gc
import weakref

import pytest
import torch
from torch import nn

from tests.support.reference import CPU
from warmtalk import Profile
from warmtalk.config.precision import ALL_EIGHT_BIT
from warmtalk.config.runtime import Runtime
from warmtalk.runtime.load import load_dit, open_profile_checkpoint
from warmtalk.runtime.prepare import write_prepared
from warmtalk.weights import offload as mechanism
from warmtalk.weights.offload import is_offloaded, make_resident, offload, streamed
from warmtalk.weights.prepared import open_prepared
from warmtalk.weights.tensors import WeightsFolder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def linears(count, device, width=8):
    torch.manual_seed(0)
    return [nn.Linear(width, width, device=device).requires_grad_(False) for _ in range(count)]


@pytest.mark.parametrize("backend", ["reference", "fp8", "prepared"])
def test_an_offloaded_block_keeps_nothing_of_what_was_read_onto_the_device(backend, tiny_folder, tmp_path, monkeypatch):
    source = open_profile_checkpoint(WeightsFolder(tiny_folder), Profile(tiny=True))
    if backend == "prepared":
        write_prepared(tmp_path, source, ALL_EIGHT_BIT, CPU, lambda *_: None)
        source = open_prepared(tmp_path)
    storages, read_block = [], type(source).read_block

    def watch(*arguments):
        state = read_block(*arguments)
        storages.extend(weakref.ref(value.untyped_storage()) for value in state.values())
        return state

    monkeypatch.setattr(type(source), "read_block", watch)
    runtime = Runtime("reference" if backend == "reference" else "fp8", "sdpa")
    dit = load_dit(runtime, source, CPU, offloaded=range(source.blocks))
    gc.collect()
    assert all(map(is_offloaded, dit.blocks)) and storages and all(storage() is None for storage in storages)


def test_the_next_module_is_copied_before_this_one_runs(monkeypatch):
    device = torch.device("cpu")
    layers, events, start = linears(5, device), [], mechanism._Transfer.__init__
    for index in (1, 2, 4):
        offload(layers[index])

    def record(transfer, module, device):
        events.append(f"copy {layers.index(module)}")
        start(transfer, module, device)

    monkeypatch.setattr(mechanism._Transfer, "__init__", record)
    with streamed(layers, device) as each:
        events.extend(f"run {layers.index(layer)}" for layer in each)
    assert events == ["copy 1", "run 0", "copy 2", "run 1", "copy 4", "run 2", "run 3", "run 4"]


def test_no_more_than_two_modules_are_on_the_device(monkeypatch):
    layers, storages, empty_like = linears(6, "cpu"), [], torch.empty_like
    for layer in layers:
        offload(layer)

    def allocate(tensor, device):
        storages.append(weakref.ref((made := empty_like(tensor, device=device)).untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return made

    alive = []
    monkeypatch.setattr(torch, "empty_like", allocate)
    with streamed(layers, torch.device("cpu")) as each:
        assert [is_offloaded(layer) for layer in each] == [False] * 6
    assert max(alive) == 2 * 2 and not any(storage() for storage in storages)  # a weight and a bias each


@pytest.mark.parametrize("device", DEVICES)
def test_a_pass_that_is_cut_short_leaves_every_module_on_the_host(device):
    device = torch.device(device)
    layers = linears(4, device)
    expected = [layer.weight.clone() for layer in layers]
    for layer in layers:
        offload(layer)
    with pytest.raises(KeyboardInterrupt), streamed(layers, device) as each:
        next(each), next(each)
        raise KeyboardInterrupt
    assert all(is_offloaded(layer) and layer.weight.is_cpu for layer in layers)
    for layer, weight in zip(layers, expected, strict=True):
        make_resident(layer, device)
        assert not is_offloaded(layer) and layer.weight.equal(weight)


@pytest.mark.gpu
@pytest.mark.parametrize("slower", ["copy", "compute"])
def test_neither_stream_overtakes_the_other_and_the_host_waits_for_neither(slower):
    device = torch.device("cuda", 0)
    layers, x = linears(12, device, 4096), torch.randn(2 if slower == "copy" else 16384, 4096, device=device)

    def run():
        y = x
        with streamed(layers, device) as each:
            for layer in each:
                y = layer(y)
        return y

    expected = run()
    for layer in layers:
        offload(layer)
    assert layers[0].weight.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run() for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.equal(expected) for result in results)
