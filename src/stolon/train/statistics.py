"""The running means and variances of BatchNormalization, which move as PyTorch's do."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from stolon.core.dtypes import F64, Array, DType
from stolon.train.model.modes import Norm


class RunningStatistics:
    """They lie on the host. A batch's moments are rows of counts, means and variances, norm after norm."""

    def __init__(self, norms: Sequence[Norm], shapes: Mapping[str, tuple[int, ...]], dtype: DType) -> None:
        self.arrays = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
        *self._starts, self.size = accumulate((math.prod(shapes[norm.mean]) for norm in norms), initial=0)
        self._norms = norms

    def update(self, moments: Array, share: float | None = None) -> None:
        """`share` is in place of the norms' own. A layer that is called twice moves its statistics twice."""
        counts, means, variances = moments
        unbiased = variances * counts / np.maximum(counts - 1, 1)
        for norm, start in zip(self._norms, self._starts, strict=True):
            for name, new, least in ((norm.mean, means, 1), (norm.variance, unbiased, 2)):
                if counts[start] >= least:
                    old = self.arrays[name].reshape(-1)
                    old += (share or 1 - norm.momentum) * (new[start : start + old.size] - old)


def joined(moments: Array) -> Array:
    """The moments of several batches together, from a stack of each one's."""
    counts, means, variances = np.where(moments[:, :1] > 0, moments, 0).astype(F64).swapaxes(0, 1)
    shares = counts / np.maximum(count := counts.sum(axis=0), 1)
    mean = (shares * means).sum(axis=0)
    return np.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0)])
