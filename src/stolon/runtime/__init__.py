"""Runs programs. Nothing here needs the compiler or onnx."""
