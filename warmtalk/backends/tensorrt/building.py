"""Building plans, and seeing what TensorRT made of one."""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from warmtalk.backends.tensorrt import library
from warmtalk.backends.tensorrt.answers import KnownInput
from warmtalk.backends.tensorrt.graph import Graph
from warmtalk.backends.tensorrt.network import QuantisedBlock, define
from warmtalk.backends.tensorrt.quantisation import quantise_block
from warmtalk.model.block import BlockSizes
from warmtalk.model.layers import HEAD_WIDTH
from warmtalk.system.atomic import write_atomically
from warmtalk.weights.checkpoint import Checkpoint
from warmtalk.weights.derived.engine_build import TIMING_CACHE, EngineBuildConfig, answer_path, plan_path


def build_plans(
    folder: Path, checkpoint: Checkpoint, build_config: EngineBuildConfig, plans: Iterable[int], device: torch.device
) -> Iterator[int]:
    """Write each plan and its known answer, whole or not at all, and yield its number."""

    @lru_cache(maxsize=2)  # a block is in two plans
    def quantised(block: int) -> QuantisedBlock | None:
        if not 0 <= block < build_config.blocks:
            return None
        scales = build_config.scales_of(block)
        state = quantise_block(checkpoint.read_block(block, device), scales, build_config.per_channel)
        return QuantisedBlock(state, scales)

    known = KnownInput.draw(checkpoint.stem_sizes, build_config.spec, device)
    for plan in plans:
        halves = quantised(plan), quantised(plan + 1)
        graph = define(checkpoint.stem_sizes, build_config.spec, *halves, build_config.per_channel)
        write_atomically(answer_path(folder, plan), save(known.answer(checkpoint.block_sizes, *halves)))
        _build(graph, plan_path(folder, plan), folder / TIMING_CACHE, device)
        yield plan


def fp8_output_width(build_config: EngineBuildConfig, plan: int, sizes: BlockSizes) -> int:
    """How many outputs a token gets from the plan's FP8 linears, leaving out the small ones that make keys."""
    post = dict.fromkeys(("self_attn.o", "cross_attn.q", "cross_attn.o", "ffn.2"), sizes.width)
    post["ffn.0"] = sizes.ffn_width
    pre = 3 * sizes.width if "self_attn.qkv" in build_config.scales_of(plan + 1) else 0
    return pre + sum(width for name, width in post.items() if name in build_config.scales_of(plan))


def is_all_fp8(layers: str, tokens: int, width: int) -> bool | None:
    """Whether FP8 products give each token `width` outputs, by an engine's account of its layers; None if unknown.

    Outputs are counted, and not layers, since TensorRT may fuse several products into one.
    """
    described = [layer for layer in json.loads(layers).get("Layers", []) if isinstance(layer, dict)]
    described = [layer for layer in described if "Inputs" in layer and "ForeignNode" not in layer.get("Name", "")]

    def mentions(pattern: str, *texts: object) -> bool:
        return any(re.search(pattern, str(text), re.IGNORECASE) for text in texts)

    def takes_fp8(layer: dict[str, Any]) -> bool:
        types = (value for each in layer["Inputs"] for key, value in each.items() if "Datatype" in key)
        return mentions("fp8|e4m3", layer.get("TacticName"), *types)

    def outputs_per_token(layer: dict[str, Any]) -> int:
        sizes = (math.prod(each.get("Dimensions", ())) for each in layer.get("Outputs", ()))
        return sum(size // tokens for size in sizes if size % (tokens * HEAD_WIDTH) == 0)

    kinds = r"gemm|matmul|matrix ?multiply|(\b|_)fc"
    products = [layer for layer in described if mentions(kinds, *map(layer.get, ("LayerType", "TacticName", "Name")))]
    if not any(map(outputs_per_token, products)):
        return None
    return sum(outputs_per_token(layer) for layer in products if takes_fp8(layer)) >= width


def _build(graph: Graph, path: Path, cache_path: Path, device: torch.device) -> None:
    config = graph.builder.create_builder_config()
    config.profiling_verbosity = graph.trt.ProfilingVerbosity.DETAILED  # or the layers' types cannot be read
    config.max_aux_streams = 0  # each product fills the GPU, and more streams would need more scratch memory
    library.set_target(config, device.type == "cuda")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # TensorRT-RTX times nothing
        cache = config.create_timing_cache(cache_path.read_bytes() if cache_path.exists() else b"")
        usable = cache is not None and config.set_timing_cache(cache, False)  # not if damaged, or another GPU's
        if not usable:
            usable = config.set_timing_cache(cache := config.create_timing_cache(b""), False)
        library.checked(usable, "start a timing cache")
        plan = library.checked(graph.builder.build_serialized_network(graph.network, config), f"build {path.name}")
        write_atomically(path, memoryview(plan))
        if (timings := cache.serialize()) is not None:
            write_atomically(cache_path, memoryview(timings))
