"""Splits a model into stages, each of which is an ONNX model of its own."""
