"""From ONNX to the IR. Protobuf stays in this package."""
