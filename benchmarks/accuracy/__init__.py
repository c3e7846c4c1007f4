"""Whether results agree with the standard's and with ONNX Runtime's."""
