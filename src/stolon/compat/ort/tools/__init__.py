"""The folder of the package onnxruntime, when the real one is absent."""
