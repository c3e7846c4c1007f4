"""The geometry that convolution and pooling share."""

from typing import NamedTuple

from stolon.core.dims import Dim, Shape


class Window(NamedTuple):
    """A window that slides over the spatial axes; every field has one entry for each."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        """How far the window reaches, dilation included."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True))

    def positions(self, extents: Shape) -> Shape:
        """The spatial shape of the result."""
        axes = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return tuple((low + size + high - span) // stride + 1 for size, (low, high), span, stride in axes)

    def unfolded(self, steps: Shape) -> Shape:
        """From the strides of `[N, C, ...]`, those of a view of it as `[N, C, *positions, *taps]`."""
        factors = zip(steps[2:] * 2, self.strides + self.dilations, strict=True)
        return (*steps[:2], *(step * factor for step, factor in factors))
