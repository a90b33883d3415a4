"""Building plans, and seeing what TensorRT made of one."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from warmtalk.backends.tensorrt import library
from warmtalk.backends.tensorrt.answers import Question
from warmtalk.backends.tensorrt.graph import Graph
from warmtalk.backends.tensorrt.network import Baked, define
from warmtalk.backends.tensorrt.quantisation import quantise_block
from warmtalk.backends.tensorrt.recipe import TIMING_CACHE, Recipe, answer_path, plan_path
from warmtalk.weights.checkpoint import Checkpoint


def build_plans(
    folder: Path, checkpoint: Checkpoint, recipe: Recipe, plans: Iterable[int], device: torch.device
) -> Iterator[int]:
    """Write each plan and its known answer, whole or not at all, and yield its number."""

    @lru_cache(maxsize=2)  # a block lies in two plans
    def baked(block: int) -> Baked | None:
        if not 0 <= block < recipe.blocks:
            return None
        scales = recipe.scales_of(block)
        return Baked(quantise_block(checkpoint.read_block(block, device), scales, recipe.per_channel), scales)

    question = Question.draw(checkpoint.stem_sizes, recipe.fit, device)
    for plan in plans:
        halves = baked(plan), baked(plan + 1)
        graph = define(checkpoint.stem_sizes, recipe.fit, *halves, recipe.per_channel)
        _write(answer_path(folder, plan), save(question.answer(checkpoint.block_sizes, *halves)))
        _build(graph, plan_path(folder, plan), folder / TIMING_CACHE, device)
        yield plan


def fp8_products(layers: str) -> int | None:
    """How many matrix products take FP8, by an engine's account of its layers; None if that names no product."""
    described = [layer for layer in json.loads(layers).get("Layers", []) if isinstance(layer, dict)]
    described = [layer for layer in described if "Inputs" in layer and "ForeignNode" not in layer.get("Name", "")]

    def says(pattern: str, *texts: object) -> bool:
        return any(re.search(pattern, str(text), re.IGNORECASE) for text in texts)

    def takes_fp8(layer: dict[str, Any]) -> bool:
        types = (value for each in layer["Inputs"] for key, value in each.items() if "Datatype" in key)
        return says("fp8|e4m3", layer.get("TacticName"), *types)

    kinds = r"gemm|matmul|matrix ?multiply|(\b|_)fc"
    products = [layer for layer in described if says(kinds, *map(layer.get, ("LayerType", "TacticName", "Name")))]
    return sum(map(takes_fp8, products)) if products else None


def _build(graph: Graph, path: Path, cache_path: Path, device: torch.device) -> None:
    config = graph.builder.create_builder_config()
    config.profiling_verbosity = graph.trt.ProfilingVerbosity.DETAILED  # or the layers' types cannot be read
    config.max_aux_streams = 0  # each product fills the GPU, and more streams would need more scratch memory
    library.aim(config, device.type == "cuda")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # TensorRT-RTX times nothing
        cache = config.create_timing_cache(cache_path.read_bytes() if cache_path.exists() else b"")
        usable = cache is not None and config.set_timing_cache(cache, False)  # not if damaged, or another GPU's
        if not usable:
            usable = config.set_timing_cache(cache := config.create_timing_cache(b""), False)
        library.checked(usable, "start a timing cache")
        _write(
            path, library.checked(graph.builder.build_serialized_network(graph.network, config), f"build {path.name}")
        )
        if (timings := cache.serialize()) is not None:
            _write(cache_path, timings)


def _write(path: Path, content: Any) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
