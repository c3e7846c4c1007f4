"""The attributes that convolutions and pools share, read into a `Window`."""

from collections.abc import Sequence

from stolon.core import dims
from stolon.core.dims import Dim
from stolon.frontend.registry import checked
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import expect
from stolon.ir.window import Window

AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@checked
def read_window(
    extents: Sequence[Dim],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    """The window over spatial axes of sizes `extents`."""
    rank = len(extents)
    expect(rank > 0, "the input needs a batch axis, a channel axis and at least one more")
    expect(auto_pad in AUTO_PADS, f"auto_pad cannot be {auto_pad!r}")
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    expect(
        len(kernel_shape) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"the kernel, strides, dilations and pads must each cover {rank} spatial axes",
    )
    expect(min(*kernel_shape, *strides, *dilations) > 0, "the kernel, strides and dilations must be positive")
    window = Window(tuple(kernel_shape), tuple(strides), tuple(dilations), ((0, 0),) * rank)
    if auto_pad == "VALID":
        return window
    if auto_pad.startswith("SAME"):
        axes = zip(extents, window.spans, strides, strict=True)
        return window._replace(pads=tuple(_same_pads(*axis, auto_pad == "SAME_LOWER") for axis in axes))
    return window._replace(pads=tuple(zip(pads[:rank], pads[rank:], strict=True)))


def _same_pads(extent: Dim, span: int, stride: int, odd_one_first: bool) -> tuple[Dim, Dim]:
    def before(remainder: Dim) -> Dim:
        return (dims.maximum(span - 1 - remainder, 0) + odd_one_first) // 2

    low = before(0) if before(0) == before(stride - 1) else before((extent - 1) % stride)
    # No window reaches the surplus at the far end, and a constant total keeps the result's size simple.
    return low, span - 1 - low


def tap_coordinates(builder: Builder, window: Window, positions: Sequence[Dim]) -> list[Value]:
    """Where each window's taps fall along each spatial axis. They broadcast to `[*taps, *positions]`."""
    rank = len(positions)
    return [
        ops.iota(builder, window.sizes[axis], axis, 2 * rank) * window.dilations[axis]
        + ops.iota(builder, positions[axis], rank + axis, 2 * rank) * window.strides[axis]
        - window.pads[axis][0]
        for axis in range(rank)
    ]


def per_channel(values: Value, x: Value, what: str) -> Value:
    """A vector with one element for each channel of `x`, shaped to broadcast against it."""
    expect(x.rank > 1, f"{x} has no channel axis")
    values = ops.with_shape(values, x.shape[1:2], f"{what} must have one element for each channel")
    return ops.reshape(values, (x.shape[1], *(1,) * (x.rank - 2)))
