"""TensorRT's layers as expressions, so that a network can be read beside the PyTorch that it copies."""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from warmtalk.backends.tensorrt import library

_TYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "fp8"}


def trt_type(dtype: torch.dtype) -> Any:
    return getattr(library.module(), _TYPE_NAMES[dtype])


class Graph:
    """A strongly typed network: every value has the type that it is written with."""

    def __init__(self) -> None:
        self.trt = library.module()
        self.builder = self.trt.Builder(library.logger())
        self.network = self.builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._constants: list[Tensor] = []  # TensorRT has only their addresses

    def input(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> "Value":
        return Value(self, library.checked(self.network.add_input(name, trt_type(dtype), shape), f"add {name}"))

    def output(self, name: str, value: "Value") -> None:
        value.tensor.name = name
        self.network.mark_output(value.tensor)

    def constant(self, tensor: Tensor) -> "Value":
        self._constants.append(kept := tensor.cpu().contiguous())
        weights = self.trt.Weights(trt_type(kept.dtype), kept.data_ptr(), kept.numel())
        return self.add("constant", tuple(kept.shape), weights)

    def add(self, kind: str, *arguments: Any, **attributes: Any) -> "Value":
        """The output of `network.add_<kind>(*arguments)`."""
        unwrapped = (each.tensor if isinstance(each, Value) else each for each in arguments)
        layer = library.checked(getattr(self.network, f"add_{kind}")(*unwrapped), f"add a {kind} layer")
        for name, attribute in attributes.items():
            setattr(layer, name, attribute)
        return Value(self, layer.get_output(0))


@dataclass(frozen=True)
class Value:
    """A tensor in a `Graph`, with PyTorch's names. Two operands must have the same rank and type."""

    graph: Graph
    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def _combine(self, operation: str, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            other = self.graph.constant(torch.full([1] * len(self.shape), other, dtype=torch.float32))
        return self.graph.add("elementwise", self, other, getattr(self.graph.trt.ElementWiseOperation, operation))

    __add__ = partialmethod(_combine, "SUM")
    __sub__ = partialmethod(_combine, "SUB")
    __mul__ = partialmethod(_combine, "PROD")

    def matmul(self, other: "Value", transposed: bool = False) -> "Value":
        how = self.graph.trt.MatrixOperation
        return self.graph.add("matrix_multiply", self, how.NONE, other, how.TRANSPOSE if transposed else how.NONE)

    def fp32(self) -> "Value":
        return self.graph.add("cast", self, trt_type(torch.float32))

    def bf16(self) -> "Value":
        return self.graph.add("cast", self, trt_type(torch.bfloat16))

    def reshape(self, *shape: int) -> "Value":
        return self.graph.add("shuffle", self, reshape_dims=shape)

    def permute(self, *axes: int) -> "Value":
        return self.graph.add("shuffle", self, first_transpose=axes)

    def chunk(self, count: int, axis: int) -> list["Value"]:
        shape, rank = list(self.shape), len(self.shape)
        shape[axis] //= count
        starts = ([part * shape[axis] if each == axis else 0 for each in range(rank)] for part in range(count))
        return [self.graph.add("slice", self, start, shape, [1] * rank) for start in starts]

    def cat(self, other: "Value", axis: int) -> "Value":
        return self.graph.add("concatenation", [self.tensor, other.tensor], axis=axis)

    def mean(self, axis: int) -> "Value":
        """The axis is kept."""
        return self.graph.add("reduce", self, self.graph.trt.ReduceOperation.AVG, 1 << axis, True)

    def rsqrt(self) -> "Value":
        unary = self.graph.trt.UnaryOperation
        return self.graph.add("unary", self.graph.add("unary", self, unary.SQRT), unary.RECIP)

    def gelu(self) -> "Value":
        return self.graph.add("activation", self, self.graph.trt.ActivationType.GELU_TANH)

    def softmax(self, axis: int) -> "Value":
        return self.graph.add("softmax", self, axes=1 << axis)

    def attend(self, k: "Value", v: "Value") -> "Value":
        """Over [1, heads, tokens, 128]. TensorRT does not scale the logits."""
        softmax = self.graph.trt.AttentionNormalizationOp.SOFTMAX
        return self.graph.add("attention", self, k, v, softmax, False, decomposable=True)

    def quantise(self, scale: "Value") -> "Value":
        return self.graph.add("quantize", self, scale, trt_type(torch.float8_e4m3fn))

    def dequantise(self, scale: "Value") -> "Value":
        """By one scale, or by one for each row."""
        by_row = {"axis": 0} if scale.shape else {}
        return self.graph.add("dequantize", self, scale, trt_type(torch.bfloat16), **by_row)
