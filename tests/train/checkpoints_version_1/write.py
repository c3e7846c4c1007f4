"""Wrote this folder's files under commit 36a9e1e. Never change them: they stand for those that users have."""

from pathlib import Path

import numpy as np
import onnx

import stolon
from tests.helpers.models import parse
from tests.helpers.small_run import fit, trainer

TEXT = """g (float[N,4] x) => (float[N,3] y) {
    held = Constant<value = float[3,3] {1, -2, 3, 0.5, 1, -1, 2, 0.25, 1}>()
    twin = Identity(ones)
    a = MatMul(x, w)
    b, new_mean, new_variance = BatchNormalization<training_mode = 1>(a, ones, shift, mean, variance)
    c = MatMul(b, held)  d = LayerNormalization(c, twin)  y = Mul(d, mask) }"""

folder, random = Path(__file__).parent, np.random.default_rng(0)
vectors = {"ones": [1, 1, 1], "mask": [1, 0, 1], "shift": [0, 0, 0], "mean": [0, 0, 0], "variance": [1, 1, 1]}
weights = {name: np.float32(values) for name, values in vectors.items()}
onnx.save(parse(TEXT, w=random.standard_normal((4, 3), np.float32), **weights), folder / "model.onnx")
run = trainer(folder / "model.onnx", optimizer=stolon.AdamW(0.05), accumulate=2)
fit(run, 8, stolon.Checkpoint(folder, every=3))
(folder / "step-000000006.safetensors").unlink()
