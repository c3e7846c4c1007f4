"""Stolon runs ONNX models."""
