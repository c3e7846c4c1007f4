"""Stolon behind the interfaces of others: onnxruntime's, and `onnx.backend`."""
