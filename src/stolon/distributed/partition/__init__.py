"""Splits a model into stages, each of which is an ONNX model of its own."""

from stolon.distributed.partition.split import partition

__all__ = ["partition"]
