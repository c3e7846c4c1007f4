"""Seeded random cases, and the text of their attributes."""

import json
import random

import numpy as np


class Draw(random.Random):
    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def window(self):
        """Spatial sizes, and the attributes of a window that fits them."""
        rank = self.randint(1, 3)
        kernel = self.ints(rank, 1, 4)
        window = {
            "kernel_shape": kernel,
            "strides": self.ints(rank, 1, 3),
            "dilations": self.ints(rank, 1, 2),
        }
        extents = [2 * size + self.randint(0, 4) for size in kernel]
        if self.random() < 0.7:
            return extents, window | {"pads": [self.randrange(size) for size in kernel * 2]}
        # Under auto_pad, ONNX Runtime takes no dilation and departs from TensorFlow if windows leave gaps.
        return extents, {
            "kernel_shape": kernel,
            "strides": list(map(min, window["strides"], kernel)),
            "auto_pad": self.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]),
        }


def attributes(**values):
    return f"<{', '.join(f'{name}={json.dumps(value)}' for name, value in values.items())}>"
