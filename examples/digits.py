"""Train a small CNN on scikit-learn's handwritten digits, export it, and score the exported file.

pip install scikit-learn
python examples/digits.py
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stolon

EPOCHS = 15
BATCH_SIZE = 32

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    first = Conv <pads = [1, 1, 1, 1]> (image, first_weight, first_bias)
    strokes = Relu(first)
    second = Conv <pads = [1, 1, 1, 1]> (strokes, second_weight, second_bias)
    shapes = Relu(second)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (shapes)
    features = Flatten(pooled)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
}
"""
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def untrained_model(random):
    model = onnx.parser.parse_model(GRAPH)
    for layer, shape in LAYERS.items():
        weight = random.normal(scale=np.sqrt(2 / np.prod(shape[1:])), size=shape)
        for name, array in {"weight": weight, "bias": np.zeros(shape[0])}.items():
            tensor = onnx.numpy_helper.from_array(array.astype(np.float32), f"{layer}_{name}")
            model.graph.initializer.append(tensor)
    return model


def main():
    parser = argparse.ArgumentParser(description="Train a small CNN on handwritten digits.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-o", "--out", type=Path, default="digits.onnx")
    arguments = parser.parse_args()

    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(
        pixels, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )

    random = np.random.default_rng(0)
    batches = [
        {"image": images[rows], "target": labels[rows]}
        for _ in range(EPOCHS)
        for rows in np.array_split(random.permutation(len(images)), len(images) // BATCH_SIZE)
    ]
    optimizer = stolon.AdamW(lr=lambda step: 5e-3 * (1 - step / len(batches)))
    with stolon.Trainer(
        untrained_model(random), "cross_entropy", optimizer, device=arguments.device
    ) as trainer:
        trainer.fit(batches)
        trainer.export(arguments.out)

    def report(engine, logits):
        print(
            f"{engine}: {np.mean(logits.argmax(axis=1) == test_labels):.1%} of {len(logits)} held-out digits"
        )

    with stolon.load(arguments.out, device=arguments.device) as model:
        report("Stolon", model.run({"image": test_images})["logits"])

    if find_spec("onnxruntime"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        session = onnxruntime.InferenceSession(arguments.out)
        report("ONNX Runtime", session.run(["logits"], {"image": test_images})[0])


if __name__ == "__main__":
    main()
