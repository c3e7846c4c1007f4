"""A folder for the search path, where `importlib.metadata` and child processes find onnxruntime."""
