"""The operators of `com.microsoft`, which ONNX Runtime's optimisers and exporters write."""
