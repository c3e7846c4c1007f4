"""A small model and its data, for the tests of what a trainer writes."""

import resource
from contextlib import contextmanager

import numpy as np

import stolon
from tests.helpers.models import parse

TEXT = "g (float[N,4] x) => (float[N,3] y) { y = Gemm(x, w, b) }"


def model(seed=0):
    rng = np.random.default_rng(seed)
    return parse(TEXT, w=rng.standard_normal((4, 3), np.float32), b=rng.standard_normal(3, np.float32))


def trainer(source=None, **options):
    return stolon.Trainer(source or model(), threads=1, **options)


def batches(count):
    rng = np.random.default_rng(1)
    return [
        {"x": rng.standard_normal((5, 4), np.float32), "target": rng.integers(0, 3, 5)} for _ in range(count)
    ]


def fit(trainer, count, *callbacks, **options):
    return trainer.fit(batches(count), callbacks=callbacks, progress=False, **options)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@contextmanager
def files_limited_to(nbytes):
    """Writes fail part of the way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
