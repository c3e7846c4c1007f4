"""All that a training run needs in order to go on."""

from dataclasses import dataclass

from stolon.core.dtypes import Array


@dataclass(frozen=True)
class Snapshot:
    """`arrays` are by buffer and then by initializer: the trainer's own memory, or copies of a GPU's."""

    model: str  # a digest of its files
    optimizer: str  # its class
    accumulate: int
    run: str  # drawn at random, and inherited on a resume
    arrays: dict[str, dict[str, Array]]
    steps: int
    updates: int
    pending: int  # steps whose gradients are accumulated, and not applied yet
    seed: int
    place: int  # the batches that `fit` has taken, over all its epochs
    places: str = ""  # with several ranks, the batches and ends of epochs that each has passed
