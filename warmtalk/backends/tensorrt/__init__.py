"""The `tensorrt` backend: the dense parts of the blocks as FP8 engines. docs/concepts/tensorrt.md explains the design.

No module imports TensorRT until it builds or loads an engine.
"""
