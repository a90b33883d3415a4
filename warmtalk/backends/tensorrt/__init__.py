"""The `tensorrt` backend: the dense parts of the blocks as FP8 engines. docs/concepts/tensorrt.md explains the design.

`fit`, `recipe` and `library` import no torch, and no module imports TensorRT until it builds or loads an engine.
"""
