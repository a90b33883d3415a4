"""CUDA graphs: a function's launches recorded once for each kind of call, then replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

MAX_GRAPHS = 4  # each keeps a copy of the arguments, which for a forward is 1 GB; the least recently used goes


def graphed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, with a graph for each mix of tensor shapes and other arguments. The graphs share one memory pool."""
    pool = torch.cuda.graph_pool_handle()
    graphs: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def call(*arguments: Any) -> Tensor:
        leaves, structure = pytree.tree_flatten(arguments)
        key = (str(structure), *((x.shape, x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in leaves))
        if key not in graphs:
            if len(graphs) == MAX_GRAPHS:
                del graphs[next(iter(graphs))]
            static_leaves = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            static_arguments = pytree.tree_unflatten(static_leaves, structure)
            function(*static_arguments)  # compiling, and libraries' first-call set-up, cannot be recorded
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                output = function(*static_arguments)
            graphs[key] = graph, [x for x in static_leaves if isinstance(x, Tensor)], output
        graph, inputs, output = graphs[key] = graphs.pop(key)  # now the most recently used
        torch._foreach_copy_(inputs, [x for x in leaves if isinstance(x, Tensor)])
        graph.replay()
        return output.clone()  # the next replay of any graph may reuse its memory

    return call
