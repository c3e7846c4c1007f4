"""The operators of `ai.onnx.ml`, which scikit-learn and the boosting libraries export to."""

DOMAIN = "ai.onnx.ml"
