"""Which of an ONNX model's tensors are weights, and the edits that training needs."""
