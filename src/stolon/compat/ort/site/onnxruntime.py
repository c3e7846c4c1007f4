"""What a child process imports as onnxruntime. `install` puts another module in this one's place."""

from stolon.compat.ort import install

install()
