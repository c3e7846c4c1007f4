"""Adds to `guarded_memory` a fence for each weight, and for each page of a key-value cache."""

from contextlib import contextmanager

import numpy as np
import pytest

from stolon.cache.packs import Place
from stolon.generate.page_stores import HostPages, Page
from tests.helpers.fences import fenced, fenced_empty, guarded_memory


@contextmanager
def all_fenced(at_start):
    """It applies to the models that are loaded inside it."""
    mapped = Place.mapped

    def new_page(store):
        memory = fenced_empty(store._page_bytes, np.uint8, at_start)
        return Page(memory.ctypes.data, memory)

    with guarded_memory(at_start), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Place, "mapped", lambda place: fenced(mapped(place), at_start))
        patch.setattr(HostPages, "_allocate", new_page)
        patch.setattr(HostPages, "_bytes", lambda _, page: page.memory)
        yield
