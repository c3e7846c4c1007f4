"""How a key-value cache lies in pages. A page holds a few positions of one sequence, for all layers."""

from dataclasses import dataclass

import numpy as np

from stolon.core.dtypes import F32, I16, DType

PAGE_LENGTH = 64  # positions
LARGEST_LEVEL = 2**15 - 1


@dataclass(frozen=True)
class CacheLayer:
    """One layer's part of each page, from byte `offset` on."""

    offset: int
    heads: int
    depth: int  # of a key
    columns: int  # of a value
    dtype: DType  # with int16, each key and each value has a scale

    @property
    def is_scaled(self) -> bool:
        return self.dtype == I16

    @property
    def pitch(self) -> int:
        """Values are filled up to whole vectors."""
        return -(-self.columns // 16) * 16

    @property
    def head(self) -> DType:
        """Keys lie transposed, so that both of attention's matmuls find a panel that is ready."""
        scales = (PAGE_LENGTH * self.is_scaled,)
        keys = [("keys", self.dtype, (self.depth, PAGE_LENGTH)), ("key_scales", F32, scales)]
        values = [("values", self.dtype, (PAGE_LENGTH, self.pitch)), ("value_scales", F32, scales)]
        return np.dtype([*keys, *values])

    def field(self, name: str) -> tuple[DType, int]:
        """The type of its elements, and where it starts in a head."""
        assert self.head.fields is not None
        return self.head[name].base, self.head.fields[name][1]

    @property
    def end(self) -> int:
        return self.offset + self.heads * self.head.itemsize
