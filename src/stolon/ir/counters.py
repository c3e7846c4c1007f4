"""The counter of the random operators. A draw follows from it and the node's seed, so no generator is kept.

A program is fed the trainer's seed and the number of the run, or of the training step. Each loop around a
node appends its turn to those, and each call of a function a number of its own.

The counter is fed, and is no donated state: runs in flight together each need their number as they start, and
a stage's worker may restart, so the sequence is kept by the one who starts the runs.
"""

import numpy as np

from stolon.core.dtypes import I64, Array
from stolon.core.ports import Port

COUNTER = Port("the counter of the random operators", I64, (2,))
NOT_TRAINING = -1  # in place of the trainer's seed


def counter_of(run: int) -> Array:
    return np.array([NOT_TRAINING, run], I64)
