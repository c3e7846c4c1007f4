"""Names the files that people give in place of a model or an array. It only words a refusal."""

import re

HEAD_BYTES = 512

_KINDS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself: run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|\?xml)": "an HTML or XML page: download the raw file",
    rb"\x1f\x8b": "compressed with gzip: unpack it first",
    rb"\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd|.{257}ustar": "an archive: unpack it first",
    rb"PK\x03\x04.*data\.pkl": "a PyTorch file",
    rb"PK\x03\x04.*\.npy": "a .npz file of arrays",
    rb"PK\x03\x04": "a zip archive: unpack it first",
    rb"\x93NUMPY": "a .npy file of one array",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"GGUF": "a GGUF model",
    rb"\x89HDF": "an HDF5 file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb'\s*\{\s*"': "JSON",
}


def lookalike(head: bytes) -> str | None:
    """What a file that starts with these bytes is, in words that follow "it is"."""
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL)), None)
